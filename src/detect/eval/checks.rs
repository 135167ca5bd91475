//! Walks a rule's checks through a buffer, with backtracking.
//!
//! A failure also says what could change it, so that a buffer that grows is not searched again and again.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use crate::detect::regex::{Scratch, TooCostly};
use crate::detect::rule::{Check, Content, MAX_EXTRACTED, Operand, Pcre, TextVariable, Transform};
use crate::detect::shared::{Dataset, Overrun};
use crate::flow::effort;

/// The work that one rule may do on one buffer, in bytes searched. Each step counts as [`STEP_COST`].
const MAX_WORK: usize = 32 << 20;
const STEP_COST: usize = 64;

/// What a failed evaluation waits for: more of the buffer, its end, or the contents of certain checks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Awaited(u32);

impl Awaited {
    pub const NOTHING: Self = Self(0);
    pub const END: Self = Self(1 << 30);
    pub const ANYTHING: Self = Self(1 << 31);

    pub fn content(index: usize) -> Self {
        if index < 30 { Self(1 << index) } else { Self::ANYTHING }
    }

    /// Whether it waits for nothing but this check's content.
    pub fn is_only(self, index: u8) -> bool {
        self == Self::NOTHING || index < 30 && self == Self::content(index.into())
    }

    /// Whether it has come with the bytes from `seen` on.
    pub fn has_come(self, checks: &[Check], data: &[u8], seen: usize, growing: bool) -> bool {
        let arrived = |(index, check): (usize, &Check)| match check {
            Check::Content(Content { needle, .. }) if self.0 >> index & 1 != 0 => needle
                .find(&data[(seen + 1).saturating_sub(needle.bytes().len()).min(data.len())..])
                .is_some(),
            _ => false,
        };
        self.0 & Self::ANYTHING.0 != 0
            || self.0 & Self::END.0 != 0 && !growing
            || checks.iter().take(30).enumerate().any(arrived)
    }
}

/// Where the evaluation of a growing buffer goes on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Resume {
    pub awaited: Awaited,
    /// The checks before this one have passed for good.
    check: u8,
    /// That check's matches before this place have failed for good.
    from: u32,
    /// The buffer's length at the time; `None` before the first try.
    seen: Option<u32>,
}

/// What the checks of one rule have picked up on their way.
#[derive(Debug, Default)]
pub struct Findings {
    pub texts: Vec<(TextVariable, Box<[u8]>)>,
    pub contexts: Vec<(Arc<Dataset>, Box<str>)>,
    /// Places in the buffer, and what `replace` writes there.
    pub replacements: Vec<(usize, Arc<[u8]>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    Match,
    /// Another match of an earlier check may help.
    Retry,
    Never,
}

#[derive(Default)]
pub struct Evaluator {
    pub findings: Findings,
    /// A limit that left the last rule undecided.
    pub overrun: Option<Overrun>,
    pub sampler: crate::detect::shared::Sampler,

    pub(super) regex: Scratch,
    pub(super) extracted: [u64; MAX_EXTRACTED],
    pub(super) spare: Vec<Vec<u8>>,
    work: usize,
    /// By check: places from which its matches are known to lead nowhere. This keeps backtracking linear.
    barren: Vec<Range<usize>>,
}

/// One buffer's evaluation.
pub(super) struct Walk<'a> {
    pub evaluator: &'a mut Evaluator,
    pub data: &'a [u8],
    /// More may be added to the buffer, so a check that needs its end cannot pass yet.
    pub growing: bool,
    checks: &'a [Check],
    start: Resume,
    next: Resume,
    /// The place in `next` is final.
    pinned: bool,
    extracts: bool,
}

impl Evaluator {
    /// Forgets the last rule.
    #[inline]
    pub fn reset(&mut self) {
        self.findings.texts.clear();
        self.findings.contexts.clear();
        self.findings.replacements.clear();
        self.overrun = None;
    }

    /// Whether the checks pass. If not, `resume` says how to go on when the buffer has grown.
    pub fn run(&mut self, checks: &[Check], data: &[u8], growing: bool, resume: &mut Resume) -> bool {
        let seen = resume.seen.replace(data.len() as u32);
        effort::spend(seen.map_or(0, |seen| data.len().saturating_sub(seen as usize) / 8));
        if seen.is_some_and(|seen| !resume.awaited.has_come(checks, data, seen as usize, growing)) {
            return false;
        }
        self.work = 0;
        self.walk(checks, data, growing, resume)
    }

    pub(super) fn walk(&mut self, checks: &[Check], data: &[u8], growing: bool, resume: &mut Resume) -> bool {
        self.barren.clear();
        let start = *resume;
        let next = Resume { awaited: Awaited::NOTHING, ..start };
        let mut walk =
            Walk { evaluator: self, data, growing, checks, start, next, pinned: false, extracts: false };
        let matched = walk.from(start.check.into(), 0) == Outcome::Match;
        *resume = if walk.extracts { Resume { check: 0, from: 0, ..walk.next } } else { walk.next };
        // The walk may be one of decoded data, inside another.
        self.barren.clear();
        matched
    }

    /// Calls `read` with the transformed bytes.
    #[inline]
    pub fn transformed<T>(
        &mut self,
        transforms: &[Transform],
        data: &[u8],
        read: impl FnOnce(&mut Self, &[u8]) -> T,
    ) -> T {
        if transforms.is_empty() {
            return read(self, data);
        }
        let [mut result, mut former] = [(); 2].map(|()| self.spare.pop().unwrap_or_default());
        for (index, transform) in transforms.iter().enumerate() {
            mem::swap(&mut result, &mut former);
            result.clear();
            effort::spend(STEP_COST + 2 * data.len().max(former.len() * index));
            if transform.apply(if index == 0 { data } else { &former }, &mut result, &mut self.regex).is_err()
            {
                self.overrun = Some(Overrun::RuleWork);
            }
        }
        let answer = read(self, &result);
        self.spare.extend([former, result]);
        answer
    }
}

impl Walk<'_> {
    pub(super) fn position(&self, operand: Operand) -> i64 {
        match operand {
            Operand::Fixed(value) => value.into(),
            Operand::Extracted(slot) => self.evaluator.extracted[usize::from(slot)].min(1 << 40) as i64,
        }
    }

    pub(super) fn wait_for(&mut self, awaited: Awaited) {
        self.next.awaited.0 |= awaited.0;
    }

    /// False once the rule has done all the work that it may.
    #[inline]
    pub(super) fn charge(&mut self, bytes: usize) -> bool {
        self.evaluator.work += bytes + STEP_COST;
        if self.evaluator.work > MAX_WORK {
            self.evaluator.overrun = Some(Overrun::RuleWork);
        }
        effort::spend(bytes / 4 + STEP_COST / 2) && self.evaluator.work <= MAX_WORK
    }

    /// Notes that later checks may now give other answers at the same places.
    pub(super) fn note_extraction(&mut self) {
        self.extracts = true;
        self.evaluator.barren.clear();
    }

    fn from(&mut self, mut index: usize, mut cursor: usize) -> Outcome {
        while let Some(check) = self.checks.get(index) {
            let independent = !check.is_relative() && !self.extracts;
            let earlier = self.next.awaited;
            if independent {
                self.next.awaited = Awaited::NOTHING;
            }
            let outcome = match check {
                Check::Content(content) if !content.negated => {
                    self.content(content, index, cursor, independent)
                }
                Check::Pcre(pcre) if !pcre.negated => self.pcre(pcre, index, cursor),
                _ => match self.step(check, cursor) {
                    Some(moved) => {
                        (index, cursor, self.next.awaited) = (index + 1, moved, earlier);
                        continue;
                    }
                    None => Outcome::Retry,
                },
            };
            return if outcome == Outcome::Retry && independent { Outcome::Never } else { outcome };
        }
        Outcome::Match
    }

    /// The part of the buffer that a content must lie in. It may end past the data.
    pub(super) fn window(&self, content: &Content, cursor: usize) -> Range<usize> {
        let base = if content.relative { cursor as i64 } else { 0 };
        let start = base + content.skip.map_or(0, |skip| self.position(skip));
        let end = content.span.map_or(i64::MAX, |span| start + self.position(span));
        let start = if content.ends_buffer {
            start.max(self.data.len() as i64 - content.needle.bytes().len() as i64)
        } else {
            start
        };
        start.max(0) as usize..end.max(0) as usize
    }

    fn content(&mut self, content: &Content, index: usize, cursor: usize, independent: bool) -> Outcome {
        if content.ends_buffer && self.growing {
            self.wait_for(Awaited::END);
            return Outcome::Retry;
        }
        let (window, len) = (self.window(content, cursor), content.needle.bytes().len());
        let end = window.end.min(self.data.len());
        let mut at = window.start;
        if independent {
            if index == usize::from(self.start.check) {
                at = at.max(self.start.from as usize);
            }
            (self.next.check, self.next.from, self.pinned) = (index as u8, at as u32, false);
        }
        let barren = self.evaluator.barren.get(index).filter(|barren| barren.contains(&at)).cloned();
        let first = barren.as_ref().map_or(at, |barren| barren.start);
        at = barren.map_or(at, |barren| barren.end);
        while let Some(rest) = self.data.get(at..end) {
            let found = content.needle.find(rest);
            if !self.charge(found.unwrap_or(rest.len())) {
                return Outcome::Never;
            }
            let Some(start) = found.map(|found| at + found) else { break };
            if independent && !self.pinned {
                self.next.from = start as u32;
            }
            match self.from(index + 1, start + len) {
                Outcome::Retry => at = start + 1,
                Outcome::Never => return Outcome::Never,
                Outcome::Match => {
                    let replacement = content.replacement.iter().map(|bytes| (start, bytes.clone()));
                    self.evaluator.findings.replacements.extend(replacement);
                    return Outcome::Match;
                }
            }
            self.pinned |= independent && self.next.awaited != Awaited::NOTHING;
        }
        let searched = at.max((end + 1).saturating_sub(len));
        if independent && !self.pinned {
            self.next.from = searched as u32;
        }
        if !independent && !self.extracts {
            let barren = &mut self.evaluator.barren;
            barren.resize(barren.len().max(index + 1), 0..0);
            barren[index] = first..searched;
        }
        if window.end > self.data.len() {
            self.wait_for(Awaited::content(index));
        }
        Outcome::Retry
    }

    /// The first match from `from` on, in the part of the buffer that starts at `base`.
    pub(super) fn search(
        &mut self,
        pcre: &Pcre,
        base: usize,
        from: usize,
    ) -> Result<Option<Range<usize>>, TooCostly> {
        let text = self.data.get(base..).unwrap_or_default();
        let found = pcre.regex.find(text, from, &mut self.evaluator.regex);
        let searched = match &found {
            Ok(Some(found)) => found.end.saturating_sub(from),
            Ok(None) if pcre.regex.is_anchored() => STEP_COST,
            Ok(None) => text.len() - from,
            Err(TooCostly) => MAX_WORK,
        };
        self.evaluator.work += searched * 4;
        if self.charge(0) { found } else { Err(TooCostly) }
    }

    fn pcre(&mut self, pcre: &Pcre, index: usize, cursor: usize) -> Outcome {
        if self.growing && pcre.looks_far {
            self.wait_for(Awaited::END);
            return Outcome::Retry;
        }
        let base = if pcre.relative { cursor } else { 0 };
        let mut from = 0;
        while base + from <= self.data.len() {
            let Ok(found) = self.search(pcre, base, from) else { return Outcome::Never };
            let Some(found) = found else { break };
            if self.growing && pcre.sees_end && base + found.end + 1 >= self.data.len() {
                break;
            }
            let kept = self.evaluator.findings.texts.len();
            for &(group, variable) in &pcre.captures {
                let text = self.evaluator.regex.group(group).map(|group| self.data[base..][group].into());
                self.evaluator.findings.texts.extend(text.map(|text| (variable, text)));
            }
            match self.from(index + 1, base + found.end) {
                Outcome::Retry if !pcre.regex.is_anchored() => from = found.start + 1,
                Outcome::Retry => from = usize::MAX / 2,
                outcome => return outcome,
            }
            self.evaluator.findings.texts.truncate(kept);
        }
        self.wait_for(Awaited::ANYTHING);
        Outcome::Retry
    }
}
