//! Finds the rules that a transaction's new values bring up.

use std::mem;
use std::ops::Range;

use super::familiar::Key;
use super::trial::Trial;
use crate::app::Transaction;
use crate::detect::compile::{RuleId, Scanner, View};
use crate::detect::eval::Evaluator;
use crate::flow::effort;

/// The effort of starting to scan a value, however short.
const VIEW_EFFORT: usize = 100;
/// So many of each scan's bytes cost a unit more, since a head is full of what looks like keys.
const DENSE_BYTES: usize = 128;
const RECALL_EFFORT: usize = 30;

/// The scanner that all plain bodies share, and what it read last. Several fields often show one body.
struct Bodies<'a> {
    scanner: &'a Scanner,
    scanned: Option<(Range<*const u8>, usize)>,
}

impl Trial<'_> {
    #[inline(never)]
    pub(super) fn gather_for(&mut self, transaction: &Transaction) {
        let (protocol, direction) = (transaction.protocol, self.scene.packet.direction);
        let index = self.rules.for_transactions(protocol, direction);
        if !transaction.is_frame {
            let applies = |&&id: &&RuleId| self.rules.rule(id).applies_to(protocol, direction);
            self.candidates.rules.extend(self.prompted.iter().filter(applies).chain(&index.unprompted));
        }
        let mut bodies = Bodies { scanner: &index.bodies, scanned: None };
        for (field, bytes, fresh) in transaction.side(direction).news(index.fields) {
            // The scan of a body may be skipped, and that of a value that has grown is partial.
            let is_whole = fresh == 0 && index.plain_bodies >> field & 1 == 0;
            let key = is_whole.then(|| Key::new(protocol, direction, field, bytes)).flatten();
            if let Some(rules) = key.as_ref().and_then(|key| self.familiar.recall(key)) {
                effort::spend(RECALL_EFFORT + rules.len());
                rules.iter().for_each(|&rule| self.candidates.rules.push(rule));
                continue;
            }
            let (views, earlier) = (&index.views[usize::from(field)], self.candidates.rules.len());
            if !effort::spend(views.len() * (VIEW_EFFORT + (bytes.len() - fresh).min(DENSE_BYTES))) {
                return;
            }
            views.iter().for_each(|view| self.scan_view(view, bytes, fresh, &mut bodies));
            if let Some(key) = key.filter(|_| !effort::is_exhausted()) {
                self.familiar.remember(&key, &self.candidates.rules[earlier..]);
            }
        }
    }

    /// The bytes before `fresh` have been scanned before.
    #[inline]
    fn scan_view(&mut self, view: &View, bytes: &[u8], fresh: usize, bodies: &mut Bodies) {
        let candidates = &mut *self.candidates;
        if fresh == 0 && !view.keyless.is_empty() {
            candidates.rules.extend(&view.keyless);
        }
        if view.is_plain_body {
            let place = Some((bytes.as_ptr_range(), fresh));
            if mem::replace(&mut bodies.scanned, place.clone()) != place {
                bodies.scanner.scan(bytes, fresh, candidates);
            }
        } else if view.transforms.is_empty() {
            view.scanner.scan(bytes, fresh, candidates);
        } else {
            // Where a transform gives up, each rule has to meet that limit itself, or one that drops would be skipped.
            let scan = |evaluator: &mut Evaluator, bytes: &[u8]| match evaluator.overrun.take() {
                Some(_) => candidates.rules.extend(view.scanner.rules()),
                None => view.scanner.scan(bytes, 0, candidates),
            };
            self.evaluator.transformed(&view.transforms, bytes, scan);
        }
    }
}
