//! What the trying of rules on one packet works with.

use std::sync::Arc;

use super::familiar::Familiar;
use super::flood::Floodgate;
use super::transactions::Attempt;
use super::verdict::Match;
use crate::detect::RuleSet;
use crate::detect::compile::{Candidates, RuleId};
use crate::detect::eval::{Evaluator, Memory, Packet, Scene};
use crate::detect::events::Events;
use crate::detect::rule::{Header, Name};
use crate::model::DropReason;

/// The effort of bringing up a rule, or of looking at one that waits.
pub(super) const RULE_EFFORT: usize = 100;
const FEW_RULES: usize = 20;

/// What is gathered while one packet is judged, kept so that no packet allocates.
#[derive(Default)]
pub(super) struct Work {
    pub evaluator: Evaluator,
    pub candidates: Candidates,
    pub familiar: Familiar,
    /// Rules on transactions whose key is in the payload.
    pub prompted: Vec<RuleId>,
    pub matches: Vec<Match>,
    pub packet_texts: Vec<(Name, Box<[u8]>)>,
    /// Places in the frame, and what `replace` writes there.
    pub replacements: Vec<(usize, Arc<[u8]>)>,
    /// Why the packet cannot be let through, whatever the rules say.
    pub refusal: Option<DropReason>,
    /// A drop or reject rule matched the payload, or could not be decided.
    pub payload_blocked: bool,
    /// Those that the rules have not been shown yet.
    pub events: Events,
    pub attempts: Vec<Attempt>,
    pub floodgate: Floodgate,
}

/// The trying of rules on one packet.
pub(super) struct Trial<'a> {
    pub rules: &'a RuleSet,
    pub scene: Scene<'a>,
    pub evaluator: &'a mut Evaluator,
    pub candidates: &'a mut Candidates,
    pub familiar: &'a mut Familiar,
    pub prompted: &'a mut Vec<RuleId>,
    pub matches: &'a mut Vec<Match>,
    pub replacements: &'a mut Vec<(usize, Arc<[u8]>)>,
    pub refusal: &'a mut Option<DropReason>,
    pub attempts: &'a mut Vec<Attempt>,
    pub floodgate: &'a Floodgate,
    /// The files of its transaction that the rule on trial has matched.
    pub matched_files: smallvec::SmallVec<u16, 4>,
    /// The header that was tested last, and whether it fits the packet. Most rules share one of a few.
    pub last_header: (*const Header, bool),
}

/// What it costs besides to bring up so many rules at once. Ordinary packets keep bringing up the same few, and any more are
/// seldom in the cache.
#[inline]
pub(super) fn crowd_effort(rules: usize) -> usize {
    rules.saturating_sub(FEW_RULES) * RULE_EFFORT / 2
}

/// Puts the rules that have come up in order, and starts to load them.
#[inline]
pub(super) fn line_up(found: &mut Vec<RuleId>, rules: &RuleSet) {
    if found.len() > 1 {
        found.sort_unstable();
        found.dedup();
    }
    if found.len() > FEW_RULES {
        rules.prefetch(found);
    }
}

impl Work {
    #[inline]
    pub fn forget_packet(&mut self) {
        self.packet_texts.clear();
        (self.refusal, self.payload_blocked, self.events) = Default::default();
    }

    #[inline]
    pub fn trial<'a>(
        &'a mut self,
        rules: &'a RuleSet,
        packet: &'a Packet<'a>,
        memory: &'a mut Option<Box<Memory>>,
    ) -> Trial<'a> {
        let Self {
            evaluator,
            candidates,
            familiar,
            prompted,
            matches,
            packet_texts,
            replacements,
            refusal,
            attempts,
            floodgate,
            events,
            ..
        } = self;
        let scene = Scene { packet, memory, packet_texts, shared: &rules.shared, events, transaction: None };
        Trial {
            rules,
            scene,
            evaluator,
            candidates,
            familiar,
            prompted,
            matches,
            replacements,
            refusal,
            attempts,
            floodgate,
            matched_files: Default::default(),
            last_header: (std::ptr::null(), false),
        }
    }
}
