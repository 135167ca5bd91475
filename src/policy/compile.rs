//! Turns the `[policy]` section into a [`Policy`], and finds the rules that cannot do what they say.

use super::limits::Rate;
use super::marks::{MarkTest, Masked};
use super::trail::Trails;
use super::{Limit, Policy, Rule};
use crate::classify::{Classifier, Condition, Field, Vocabulary, Word};
use crate::config::{Action, Config, ConfigError, PolicyRule, PolicySettings, Spot, Words};

fn spot(index: usize) -> Spot {
    Spot::section("policy.rule").item(index)
}

impl Policy {
    /// `edition` must differ from that of the policy before.
    pub fn compile<'a>(
        settings: &'a PolicySettings,
        vocabulary: &mut Vocabulary<'a>,
        edition: u32,
    ) -> Result<Self, ConfigError> {
        let (config, section) = (vocabulary.config(), Spot::section("policy"));
        let (mut rules, mut conditions) = (Vec::new(), Vec::new());
        for (index, rule) in settings.rule.iter().enumerate() {
            conditions.push(self::conditions(rule, &spot(index), vocabulary)?);
            rules.push(self::rule(rule, index, config)?);
        }
        let endings = [
            ("(default)", Some(settings.default), config.own_line(&section.key("default"))),
            ("(host)", Some(Action::Inspect), None),
            ("(nat)", None, None),
            ("(skip)", Some(Action::Accept), config.line(&section.key("skip"))),
        ];
        rules.extend(endings.map(|(name, action, line)| Rule {
            name: name.into(),
            action,
            line,
            ..Rule::default()
        }));
        let zones =
            || settings.rule.iter().flat_map(|rule| [&rule.from, &rule.to]).flatten().flat_map(Words::iter);
        let skip = settings.skip.as_ref().filter(|words| !words.is_empty());
        Ok(Self {
            classifier: Classifier::new(conditions),
            names_host: zones().any(|zone| zone == "self"),
            skip: skip
                .map(|words| vocabulary.selector(&section, "skip", Word::Interface, words))
                .transpose()?,
            zones: vocabulary.zones().cloned().collect(),
            trails: Trails::new(edition, rules.len()),
            antispoof: settings.antispoof,
            reads_marks: rules.iter().any(|rule| !rule.mark_tests.is_empty()),
            logs: rules.iter().any(|rule| rule.log.is_some()),
            rules,
        })
    }

    /// A complaint about each rule that can never match.
    pub fn idle_rules(&self, config: &Config) -> Vec<ConfigError> {
        let problem = |index: usize| {
            let decides =
                |rule: usize| self.rules[rule].action.is_some() && self.rules[rule].mark_tests.is_empty();
            let name =
                |rule: usize| format!("`{}` {}", self.rules[rule].name, config.whereabouts(&spot(rule)));
            Some(self.classifier.idleness(index, decides)?.explain(name))
        };
        let configured = 0..self.rules.len() - super::ENDINGS;
        configured.filter_map(|index| Some(config.complain(&spot(index), problem(index)?))).collect()
    }
}

fn conditions<'a>(
    rule: &'a PolicyRule,
    spot: &Spot,
    vocabulary: &mut Vocabulary<'a>,
) -> Result<Vec<Condition>, ConfigError> {
    let keys = [
        ("from", Field::In, Word::Zone, &rule.from),
        ("to", Field::Out, Word::Zone, &rule.to),
        ("in", Field::In, Word::Interface, &rule.r#in),
        ("out", Field::Out, Word::Interface, &rule.out),
        ("vlan", Field::Vlan, Word::Vlan, &rule.vlan),
        ("src", Field::Source, Word::Address, &rule.src),
        ("dst", Field::Destination, Word::Address, &rule.dst),
        ("proto", Field::Protocol, Word::Protocol, &rule.proto),
        ("src-port", Field::SourcePort, Word::Port, &rule.src_port),
        ("port", Field::DestinationPort, Word::Port, &rule.port),
        ("icmp-type", Field::IcmpType, Word::IcmpType, &rule.icmp_type),
    ];
    vocabulary.conditions(spot, &keys)
}

fn rule(rule: &PolicyRule, index: usize, config: &Config) -> Result<Rule, ConfigError> {
    let spot = spot(index);
    let complain = |key: &str, problem| config.complain(&spot.key(key), problem);
    let mut mark_tests = Vec::new();
    for (key, words) in [("mark", &rule.mark), ("extra-mark", &rule.extra_mark)] {
        let test = words.as_ref().map(|words| MarkTest::parse(words, key != "mark"));
        mark_tests.extend(test.transpose().map_err(|problem| complain(key, problem))?);
    }
    let set_mark = rule.set_mark.as_ref().map(|words| Masked::parse(&words.to_string()));
    let rate = rule.max_rate.as_ref().map(|words| Rate::parse(&words.to_string()));
    let rate = rate.transpose().map_err(|problem| complain("max-rate", problem))?;
    let limited = rate.is_some() || rule.max_connections.is_some();
    if limited && !matches!(rule.action, Some(Action::Inspect | Action::Accept)) {
        return Err(complain("action", "a rule with a limit needs the action `inspect` or `accept`".into()));
    }
    if rule.action.is_none() && rule.log.is_none() && set_mark.is_none() {
        return Err(complain(
            "action",
            "this rule does nothing; give it an `action`, `log` or `set-mark`".into(),
        ));
    }
    Ok(Rule {
        action: rule.action,
        set_mark: set_mark.transpose().map_err(|problem| complain("set-mark", problem))?,
        mark_tests: mark_tests.into(),
        limit: limited.then(|| Box::new(Limit::new(rule.max_connections, rate))),
        log: rule.log.as_deref().map(Into::into),
        name: rule.name.clone().unwrap_or_else(|| format!("rule {}", index + 1)).into(),
        line: config.line(&spot),
    })
}
