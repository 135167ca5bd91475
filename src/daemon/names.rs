//! Finds the names of interfaces in the configuration that cannot mean what they were meant to.

use std::collections::BTreeSet;

use crate::classify::{Interface, Selector};
use crate::config::Config;
use crate::pipeline::Network;
use crate::route::{Link, Role, SourceRank};

/// None is an error, since an interface may be made or set up later.
pub fn warnings(config: &Config, network: &Network) -> impl Iterator<Item = String> {
    let nat = stray_nat(network).into_iter().chain(idle_nat(config, network)).chain(unrouted_nat(network));
    nat.chain(absent_from_policy(config, network))
}

fn is_absent(network: &Network, name: &str) -> bool {
    network.routing.links.values().all(|link| link.name != name)
}

fn absent_from_policy(config: &Config, network: &Network) -> Option<String> {
    let policy = config.policy.as_ref()?;
    let in_rules =
        policy.rule.iter().flat_map(|rule| [&rule.r#in, &rule.out]).chain([&policy.skip]).flatten();
    let names = in_rules.chain(config.zones.values()).flat_map(|words| words.iter());
    let absent: BTreeSet<_> = names
        .map(|name| name.trim_start_matches(['!', ' ']))
        .filter(|name| !name.ends_with('*') && !name.eq_ignore_ascii_case("any") && is_absent(network, name))
        .collect();
    let absent = Vec::from_iter(absent).join(", ");
    (!absent.is_empty()).then(|| {
        format!(
            "The policy names {absent}, but no interface has that as its main name, so it matches nothing."
        )
    })
}

/// Names each outside interface of NAT whose traffic counts as another's.
fn unrouted_nat(network: &Network) -> BTreeSet<String> {
    let routing = &network.routing;
    let has_address = |link: &Link| {
        routing
            .addresses
            .get(&link.ifindex)
            .into_iter()
            .flatten()
            .any(|address| address.rank != SourceRank::Unfit)
    };
    let stand_in = |link: &Link| {
        let master = routing.master_of(link).filter(|master| master.role != Role::Other);
        let lower = link.lower.filter(|_| network.interface(link.ifindex) != Interface::named(&link.name));
        let carries = |upper: &&Link| {
            upper.lower == Some(link.ifindex)
                && upper.role != Role::Macvlan
                && has_address(upper)
                && !has_address(link)
        };
        master
            .or_else(|| routing.link(lower?))
            .or_else(|| routing.links.values().filter(carries).min_by_key(|upper| upper.ifindex))
    };
    let warn = |(outside, _)| {
        let pairs: Option<BTreeSet<_>> =
            selected(network, outside).map(|link| Some((&link.name, &stand_in(link)?.name))).collect();
        let (name, other) = pairs?.pop_first()?;
        Some(format!(
            "NAT on {name} does nothing, since its traffic counts as that of {other}. Name that instead."
        ))
    };
    network.rulebook.nat.outsides().filter_map(warn).collect()
}

fn selected<'a>(network: &'a Network, outside: &'a Selector) -> impl Iterator<Item = &'a Link> {
    network.routing.links.values().filter(|link| outside.contains(Interface::named(&link.name).number()))
}

/// Names a NAT rule whose outside interface is there, but on no port that xskfw holds.
pub fn stray_nat(network: &Network) -> Option<String> {
    let mut rules = network.rulebook.nat.outsides();
    let (name, line) = rules.find_map(|(outside, line)| {
        let first = selected(network, outside).map(|link| &link.name).min()?;
        selected(network, outside).all(|link| !network.holds(link.ifindex)).then_some((first, line))
    })?;
    let rule = line.map_or("masquerade".into(), |line| format!("apply the NAT rule on line {line}"));
    Some(format!("cannot {rule} on {name}, which xskfw does not hold; add --iface {name}"))
}

/// Names the NAT rules whose outside interface is not there.
fn idle_nat(config: &Config, network: &Network) -> impl Iterator<Item = String> {
    let masquerades = config.masquerade.iter().filter(|name| is_absent(network, name)).map(|name| {
        format!(
            "There is no interface {name} to masquerade on, so sources leave untranslated. Check its name."
        )
    });
    let idle =
        network.rulebook.nat.outsides().filter(|(outside, _)| selected(network, outside).next().is_none());
    let lines: BTreeSet<_> = idle.filter_map(|(_, line)| line).collect();
    masquerades.chain(lines.into_iter().map(|line| {
        format!("The NAT rule on line {line} does nothing, since its outside interface is not there. Check its name.")
    }))
}
