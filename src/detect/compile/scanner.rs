//! Finds the rules whose key content is in a buffer.

use std::ops::Range;

use ahash::AHashMap;

use super::RuleId;
use crate::detect::literal::{Literal, Matcher};
use crate::detect::rule::{Bounds, Check, Inspection, Rule, Transform, UNBOUNDED};
use crate::flow::effort;

/// A key that must end within this many bytes is only looked for there.
pub const HEAD: usize = 128;
const TRIGGER_EFFORT: usize = 4;
/// A scan that goes on in a stream first reads the end of the last one again.
const RESUME_EFFORT: usize = 60;

/// The rules to try, and the state that keeps a repeated literal from adding its rules again.
#[derive(Debug, Default)]
pub struct Candidates {
    pub rules: Vec<RuleId>,
    /// By literal: the last scan that found it.
    found_in: Vec<u32>,
    scan: u32,
}

#[derive(Clone, Debug)]
struct Trigger {
    rule: RuleId,
    /// Where the key may end.
    ends: Bounds,
    /// How long the buffer may be.
    lengths: Bounds,
}

/// Its bytes, and whether their case is ignored.
type Key<'a> = (&'a [u8], bool);

#[derive(Debug)]
struct Keys {
    matcher: Matcher,
    /// By literal.
    spans: Vec<Range<u32>>,
    triggers: Vec<Trigger>,
}

impl Keys {
    fn new(keys: Vec<(Key, Trigger)>) -> Option<Box<Self>> {
        let (mut groups, mut places) = (Vec::<(Key, Vec<Trigger>)>::new(), AHashMap::new());
        for (key, trigger) in keys {
            let place = *places.entry(key).or_insert(groups.len());
            groups.extend((place == groups.len()).then(|| (key, Vec::new())));
            groups[place].1.push(trigger);
        }
        groups.first()?;
        let literals = groups.iter().zip(0..);
        let matcher = Matcher::new(literals.map(|(&((bytes, nocase), _), id)| Literal { bytes, nocase, id }));
        let mut triggers = Vec::new();
        let append = |(_, group): (_, Vec<Trigger>)| {
            let start = triggers.len() as u32;
            triggers.extend(group);
            start..triggers.len() as u32
        };
        let spans = groups.into_iter().map(append).collect();
        Some(Box::new(Self { matcher, spans, triggers }))
    }

    #[inline]
    fn triggers(&self, literal: u32) -> &[Trigger] {
        let span = &self.spans[literal as usize];
        &self.triggers[span.start as usize..span.end as usize]
    }
}

#[derive(Debug, Default)]
pub struct Scanner {
    floating: Option<Box<Keys>>,
    anchored: Option<Box<Keys>>,
    /// How far the anchored keys reach.
    head: usize,
}

impl Scanner {
    /// Takes rules that have a key, each with bounds on its buffer's length.
    pub fn new<'a>(rules: impl IntoIterator<Item = (RuleId, &'a Rule, (u64, u64))>) -> Self {
        let (mut floating, mut anchored, mut head) = (Vec::new(), Vec::new(), 0);
        for (id, rule, lengths) in rules {
            let (Some(inspection), Some((_, index))) = (rule.key_inspection(), rule.key) else { continue };
            let Check::Content(content) = &inspection.checks()[usize::from(index)] else { continue };
            let undotted = rule.undotted_key();
            let bytes = undotted.unwrap_or(content.needle.bytes());
            let [ends, lengths] = [key_ends(inspection, index.into()), lengths].map(|(least, most)| {
                let dot = u64::from(undotted.is_some());
                (least.saturating_sub(dot), most.saturating_sub(dot))
            });
            let (key, trigger) = (
                (bytes, content.needle.nocase()),
                Trigger { rule: id, ends: Bounds::new(ends), lengths: Bounds::new(lengths) },
            );
            if ends.1 <= HEAD as u64 && bytes.len() < 8 {
                head = head.max(ends.1 as usize);
                anchored.push((key, trigger));
            } else {
                floating.push((key, trigger));
            }
        }
        Self { floating: Keys::new(floating), anchored: Keys::new(anchored), head }
    }

    pub fn rules(&self) -> impl Iterator<Item = RuleId> {
        self.floating.iter().chain(&self.anchored).flat_map(|keys| &keys.triggers).map(|trigger| trigger.rule)
    }

    /// Looks for the keys that may be anywhere and end at or after `from`. `len` is what the rules'
    /// bounds on length apply to.
    #[inline]
    pub fn scan_floating(&self, data: &[u8], from: usize, len: usize, candidates: &mut Candidates) {
        let effort = data.len().saturating_sub(from) / 4 + if from > 0 { RESUME_EFFORT } else { 0 };
        let Some(keys) = self.floating.as_ref().filter(|_| effort::spend(effort)) else { return };
        let Candidates { rules, found_in, scan } = candidates;
        *scan = scan.wrapping_add(1);
        if found_in.len() < keys.spans.len() || *scan == 0 {
            (*found_in, *scan) = (vec![0; keys.spans.len().max(found_in.len())], 1);
        }
        keys.matcher.scan(data, from, |literal, _| {
            if std::mem::replace(&mut found_in[literal as usize], *scan) != *scan {
                effort::spend(keys.triggers(literal).len() * TRIGGER_EFFORT);
                let fitting = keys.triggers(literal).iter().filter(|trigger| trigger.lengths.allow(len));
                rules.extend(fitting.map(|trigger| trigger.rule));
            }
        });
    }

    /// The same for the keys that have a place near the start.
    #[inline]
    pub fn scan_anchored(&self, data: &[u8], from: usize, len: usize, candidates: &mut Candidates) {
        let head = &data[..data.len().min(self.head)];
        let Some(keys) = self.anchored.as_ref().filter(|_| from < head.len()) else { return };
        keys.matcher.scan(head, from, |literal, end| {
            effort::spend(keys.triggers(literal).len() * TRIGGER_EFFORT);
            let fits = |trigger: &&Trigger| trigger.ends.allow(end) && trigger.lengths.allow(len);
            candidates.rules.extend(keys.triggers(literal).iter().filter(fits).map(|trigger| trigger.rule));
        });
    }

    #[inline]
    pub fn scan(&self, data: &[u8], from: usize, candidates: &mut Candidates) {
        self.scan_floating(data, from, data.len(), candidates);
        self.scan_anchored(data, from, data.len(), candidates);
    }
}

impl Rule {
    /// For a key in a buffer that only has `dotprefix`: what to look for in the buffer as it is, which saves a scan.
    pub(super) fn undotted_key(&self) -> Option<&[u8]> {
        let inspection = self.key_inspection().filter(|it| *it.transforms == [Transform::DotPrefix])?;
        let Check::Content(content) = &inspection.checks()[usize::from(self.key?.1)] else { return None };
        let bytes = content.needle.bytes();
        Some(bytes.strip_prefix(b".").unwrap_or(bytes)).filter(|bytes| !bytes.is_empty())
    }
}

/// Bounds on where the content at `index` can end.
pub fn key_ends(inspection: &Inspection, index: usize) -> (u64, u64) {
    let mut ends = (0, 0);
    for check in &inspection.checks()[..=index] {
        ends = match check {
            Check::Content(content) if !content.negated => {
                let (base, len) =
                    (if content.relative { ends } else { (0, 0) }, content.needle.bytes().len() as u64);
                let span = content.span.and_then(|span| span.fixed()).filter(|_| base.1 < u64::MAX);
                content.skip.map_or(Some(0), |skip| skip.fixed()).map_or(UNBOUNDED, |skip| {
                    let last = |span| base.1.saturating_add_signed(i64::from(skip) + i64::from(span));
                    (base.0.saturating_add_signed(skip.into()) + len, span.map_or(u64::MAX, last))
                })
            }
            Check::Pcre(pcre) if !pcre.negated => UNBOUNDED,
            Check::ByteJump(_) | Check::Extract(_) => UNBOUNDED,
            _ => ends,
        };
    }
    ends
}
