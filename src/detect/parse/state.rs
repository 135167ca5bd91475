//! The keywords that remember something about a flow or a host, or test what was remembered.

use super::bytes::Settings;
use super::draft::Draft;
use super::values::{Parsed, choice, comparison, integer, items, pattern, unquoted};
use crate::detect::rule::{
    Amount, BitChange, BitScope, Condition, CounterChange, Effect, TextScope, TextVariable, Traits,
};

/// How long a host keeps a bit unless the rule says.
const BIT_SECONDS: u32 = 30;

#[derive(Clone, Copy)]
enum Verb {
    Test(bool),
    Change(BitChange),
    NoAlert,
}

const VERBS: [(&str, Verb); 6] = [
    ("set", Verb::Change(BitChange::Set)),
    ("isset", Verb::Test(true)),
    ("noalert", Verb::NoAlert),
    ("isnotset", Verb::Test(false)),
    ("unset", Verb::Change(BitChange::Unset)),
    ("toggle", Verb::Change(BitChange::Toggle)),
];

pub fn flowbits(draft: &mut Draft, value: &str) -> Parsed {
    let (verb, names) = value.split_once(',').unwrap_or((value, ""));
    match choice(&VERBS, verb)? {
        Verb::NoAlert => draft.head.alerts = false,
        Verb::Change(change) => draft.effects.push(Effect::Flowbit(draft.environment.name(names)?, change)),
        Verb::Test(set) => {
            let any_of = names.split('|').map(|name| draft.environment.name(name)).collect::<Parsed<_>>()?;
            draft.conditions.push(Condition::Flowbits { any_of, set });
            draft.require(if set { Traits::FLOW | Traits::MARKED } else { Traits::FLOW })?;
        }
    }
    Ok(())
}

fn host_bit(draft: &mut Draft, value: &str, scope: fn(&mut Settings) -> Parsed<BitScope>) -> Parsed {
    let mut items = items(value);
    let verb = choice(&VERBS, items.next().unwrap_or_default())?;
    if let Verb::NoAlert = verb {
        draft.head.alerts = false;
        return Ok(());
    }
    let name = draft.environment.name(items.next().unwrap_or_default())?;
    let mut settings = Settings::new(items);
    let (scope, seconds) = (scope(&mut settings)?, settings.integer("expire", BIT_SECONDS)?);
    match verb {
        Verb::Change(change) => draft.effects.push(Effect::Xbit { name, scope, change, seconds }),
        _ => draft.conditions.push(Condition::Xbit { name, scope, set: matches!(verb, Verb::Test(true)) }),
    }
    settings.finish()
}

pub fn xbits(draft: &mut Draft, value: &str) -> Parsed {
    use BitScope::*;
    const SCOPES: [(&str, BitScope); 4] =
        [("ip_src", Source), ("ip_dst", Destination), ("ip_pair", Pair), ("tx", Transaction)];
    host_bit(draft, value, |settings| choice(&SCOPES, settings.need("track")?))
}

pub fn hostbits(draft: &mut Draft, value: &str) -> Parsed {
    host_bit(draft, value, |settings| {
        Ok(if !settings.has("src") && settings.has("dst") { BitScope::Destination } else { BitScope::Source })
    })
}

pub fn flowint(draft: &mut Draft, value: &str) -> Parsed {
    let mut items = items(value);
    let [name, operator, amount] = [(); 3].map(|()| items.next().unwrap_or_default());
    let name = draft.environment.name(name)?;
    draft.require(Traits::FLOW)?;
    if let Ok(set) = choice(&[("isset", true), ("notset", false), ("isnotset", false)], operator) {
        draft.conditions.push(Condition::CounterIsSet(name, set));
        return Ok(());
    }
    let amount = if amount.starts_with(|c: char| c.is_ascii_digit() || c == '-') {
        Amount::Fixed(integer(amount)?)
    } else {
        Amount::Counter(draft.environment.name(amount)?)
    };
    let changes = [("=", CounterChange::Assign), ("+", CounterChange::Add), ("-", CounterChange::Subtract)];
    match (choice(&changes, operator), comparison(operator)) {
        (Ok(change), _) => draft.effects.push(Effect::Counter(name, change, amount)),
        (_, (Some(comparison), "")) => draft.conditions.push(Condition::Counter(name, comparison, amount)),
        _ => return Err(format!("`{operator}` is not one of =, +, -, a comparison, isset and notset")),
    }
    Ok(())
}

pub fn variable(draft: &mut Draft, value: &str, scope: TextScope) -> Parsed {
    let (name, text) = value.split_once(',').ok_or("it is written NAME, \"TEXT\"")?;
    let variable = TextVariable { name: draft.environment.name(name)?, scope };
    draft.conditions.push(Condition::Text(variable, pattern(&draft.bytes(unquoted(text)))?.into()));
    Ok(())
}
