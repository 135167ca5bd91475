//! Lays out the bytes of each buffer that a rule reads.

use std::collections::BTreeMap;

use fastrand::Rng;
use memchr::memmem;

use crate::regex;
use crate::rule::{Rule, Step, Wishes};

const FILLER: u8 = b'a';
const MAX_LEN: usize = 32 << 10;

/// How a connection departs from the plain match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Twist {
    None,
    /// Only the segments are smaller.
    Cut,
    /// One byte of one pattern is different.
    Changed,
    /// One pattern has the other letter case.
    Recased,
    /// One pattern lies a byte later, or has a byte after it, or a forbidden one is there.
    Shifted,
}

impl Twist {
    pub const ALL: [Self; 5] = [Self::None, Self::Cut, Self::Changed, Self::Recased, Self::Shifted];

    fn apply(self, step: &mut Step, random: &mut Rng) {
        let at = random.usize(..step.bytes.len().max(1));
        match self {
            Self::None | Self::Cut => {}
            Self::Changed => step.bytes.iter_mut().skip(at).take(1).for_each(|byte| {
                *byte = if byte.eq_ignore_ascii_case(&b'q') { b'z' } else { b'q' };
            }),
            Self::Recased => {
                step.bytes
                    .iter_mut()
                    .filter(|byte| byte.is_ascii_alphabetic())
                    .for_each(|byte| *byte ^= 0x20);
            }
            Self::Shifted if step.negated => step.negated = false,
            Self::Shifted if step.last && random.bool() => step.bytes.push(FILLER),
            Self::Shifted => step.skip += 1,
        }
    }
}

pub struct Buffers(BTreeMap<String, Vec<u8>>);

impl Buffers {
    pub fn new(rule: &Rule, twist: Twist, random: &mut Rng) -> Self {
        let mut buffers = rule.buffers.clone();
        let mut steps: Vec<_> = buffers.values_mut().flat_map(|wishes| &mut wishes.steps).collect();
        for step in &mut steps {
            if let Some((pattern, flags)) = &step.regex {
                step.bytes = regex::sample(pattern, flags, random);
            }
        }
        steps.retain(|step| !step.negated || twist == Twist::Shifted);
        random.choice(steps).into_iter().for_each(|step| twist.apply(step, random));
        Self(buffers.into_iter().map(|(name, wishes)| (name.clone(), lay_out(&name, wishes))).collect())
    }

    /// The first of these buffers that has bytes.
    pub fn get(&self, names: &[&str]) -> Option<&[u8]> {
        names.iter().filter_map(|name| self.0.get(*name)).map(Vec::as_slice).find(|bytes| !bytes.is_empty())
    }
}

/// Bytes, of which some are not decided yet.
#[derive(Default)]
struct Cells(Vec<Option<u8>>);

impl Cells {
    fn bytes(&self) -> Vec<u8> {
        self.0.iter().map(|cell| cell.unwrap_or(FILLER)).collect()
    }

    /// Writes at the first place from `from` on that contradicts nothing, and returns its end.
    fn place(&mut self, from: usize, bytes: &[u8]) -> usize {
        let fits = |at: &usize| {
            self.0.iter().skip(*at).zip(bytes).all(|(cell, byte)| cell.is_none_or(|cell| cell == *byte))
        };
        let start = (from.min(MAX_LEN)..).find(fits).expect("anything fits at the end");
        self.0.resize(self.0.len().max(start + bytes.len()), None);
        self.0[start..].iter_mut().zip(bytes).for_each(|(cell, byte)| *cell = Some(*byte));
        start + bytes.len()
    }

    /// Takes steps of which each is relative to the one before.
    fn place_chain(&mut self, chain: &[Step], separator: &[u8]) {
        let (first, so_far) = (&chain[0], self.bytes());
        let found = match first.last {
            true => so_far.ends_with(&first.bytes).then(|| so_far.len() - first.bytes.len()),
            false => memmem::find(&so_far, &first.bytes),
        };
        let mut cursor = match found {
            _ if first.bounded || first.peeks || first.skip > 0 => 0,
            Some(at) => at,
            None if so_far.ends_with(separator) || first.bytes.starts_with(separator) => so_far.len(),
            None => self.place(so_far.len(), separator),
        };
        for step in chain {
            let end = self.place(cursor.saturating_add_signed(step.skip), &step.bytes);
            cursor = if step.peeks { cursor } else { end };
        }
    }
}

fn lay_out(name: &str, Wishes { mut steps, min_len, dotprefix }: Wishes) -> Vec<u8> {
    steps.retain(|step| !step.negated && !step.bytes.is_empty());
    let mut chains: Vec<_> = steps.chunk_by(|_, next| next.relative).collect();
    chains.sort_by_key(|chain| {
        (!chain[0].bounded, chain.iter().any(|step| step.last), chain[0].regex.is_none())
    });
    let mut cells = Cells::default();
    let anchored = chains.first().is_some_and(|chain| chain[0].bounded && chain[0].skip == 0);
    if name.starts_with("http.uri") && !anchored {
        cells.place(0, b"/");
    }
    let separator: &[u8] = if name.starts_with("http.header") { b"\r\n" } else { b"" };
    chains.iter().for_each(|chain| cells.place_chain(chain, separator));
    let mut bytes = cells.bytes();
    let padding = vec![FILLER; min_len.min(MAX_LEN).saturating_sub(bytes.len())];
    let at = if steps.iter().any(|step| step.last) && !anchored { bytes.len().min(1) } else { bytes.len() };
    bytes.splice(at..at, padding);
    if bytes.starts_with(b".") && ["dns.query", "tls.sni", "http.host"].contains(&name) {
        bytes.splice(..0, *b"www");
        bytes.drain(..if dotprefix && (anchored || bytes.len() % 2 == 0) { 4 } else { 0 });
    }
    bytes
}
