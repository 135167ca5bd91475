//! Turns the `[nat]` section and `masquerade` into [`Rules`].

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use ahash::HashMap;

use super::Plan;
use super::rules::{Change, DestinationRule, Rules, Shift, SourceRule, Target};
use crate::classify::{
    Classifier, Condition, Field, Idleness, Interface, Selector, Spans, Vocabulary, Word, address_number,
    address_range, number_address, number_range,
};
use crate::config::{self, Config, ConfigError, Spot, Words};
use crate::model::protocol;

const MAX_POOL: u128 = 1 << 16;
const IPV4: RangeInclusive<u128> = 0..=u32::MAX as u128;
const ROUTED_IPV4: RangeInclusive<u128> = 1..=*IPV4.end();
const IPV6: RangeInclusive<u128> = 1 << 32..=u128::MAX;
const UNIQUE_LOCAL: RangeInclusive<u128> = 0xfc << 120..=(0xfe << 120) - 1;
/// RFC 9293's default, which every host must take.
const LEAST_MSS: u16 = 536;

fn spot(list: &str, index: usize) -> Spot {
    Spot::section("nat").key(list).item(index)
}

fn within(field: Field, ranges: impl IntoIterator<Item = RangeInclusive<u128>>) -> Condition {
    Condition::new(field, Arc::new(Spans::from_iter(ranges).into()))
}

fn family(address: u128) -> RangeInclusive<u128> {
    if IPV4.contains(&address) { IPV4 } else { IPV6 }
}

fn size(range: &RangeInclusive<u128>) -> u128 {
    (range.end() - range.start()).saturating_add(1)
}

/// The range that a selector is, if it is just one.
fn sole_range(conditions: &[Condition], field: Field) -> Option<RangeInclusive<u128>> {
    let Selector { any_of, none_of } =
        &*conditions.iter().find(|condition| condition.field == field)?.selector;
    let [spans] = &any_of[..] else { return None };
    spans.ranges().next().filter(|_| spans.count() == 1 && none_of.is_empty())
}

struct Compiler<'a, 'b> {
    config: &'a Config,
    vocabulary: &'b mut Vocabulary<'a>,
    sources: Vec<(SourceRule, Vec<Condition>)>,
    destinations: Vec<(DestinationRule, Vec<Condition>)>,
    served: HashMap<u128, Vec<(RangeInclusive<u16>, u16)>>,
    /// The outside addresses of pools and static maps, with the rule that has them.
    claims: Vec<(RangeInclusive<u128>, Spot)>,
}

impl Rules {
    pub fn compile(vocabulary: &mut Vocabulary) -> Result<Self, ConfigError> {
        let config = vocabulary.config();
        let mut compiler = Compiler {
            config,
            vocabulary,
            sources: Vec::new(),
            destinations: Vec::new(),
            served: HashMap::default(),
            claims: Vec::new(),
        };
        for (index, rule) in config.nat.destination.iter().enumerate() {
            compiler.destination(rule, &spot("destination", index))?;
        }
        for (index, rule) in config.nat.r#static.iter().enumerate() {
            compiler.fixed(rule, &spot("static", index))?;
        }
        let fixed = compiler.claims.iter().map(|(range, _)| range.clone()).collect();
        for (index, rule) in config.nat.source.iter().enumerate() {
            compiler.source(rule, &spot("source", index))?;
        }
        config.masquerade.iter().for_each(|interface| compiler.masquerade(interface));
        compiler.check_claims()?;
        let mut clamps = Vec::new();
        for (index, rule) in config.nat.clamp.iter().enumerate() {
            let spot = spot("clamp", index);
            if rule.mss.is_some_and(|mss| mss < LEAST_MSS) {
                return Err(
                    config.complain(&spot.key("mss"), format!("the least segment size is {LEAST_MSS}"))
                );
            }
            clamps.push((
                compiler.vocabulary.selector(&spot, "interface", Word::Interface, &rule.interface)?,
                rule.mss,
            ));
        }
        let (sources, source_conditions): (Vec<_>, _) = compiler.sources.into_iter().unzip();
        let (destinations, destination_conditions) = compiler.destinations.into_iter().unzip();
        let pools = sources.iter().filter_map(SourceRule::plan).flat_map(|plan| &plan.pool);
        Ok(Self {
            pooled: pools.map(|&address| address..=address).collect(),
            fixed,
            sources,
            source_index: Classifier::new(source_conditions),
            destinations,
            destination_index: Classifier::new(destination_conditions),
            served: compiler.served,
            clamps,
        })
    }

    /// A complaint about each source rule and forward that can never match.
    pub fn idle_rules(&self, config: &Config) -> Vec<ConfigError> {
        let complain = |list, first: usize, index: usize, idleness: Option<Idleness>| {
            let name = |rule: usize| format!("the one {}", config.whereabouts(&spot(list, rule - first)));
            Some(config.complain(&spot(list, index), idleness?.explain(name)))
        };
        let statics = config.nat.r#static.len();
        let sources = (0..config.nat.source.len()).filter_map(|index| {
            complain(
                "source",
                statics,
                index,
                self.source_index.idleness(statics + index, |rule| rule >= statics),
            )
        });
        let forwards = (0..config.nat.destination.len()).filter_map(|index| {
            let decides = |rule: usize| self.destinations[rule].is_as_wide_as(&self.destinations[index]);
            complain("destination", 0, index, self.destination_index.idleness(index, decides))
        });
        sources.chain(forwards).collect()
    }
}

impl<'a> Compiler<'a, '_> {
    /// Reads the key that names a rule's outside interfaces.
    fn outside(
        &mut self,
        spot: &Spot,
        key: &str,
        words: &'a Option<Words>,
    ) -> Result<Arc<Selector>, ConfigError> {
        let missing =
            || self.config.complain(spot, format!("this rule needs `{key}`: the outside interface"));
        self.vocabulary.selector(spot, key, Word::Interface, words.as_ref().ok_or_else(missing)?)
    }

    fn traffic(&mut self, spot: &Spot, keys: [&'a Option<Words>; 4]) -> Result<Vec<Condition>, ConfigError> {
        let [src, dst, proto, port] = keys;
        let keys = [
            ("src", Field::Source, Word::Address, src),
            ("dst", Field::Destination, Word::Address, dst),
            ("proto", Field::Protocol, Word::Protocol, proto),
            ("port", Field::DestinationPort, Word::Port, port),
        ];
        self.vocabulary.conditions(spot, &keys)
    }

    fn add_source(&mut self, rule: SourceRule, mut conditions: Vec<Condition>) {
        conditions.push(Condition::new(Field::Out, rule.out.clone()));
        // A global IPv6 address is meant to be routed, so it is translated only where a rule names it.
        if !rule.takes_global && !matches!(rule.target, Target::Exempt) {
            conditions.push(within(Field::Source, [ROUTED_IPV4, UNIQUE_LOCAL]));
        }
        self.sources.push((rule, conditions));
    }

    fn masquerade(&mut self, interface: &str) {
        let name = Interface::named(interface).number();
        let out = Arc::new(Spans::from_iter(std::iter::once(name..=name)).into());
        let target = Target::Shared(Arc::default());
        self.add_source(SourceRule { out, target, takes_global: false, line: None }, Vec::new());
    }

    fn source(&mut self, rule: &'a config::SourceRule, spot: &Spot) -> Result<(), ConfigError> {
        let out = self.outside(spot, "out", &rule.out)?;
        let mut conditions = self.traffic(spot, [&rule.src, &rule.dst, &rule.proto, &rule.port])?;
        let names_ipv6 = |condition: &Condition| {
            let sets = &condition.selector.any_of;
            condition.field == Field::Source
                && sets
                    .iter()
                    .any(|spans| spans.ranges().next_back().is_some_and(|last| IPV6.contains(last.end())))
        };
        let mut takes_global = conditions.iter().any(names_ipv6);
        let target = if rule.to.to_string().eq_ignore_ascii_case("none") {
            takes_global = false;
            // This changes no match, but shows when a masquerade above leaves it none.
            let ipv4 = within(Field::Source, [ROUTED_IPV4]);
            let names_ipv4 =
                |each: &Condition| each.field == Field::Destination && ipv4.selector.covers(&each.selector);
            conditions.extend(conditions.iter().any(names_ipv4).then_some(ipv4));
            Target::Exempt
        } else {
            let subscribers = sole_range(&conditions, Field::Source);
            let plan = plan(rule, subscribers)
                .map_err(|(key, problem)| self.config.complain(&spot.key(key), problem))?;
            conditions.extend(plan.pool.first().map(|&first| within(Field::Source, [family(first)])));
            let pool: Spans = plan.pool.iter().map(|&address| address..=address).collect();
            self.claims.extend(pool.ranges().map(|range| (range, spot.key("to"))));
            Target::Shared(Arc::new(plan))
        };
        self.add_source(SourceRule { out, target, takes_global, line: self.config.line(spot) }, conditions);
        Ok(())
    }

    fn fixed(&mut self, rule: &'a config::StaticRule, spot: &Spot) -> Result<(), ConfigError> {
        let (out, line, config) =
            (self.outside(spot, "out", &rule.out)?, self.config.line(spot), self.config);
        let read = |key, text: &str| {
            address_range(text.trim()).map_err(|problem| config.complain(&spot.key(key), problem))
        };
        let (inside, outside) = (read("inside", &rule.inside)?, read("outside", &rule.outside)?);
        let (from, to) = (*inside.start(), *outside.start());
        if size(&inside) != size(&outside) || family(from) != family(to) {
            let problem = "`inside` and `outside` must be of one family, and hold equally many addresses";
            return Err(config.complain(&spot.key("outside"), problem.into()));
        }
        self.claims.push((outside.clone(), spot.key("outside")));
        let inbound = DestinationRule {
            outside: out.clone(),
            for_host: false,
            turns_for_host: false,
            hairpin: true,
            address: Change::Shift(Shift { from: to, to: from }),
            port: Change::Keep,
            action: rule.action,
            line,
        };
        self.destinations.push((inbound, vec![within(Field::Destination, [outside])]));
        let (target, takes_global) =
            (Target::Shifted(Shift { from, to }), IPV6.contains(&from) && !UNIQUE_LOCAL.contains(&from));
        self.add_source(
            SourceRule { out, target, takes_global, line },
            vec![within(Field::Source, [inside])],
        );
        Ok(())
    }

    fn destination(&mut self, rule: &'a config::DestinationRule, spot: &Spot) -> Result<(), ConfigError> {
        let outside = self.outside(spot, "in", &rule.r#in)?;
        let mut conditions = self.traffic(spot, [&rule.src, &rule.dst, &rule.proto, &rule.port])?;
        let complain = |problem| self.config.complain(&spot.key("to"), problem);
        let (address, ports) = target(rule.to.trim()).map_err(complain)?;
        let port = match (ports, sole_range(&conditions, Field::DestinationPort)) {
            (None, _) => Change::Keep,
            (Some(new), _) if size(&new) == 1 => Change::Set(*new.start()),
            (Some(new), Some(old)) if size(&new) == size(&old) => {
                Change::Shift(Shift { from: *old.start(), to: *new.start() })
            }
            _ => {
                return Err(complain(
                    "to forward to a range of ports, give `port` a range of the same length".into(),
                ));
            }
        };
        let named = conditions.iter().filter(|condition| condition.field == Field::DestinationPort);
        for outside in named.flat_map(|ports| &ports.selector.any_of).flat_map(|spans| spans.ranges()) {
            let inside = port.of(*outside.start()) as u16..=port.of(*outside.end()) as u16;
            self.served.entry(address).or_default().push((inside, *outside.start() as u16));
        }
        if !matches!(port, Change::Keep) {
            conditions.push(within(
                Field::Protocol,
                [protocol::TCP, protocol::UDP].map(|number| number.into()..=number.into()),
            ));
        }
        let ends = [*family(address).start(), *family(address).end()];
        let turns_for_host = conditions.iter().filter(|condition| condition.field == Field::Destination).all(
            |Condition { selector, .. }| {
                selector.any_of.is_empty() || ends.iter().all(|&end| selector.contains(end))
            },
        );
        conditions.push(within(Field::Destination, [family(address)]));
        let compiled = DestinationRule {
            outside,
            for_host: rule.dst.is_none(),
            turns_for_host,
            hairpin: rule.hairpin.unwrap_or(true),
            address: Change::Set(address),
            port,
            action: rule.action,
            line: self.config.line(spot),
        };
        self.destinations.push((compiled, conditions));
        Ok(())
    }

    fn check_claims(&mut self) -> Result<(), ConfigError> {
        self.claims.sort_by_key(|(range, _)| *range.start());
        let Some([(_, one), (shared, other)]) =
            self.claims.array_windows().find(|[one, next]| one.0.contains(next.0.start()))
        else {
            return Ok(());
        };
        let mut spots = [one, other];
        spots.sort_by_key(|spot| self.config.line(spot));
        let (earlier, address) = (self.config.whereabouts(spots[0]), number_address(*shared.start()));
        let problem =
            format!("these addresses overlap those {earlier}, at {address}; give each to one rule only");
        Err(self.config.complain(spots[1], problem))
    }
}

/// `ADDRESS`, or with a port or a range of them `ADDRESS:PORTS` and `[IPV6]:PORTS`.
fn target(text: &str) -> Result<(u128, Option<RangeInclusive<u128>>), String> {
    let address = |text: &str| text.trim_matches(['[', ']']).parse::<IpAddr>().map(address_number).ok();
    if let Some(address) = address(text) {
        return Ok((address, None));
    }
    match text.rsplit_once(':').and_then(|(host, ports)| Some((address(host)?, ports))) {
        Some((address, ports)) => Ok((address, Some(number_range(ports, "port", u16::MAX)?))),
        None => {
            Err(format!("`{text}` is no target; write one such as 10.0.0.5, 10.0.0.5:8443 or [fd00::5]:8443"))
        }
    }
}

fn pool(words: &Words) -> Result<Vec<u128>, String> {
    if words.to_string().eq_ignore_ascii_case("masquerade") {
        return Ok(Vec::new());
    }
    let spans: Spans = words.iter().map(address_range).collect::<Result<_, _>>()?;
    let addresses: Vec<_> = spans.ranges().flatten().take(MAX_POOL as usize + 1).collect();
    match addresses[..] {
        [] => Err("this rule needs `to`: \"masquerade\", a pool of addresses, or \"none\"".into()),
        [first, .., last] if family(first) != family(last) => Err("a pool is either IPv4 or IPv6".into()),
        _ if addresses.len() > MAX_POOL as usize => {
            Err(format!("a pool holds at most {MAX_POOL} addresses; map a whole prefix with [[nat.static]]"))
        }
        _ => Ok(addresses),
    }
}

/// An error comes with the key that it is about.
fn plan(
    rule: &config::SourceRule,
    subscribers: Option<RangeInclusive<u128>>,
) -> Result<Plan, (&'static str, String)> {
    let mut plan = Plan {
        pool: pool(&rule.to).map_err(|problem| ("to", problem))?,
        block: rule.block.map(u32::from),
        filtering: rule.filtering,
        max_ports: rule.max_ports.unwrap_or(u32::MAX),
        max_connections: rule.max_connections.unwrap_or(u32::MAX),
        logs: rule.log.unwrap_or(rule.block.is_some() || rule.deterministic),
        ..Plan::default()
    };
    if let Some(ports) = &rule.ports {
        let range =
            number_range(&ports.to_string(), "port", u16::MAX).map_err(|problem| ("ports", problem))?;
        plan.ports = (*range.start() as u32).max(1)..(*range.end() as u32).max(1) + 1;
    }
    if plan.masquerades() && (rule.deterministic || rule.block.is_some()) {
        return Err(("to", "blocks of ports need a pool; write the address itself".into()));
    }
    if plan.block.is_some_and(|block| !(1..=plan.ports.len() as u32).contains(&block)) {
        return Err(("block", format!("a block has from 1 to {} ports", plan.ports.len())));
    }
    if rule.deterministic {
        let one_prefix = "a deterministic rule needs `src`, with one prefix of subscribers";
        let subscribers = subscribers.ok_or(("deterministic", one_prefix.into()))?;
        let per_address = size(&subscribers).div_ceil(plan.pool.len() as u128);
        let fitting = (plan.ports.len() as u128 / per_address) as u32;
        if *plan.block.get_or_insert(fitting.max(1)) > fitting {
            let problem =
                format!("each address has {per_address} subscribers, and room for {fitting} ports each");
            return Err(("block", format!("{problem}; use a smaller block or a larger pool")));
        }
        plan.deterministic = Some(*subscribers.start());
    }
    Ok(plan)
}
