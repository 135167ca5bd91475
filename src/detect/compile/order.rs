//! Suricata's order of evaluation.

use crate::detect::rule::{Action, BitScope, Check, Condition, Effect, Rule, TextScope};

/// The kinds of state that one rule can leave for another, by how much they weigh in the order.
#[derive(Clone, Copy)]
enum State {
    Flowbit,
    Counter,
    FlowText,
    PacketText,
    HostBit,
    PairBit,
}

fn bit_state(scope: BitScope) -> State {
    match scope {
        BitScope::Source | BitScope::Destination => State::HostBit,
        BitScope::Pair | BitScope::Transaction => State::PairBit,
    }
}

fn text_state(scope: TextScope) -> State {
    if scope == TextScope::Flow { State::FlowText } else { State::PacketText }
}

/// By action; then writers of state before its readers; then by priority and sid.
pub fn sort(rules: &mut [Rule]) {
    rules.sort_by_cached_key(|rule| {
        let action = match rule.action {
            Action::Pass => 0,
            Action::Drop => 1,
            Action::Reject(_) => 2,
            Action::Alert => 3,
        };
        let signature = &rule.signature;
        (action, ranks(rule), signature.priority, signature.sid, signature.gid)
    });
}

fn ranks(rule: &Rule) -> [u8; 6] {
    let reads = rule.conditions.iter().filter_map(|condition| match condition {
        Condition::Flowbits { .. } => Some(State::Flowbit),
        Condition::Counter(..) | Condition::CounterIsSet(..) => Some(State::Counter),
        Condition::Text(variable, _) => Some(text_state(variable.scope)),
        Condition::Xbit { scope, .. } => Some(bit_state(*scope)),
        _ => None,
    });
    let effects = rule.effects.iter().filter_map(|effect| match effect {
        Effect::Flowbit(..) => Some(State::Flowbit),
        Effect::Counter(..) => Some(State::Counter),
        Effect::Xbit { scope, .. } => Some(bit_state(*scope)),
        Effect::Bypass | Effect::Tag(..) | Effect::Unlog(_) | Effect::Store(_) => None,
    });
    let checks = rule.inspections.iter().flat_map(|inspection| inspection.checks());
    let captures =
        checks.flat_map(|check| if let Check::Pcre(pcre) = check { &pcre.captures[..] } else { &[] });
    let mut uses = [(false, false); 6];
    reads.for_each(|state| uses[state as usize].0 = true);
    let writes = effects.chain(captures.map(|(_, variable)| text_state(variable.scope)));
    writes.for_each(|state| uses[state as usize].1 = true);
    uses.map(|usage| match usage {
        (false, true) => 0,
        (true, true) => 1,
        (true, false) => 2,
        (false, false) => 3,
    })
}
