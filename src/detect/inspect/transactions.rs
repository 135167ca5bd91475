//! Tries the rules that read transactions.
//!
//! A rule comes up when its key appears in a field. If it needs a field that has not arrived, it is kept as
//! an attempt until that side of the transaction is complete.

use std::mem;

use smallvec::SmallVec;

use super::payload::{Found, StreamView};
use super::trial::{RULE_EFFORT, Trial, crowd_effort, line_up};
use crate::app::{App, COMPLETE, Field, FieldId, Kind, Transaction, Value};
use crate::detect::compile::RuleId;
use crate::detect::eval::Resume;
use crate::detect::rule::{
    Absent, Action, Among, Check, DatasetUse, Demand, Guard, Inspection, MAGIC_BYTES, Source, Traits,
    Transform,
};
use crate::flow::effort;
use crate::model::{Direction, protocol};

/// Past this many attempts, those that only log wait for as many bytes as the square of their number, up to
/// [`BATCH_BYTES`]. Otherwise a body that holds every key, sent in tiny segments, would have each of them tried
/// again for each segment.
const CROWD: usize = 8;
const BATCH_BYTES: usize = 1024;
/// The effort that an open transaction costs each packet of its flow.
const VISIT_EFFORT: usize = 15;
const GUARD_EFFORT: usize = 20;

/// The attempts on one side of one transaction, sorted by rule.
pub struct Pending {
    transaction: u64,
    direction: Direction,
    attempts: Vec<Attempt>,
    /// Bytes since all the attempts were last tried.
    unread: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Attempt {
    rule: RuleId,
    /// The rule has matched, and will not again.
    spent: bool,
    /// It has been tried before, so the rule's header is known to fit the flow.
    tried: bool,
    /// It cannot match until the flow has a flowbit.
    dormant: bool,
    /// It has been tried, and a match would do nothing but log.
    patient: bool,
    /// One bit for each inspection that has passed.
    passed: u32,
    /// Earlier files have had their alert.
    first_file: u16,
    /// The inspection and value that `resume` belongs to. Its earlier values have failed.
    place: (u8, u32),
    resume: Resume,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Standing {
    Passed,
    Failed,
    Waiting,
}

impl Trial<'_> {
    #[inline]
    pub(super) fn try_transactions(
        &mut self,
        app: &App,
        stream: Option<&StreamView>,
        pending: &mut Vec<Pending>,
    ) {
        let direction = self.scene.packet.direction;
        for transaction in app.transactions().take_while(|_| effort::spend(VISIT_EFFORT)) {
            let side = transaction.side(direction);
            let prompted = !self.prompted.is_empty() && side.progress() != COMPLETE;
            if side.is_changed() || prompted {
                self.try_transaction(transaction, stream, pending);
            }
        }
        self.prompted.clear();
    }

    fn try_transaction(
        &mut self,
        transaction: &Transaction,
        stream: Option<&StreamView>,
        pending: &mut Vec<Pending>,
    ) {
        let direction = self.scene.packet.direction;
        self.gather_for(transaction);
        let place = pending
            .iter()
            .rposition(|kept| (kept.transaction, kept.direction) == (transaction.id, direction));
        if place.is_none() && self.candidates.rules.is_empty() {
            return;
        }
        let (is_complete, mut defers) = (transaction.side(direction).progress() == COMPLETE, false);
        let attempts = match place.map(|place| &mut pending[place]) {
            Some(Pending { attempts, unread, .. }) => {
                *unread += stream.map_or(BATCH_BYTES, |stream| stream.chunk.new_bytes().len());
                defers = attempts.len() > CROWD
                    && *unread < BATCH_BYTES.min(attempts.len().pow(2))
                    && !is_complete;
                *unread *= usize::from(defers);
                attempts
            }
            None => &mut *self.attempts,
        };
        let mut attempts = mem::take(attempts);
        if !self.candidates.rules.is_empty() {
            // Sorting the new ones alone keeps a crowd from being moved for each key that is seen again.
            let (new, kept) = (&mut self.candidates.rules, attempts.len());
            if kept > 0 {
                new.retain(|&rule| attempts.binary_search_by_key(&rule, |attempt| attempt.rule).is_err());
            }
            line_up(new, self.rules);
            effort::spend(crowd_effort(new.len()));
            attempts.extend(new.drain(..).map(|rule| Attempt { rule, ..Attempt::default() }));
            if (1..attempts.len()).contains(&kept) {
                attempts.sort_by_key(|attempt| attempt.rule);
            }
        }
        self.scene.transaction = Some(transaction.id);
        effort::spend(attempts.len() * 4 + pending.len());
        attempts.retain_mut(|attempt| {
            attempt.spent || defers && attempt.patient || attempt.dormant && !self.scene.is_marked() || {
                let started = self.evaluator.sampler.start();
                let goes_on = self.pursue(attempt, transaction, stream);
                self.rules.costs.charge(attempt.rule, started);
                goes_on
            }
        });
        self.scene.transaction = None;
        let goes_on = !attempts.is_empty() && !is_complete;
        match place {
            Some(place) if goes_on => pending[place].attempts = attempts,
            Some(place) => _ = pending.swap_remove(place),
            None => {
                let keep = || Pending {
                    transaction: transaction.id,
                    direction,
                    attempts: attempts.clone(),
                    unread: 0,
                };
                pending.extend(goes_on.then(keep));
                attempts.clear();
                *self.attempts = attempts;
            }
        }
    }

    /// Takes an attempt as far as it goes, and says whether it is worth keeping.
    fn pursue(
        &mut self,
        attempt: &mut Attempt,
        transaction: &Transaction,
        stream: Option<&StreamView>,
    ) -> bool {
        let (rule, packet) = (self.rules.rule(attempt.rule), self.scene.packet);
        let bars = |guard: &Guard| effort::spend(GUARD_EFFORT) && guard.bars(transaction, packet.direction);
        if !attempt.tried && rule.guard.as_ref().is_some_and(bars) {
            return false;
        }
        // Going on with an attempt also searches for what it awaits.
        if !effort::spend(RULE_EFFORT * (1 + usize::from(attempt.tried))) {
            return true;
        }
        if !mem::replace(&mut attempt.tried, true) {
            if !self.concerns(rule) {
                return false;
            }
            attempt.patient = rule.action == Action::Alert && !rule.may_block() && rule.effects.is_empty();
        }
        let connected =
            if packet.tuple().protocol == protocol::TCP { Traits::ESTABLISHED } else { Traits::empty() };
        if !self.admits(rule, connected) {
            attempt.dormant = rule.requires.contains(Traits::MARKED);
            // Another rule may yet set a flowbit from a body that is under way.
            let is_growing = |inspection: &Inspection| {
                let field = inspection.keyword().and_then(|keyword| keyword.field(transaction.protocol));
                field.is_some_and(|(_, field)| {
                    field.kind == Kind::Body && !transaction.is_settled(field, packet.direction)
                })
            };
            return rule.inspections.iter().any(is_growing);
        }
        self.evaluator.reset();
        self.matched_files.clear();
        for (inspection, index) in rule.inspections.iter().zip(0..) {
            if attempt.passed >> index & 1 != 0 {
                continue;
            }
            let field = inspection.keyword().and_then(|keyword| keyword.field(transaction.protocol));
            let standing = match (inspection.source, field) {
                (Source::Field(_), Some(field)) => {
                    if attempt.place.0 != index || rule.extracts {
                        (attempt.place, attempt.resume) = ((index, 0), Resume::default());
                    }
                    self.try_field(inspection, field, transaction, attempt)
                }
                (Source::Payload, _) => {
                    match self.search(rule, inspection, stream, false, &mut Resume::default()) {
                        Some(_) => Standing::Passed,
                        None => Standing::Waiting,
                    }
                }
                _ if self.passes_packet_part(inspection) => Standing::Passed,
                _ => Standing::Failed,
            };
            if standing != Standing::Passed {
                self.settle_rule(attempt.rule, None, None);
                return standing == Standing::Waiting || attempt.first_file > 0;
            }
            if !rule.extracts
                && !field.is_some_and(|(_, field)| field.per_file)
                && !keeps_findings(inspection)
            {
                attempt.passed |= 1 << index;
            }
        }
        self.settle_rule(attempt.rule, Some(Found::InStream), Some(transaction));
        match self.matched_files.iter().max() {
            Some(file) => (attempt.first_file, attempt.place) = (file.saturating_add(1), (u8::MAX, 0)),
            None => attempt.spent = true,
        }
        true
    }

    fn try_field(
        &mut self,
        inspection: &Inspection,
        (id, field): (FieldId, &Field),
        transaction: &Transaction,
        attempt: &mut Attempt,
    ) -> Standing {
        let direction = inspection.side.unwrap_or(self.scene.packet.direction);
        let (side, settled) = (transaction.side(direction), transaction.is_settled(field, direction));
        let unmatched = if settled { Standing::Failed } else { Standing::Waiting };
        let is_empty_body = |value: Value| field.kind == Kind::Body && value.bytes.is_empty();
        if inspection.absent != Absent::Fails && side.values(id).all(is_empty_body) {
            return if settled { Standing::Passed } else { Standing::Waiting };
        }
        if inspection.absent == Absent::Required {
            return Standing::Failed;
        }
        if let Demand::Number(test, among @ (Among::All | Among::Index(_))) = &inspection.demand {
            let numbers: SmallVec<u64, 8> = side.values(id).map(|value| value.number).collect();
            return if settled && among.holds(&numbers, test) { Standing::Passed } else { unmatched };
        }
        let mut values = side.later_values(id, attempt.place.1 as usize);
        let (mut passed, mut files) = (false, SmallVec::new());
        for index in attempt.place.1.. {
            let Some(value) = values.next() else { break };
            let growing = (!settled || side.is_cut_off(&value))
                && matches!(field.kind, Kind::Body | Kind::Frame)
                && values.is_over();
            if attempt.place.1 != index {
                (attempt.place.1, attempt.resume) = (index, Resume::default());
            }
            let wanted = !field.per_file || value.file >= attempt.first_file;
            if wanted && self.passes_value(inspection, &value, growing, &mut attempt.resume) {
                passed = true;
                if !field.per_file {
                    break;
                }
                files.push(value.file);
            }
        }
        if passed {
            if field.per_file {
                self.matched_files = files;
            }
            attempt.place = (u8::MAX, 0);
            Standing::Passed
        } else if side.may_get_trailer() {
            Standing::Waiting
        } else if field.kind == Kind::Buffer && side.present() >> id & 1 != 0 {
            // Any other second value brings the rule up again if it has the key.
            Standing::Failed
        } else {
            unmatched
        }
    }

    fn passes_value(
        &mut self,
        inspection: &Inspection,
        value: &Value,
        growing: bool,
        resume: &mut Resume,
    ) -> bool {
        let checks = match &inspection.demand {
            Demand::Number(test, _) => return test.holds(value.number),
            Demand::Predicate(test) => return test(value, self.scene.packet.time),
            Demand::Checks(checks) => checks,
        };
        let transforms = &*inspection.transforms;
        let growing =
            growing && !(transforms.first() == Some(&Transform::Magic) && value.bytes.len() >= MAGIC_BYTES);
        if transforms.is_empty() {
            return self.evaluator.run(checks, value.bytes, growing, resume);
        }
        (!growing || transforms.iter().all(Transform::keeps_prefixes))
            && self.evaluator.transformed(transforms, value.bytes, |evaluator, bytes| {
                evaluator.run(checks, bytes, growing, &mut Resume::default())
            })
    }
}

/// Whether it picks up something for the alert, and so has to be run with the others.
fn keeps_findings(inspection: &Inspection) -> bool {
    inspection.checks().iter().any(|check| match check {
        Check::Pcre(pcre) => !pcre.captures.is_empty(),
        Check::Dataset(dataset, usage) => *usage == DatasetUse::IsSet && dataset.context_key.is_some(),
        _ => false,
    })
}
