//! Reads the rule files and the files that go with them.

mod flowbits;
mod lines;
mod reputation;
mod saving;

use std::borrow::Cow;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ahash::{AHashMap, AHashSet};

use super::compile::Extras;
use super::parse::{Class, Environment, Fault, Groups, Selector, logged_protocols, threshold_line};
use super::rule::{Check, Inspection, Limit, Name, Rate, RateKind, Rule};
use super::{Mode, RuleSet};
use crate::config::{Config, EveType};
use crate::model::printable;

const STARTER_RULES: &str = include_str!("../../../rules/starter.rules");
const STANDARD_CLASSES: &str = include_str!("../../../rules/classification.config");
/// For each packet, unless `packet-alert-max` is set; as in Suricata.
const MAX_ALERTS: usize = 15;
const MAX_RULE_BYTES: usize = 1 << 20;
/// How many broken rules the refusal of a whole set lists.
const MAX_LISTED: usize = 20;

#[derive(Clone, Debug)]
pub struct LoadOptions {
    pub mode: Mode,
    /// Widens the default `HOME_NET`, not one that the user set.
    pub extra_home_net: Vec<ipnet::IpNet>,
}

#[derive(Clone, Debug)]
struct Place {
    file: Arc<Path>,
    line: usize,
    column: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", printable(&self.file.to_string_lossy()), self.line, self.column)
    }
}

/// A rule that was skipped.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{place}: {}", printable(cause))]
pub struct Problem {
    place: Place,
    pub cause: String,
    /// The rule drops or rejects.
    pub blocking: bool,
}

/// Why there is no rule set.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct LoadError(String);

pub struct Loaded {
    pub rules: Arc<RuleSet>,
    pub problems: Vec<Problem>,
    /// One that had not a byte.
    pub empty_file: Option<PathBuf>,
}

struct Loader {
    environment: Environment,
    rules: Vec<(Rule, Place)>,
    /// By gid and sid.
    places: AHashMap<(u32, u32), usize>,
    problems: Vec<Problem>,
    /// Rules whose `requires` is not met.
    unwanted: usize,
    lost_bits: AHashSet<Name>,
    fingerprint: DefaultHasher,
}

pub fn load(config: &Config, options: &LoadOptions) -> Result<Loaded, LoadError> {
    let mut loader = Loader::new(config, options)?;
    if config.rules.files.is_none() {
        loader.add_rules(Path::new("starter.rules"), STARTER_RULES.as_bytes());
    }
    let (mut seen, mut empty_file) = (AHashSet::new(), None);
    for named in config.rules.files.iter().flatten().chain(&config.rules.extra_files) {
        for path in lines::expand(named).map_err(LoadError)? {
            if seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())) {
                let bytes = read(&path)?;
                loader.add_rules(&path, &bytes);
                empty_file = empty_file.or(bytes.is_empty().then_some(path));
            }
        }
    }
    loader.finish(config).map(|loaded| Loaded { empty_file, ..loaded })
}

/// Like [`load`], with these rules in place of the configured files.
pub fn load_text(rules: &[u8], config: &Config, options: &LoadOptions) -> Result<Loaded, LoadError> {
    let mut loader = Loader::new(config, options)?;
    loader.add_rules(Path::new("rules"), rules);
    loader.finish(config)
}

fn read(path: &Path) -> Result<Vec<u8>, LoadError> {
    let bytes =
        std::fs::read(path).map_err(|error| LoadError(format!("cannot read {}: {error}", path.display())))?;
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") || bytes.starts_with(b"\x1f\x8b") {
        return Err(LoadError(format!(
            "{} is UTF-16 or compressed; save it as plain UTF-8 text",
            path.display()
        )));
    }
    Ok(bytes)
}

/// Gives `parse` each entry of a file in which any mistake is fatal.
fn each_setting(
    path: &Path,
    file: &[u8],
    mut parse: impl FnMut(&str) -> Result<(), String>,
) -> Result<(), LoadError> {
    lines::entries(file).try_for_each(|entry| {
        let place = Place { file: path.into(), line: entry.line, column: 1 };
        parse(entry.text().text.trim()).map_err(|cause| LoadError(format!("{place}: {}", printable(&cause))))
    })
}

/// The value of a line such as `config classification: VALUE`.
fn configured<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.strip_prefix("config")?
        .trim_start()
        .strip_prefix(name)?
        .trim_start()
        .strip_prefix(':')
        .map(str::trim)
}

fn class(text: &str) -> Option<(String, Class)> {
    let (name, rest) = configured(text, "classification")?.split_once(',')?;
    let (description, priority) = rest.rsplit_once(',')?;
    let class = Class { description: description.trim().into(), priority: priority.trim().parse().ok()? };
    Some((name.trim().to_ascii_lowercase(), class))
}

/// Hashes what each dataset and each list of file hashes holds, which the rules' text only names. A
/// `state` file changes without any edit, and is left out.
fn hash_lists<'a>(rules: impl Iterator<Item = &'a Rule>, fingerprint: &mut impl Hasher) {
    let mut seen = AHashSet::new();
    let mut unseen = Vec::from_iter(rules.flat_map(|rule| &rule.inspections).map(Inspection::checks));
    while let Some(checks) = unseen.pop() {
        for check in checks {
            match check {
                Check::Base64(base64) => unseen.push(&base64.checks),
                Check::Dataset(list, _) if !list.is_state && seen.insert(Arc::as_ptr(list)) => {
                    list.hash(fingerprint)
                }
                _ => {}
            }
        }
    }
}

impl Loader {
    fn new(config: &Config, options: &LoadOptions) -> Result<Self, LoadError> {
        let mut addresses = Groups::of_addresses(&config.vars.address_groups, &options.extra_home_net);
        let mut ports = Groups::of_ports(&config.vars.port_groups);
        let mut fingerprint = DefaultHasher::new();
        (
            &addresses.variables,
            &ports.variables,
            format!("{:?}", (&config.stream, &config.eve.types, config.bypass.only_by_rule, options.mode)),
            format!("{:?}", (config.rules.work, config.packet_alert_max)),
        )
            .hash(&mut fingerprint);
        let set = [
            (&mut addresses, &config.vars.address_groups, "address"),
            (&mut ports, &config.vars.port_groups, "port"),
        ];
        for (groups, variables, kind) in set {
            for (name, value) in variables {
                groups
                    .parse(value)
                    .map_err(|cause| LoadError(format!("vars.{kind}-groups.{name}: {cause}")))?;
            }
        }
        let mut environment = Environment::new(addresses, ports);
        environment.reputations = reputation::load(config, &mut fingerprint)?;
        config.reputation_categories_file.as_deref().map(read).transpose()?.hash(&mut fingerprint);
        let (path, classes) = match &config.classification_file {
            Some(path) => (path.as_path(), Cow::Owned(read(path)?)),
            None => (Path::new("classification.config"), STANDARD_CLASSES.as_bytes().into()),
        };
        classes.hash(&mut fingerprint);
        each_setting(path, &classes, |text| {
            let class =
                class(text).ok_or("a class is written `config classification: NAME,DESCRIPTION,PRIORITY`")?;
            environment.classes.extend([class]);
            Ok(())
        })?;
        if let Some(path) = &config.reference_config_file {
            each_setting(path, &read(path)?, |text| {
                let kind = configured(text, "reference").and_then(|value| value.split_whitespace().next());
                let kind = kind.ok_or("a reference is written `config reference: KIND URL`")?;
                kind.hash(&mut fingerprint);
                environment.references.get_or_insert_default().push(kind.into());
                Ok(())
            })?;
        }
        let (rules, places, problems, lost_bits) = Default::default();
        Ok(Self { environment, rules, places, problems, unwanted: 0, lost_bits, fingerprint })
    }

    fn add_rules(&mut self, path: &Path, bytes: &[u8]) {
        let file = Arc::<Path>::from(path);
        self.environment.folder = path.parent().map_or_else(PathBuf::new, Into::into);
        for entry in lines::entries(bytes) {
            let text = entry.text();
            text.text.hash(&mut self.fingerprint);
            let parsed = match text.text.len() {
                ..=MAX_RULE_BYTES => text.parse(&mut self.environment),
                _ => {
                    Err(Fault { at: 0, cause: format!("a rule may be {MAX_RULE_BYTES} bytes long at most") })
                }
            };
            match parsed {
                Ok(Some(rule)) => self.add(rule, Place { file: file.clone(), line: entry.line, column: 1 }),
                Ok(None) => self.unwanted += 1,
                Err(Fault { at, cause }) => {
                    let (line, column) = entry.place(at);
                    let place = Place { file: file.clone(), line, column };
                    self.problems.push(Problem { place, cause, blocking: text.blocks() });
                    self.lost_bits.extend(text.flowbits_set(&mut self.environment));
                }
            }
        }
    }

    /// Of two rules with one sid, the later revision is kept.
    fn add(&mut self, rule: Rule, place: Place) {
        let (gid, sid, rev) = (rule.signature.gid, rule.signature.sid, rule.signature.rev);
        let index = *self.places.entry((gid, sid)).or_insert(self.rules.len());
        match self.rules.get_mut(index) {
            None => self.rules.push((rule, place)),
            Some(known) if known.0.signature.rev < rev => *known = (rule, place),
            Some((known, _)) if known.signature.rev > rev => {}
            Some((_, first)) => {
                let cause = format!("sid {sid} is used already, with the same `rev`, at {first}");
                self.problems.push(Problem { place, cause, blocking: rule.action.blocks() });
            }
        }
    }

    fn add_limit(&mut self, Selector { gid, sid }: Selector, limit: &Limit) {
        let thins = |limit: &Limit| matches!(limit, Limit::Rate(Rate { kind, .. }) if !matches!(kind, RateKind::Filter { .. } | RateKind::Detection));
        let chosen = match self.places.get(&(gid, sid)) {
            Some(&index) => &mut self.rules[index..=index],
            None if sid == 0 => &mut self.rules[..],
            None => &mut [],
        };
        for (rule, _) in chosen.iter_mut().filter(|(rule, _)| gid == 0 || rule.signature.gid == gid) {
            // A threshold for one rule replaces the rule's own; one for all rules yields to it.
            if thins(limit) && sid == 0 && rule.limits.iter().any(thins) {
                continue;
            }
            rule.limits.retain(|own| !(thins(limit) && thins(own)));
            let place = if let Limit::Suppress { .. } = limit { 0 } else { rule.limits.len() };
            rule.limits.insert(place, limit.clone());
        }
    }

    fn finish(mut self, config: &Config) -> Result<Loaded, LoadError> {
        if let Some(path) = &config.threshold_file {
            each_setting(path, &read(path)?, |text| {
                text.hash(&mut self.fingerprint);
                threshold_line(text, &mut self.environment)
                    .map(|(selector, limit)| self.add_limit(selector, &limit))
            })?;
        }
        let Self { environment: Environment { names, datasets, .. }, mut rules, mut problems, .. } = self;
        flowbits::remove_dependants(&mut rules, self.lost_bits, |rule, place, bit| {
            let cause = format!("it tests the flowbit `{}`, which a skipped rule sets", names[bit as usize]);
            problems.push(Problem { place: place.clone(), cause, blocking: rule.action.blocks() });
        });
        if rules.is_empty() && !problems.is_empty() {
            let listed: String =
                problems.iter().take(MAX_LISTED).map(|problem| format!("\n{problem}")).collect();
            return Err(LoadError(format!("none of the {} rules could be loaded:{listed}", problems.len())));
        }
        hash_lists(rules.iter().map(|(rule, _)| rule), &mut self.fingerprint);
        let extras = Extras {
            names,
            datasets: datasets.into_values().collect(),
            max_alerts: config.packet_alert_max.map_or(MAX_ALERTS, |most| most.get().into()),
            skipped: problems.len() + self.unwanted,
            fingerprint: self.fingerprint.finish(),
            logged: logged_protocols(&config.eve)
                .map_err(|cause| LoadError(format!("eve.types: {cause}")))?,
            logs_tagged: config.eve.has(EveType::Packet),
            work: config.rules.work,
            bypasses_only_by_rule: config.bypass.only_by_rule,
            stores: config.eve.has(EveType::Stored),
        };
        let rules = RuleSet::new(rules.into_iter().map(|(rule, _)| rule).collect(), &config.stream, extras);
        Ok(Loaded { empty_file: None, rules: Arc::new(rules), problems })
    }
}
