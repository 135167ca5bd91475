//! Finds the rules that would misjudge traffic because a rule that sets their flowbit was skipped.

use ahash::AHashSet;

use crate::detect::rule::{BitChange, Condition, Effect, Name, Rule};

fn bits_set(rule: &Rule) -> impl Iterator<Item = Name> {
    rule.effects.iter().filter_map(|effect| match *effect {
        Effect::Flowbit(name, BitChange::Set | BitChange::Toggle) => Some(name),
        _ => None,
    })
}

/// Takes out each rule that depends on a `lost` bit, and reports it with that bit. A test that a bit is set
/// stays as long as another rule can satisfy it; a test that it is not set would now hold too often.
pub fn remove_dependants<T>(
    rules: &mut Vec<(Rule, T)>,
    mut lost: AHashSet<Name>,
    mut report: impl FnMut(&Rule, &T, Name),
) {
    let mut before = if lost.is_empty() { rules.len() } else { usize::MAX };
    while rules.len() < before {
        before = rules.len();
        let settable: AHashSet<_> = rules.iter().flat_map(|(rule, _)| bits_set(rule)).collect();
        rules.retain(|(rule, place)| {
            let missing = rule.conditions.iter().find_map(|condition| match condition {
                Condition::Flowbits { any_of, set }
                    if !set || !any_of.iter().any(|bit| settable.contains(bit)) =>
                {
                    any_of.iter().copied().find(|bit| lost.contains(bit))
                }
                _ => None,
            });
            if let Some(bit) = missing {
                report(rule, place, bit);
                lost.extend(bits_set(rule));
            }
            missing.is_none()
        });
    }
}
