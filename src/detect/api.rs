//! The outline of the rule engine: an empty rule set, which needs no packet.

use std::sync::Arc;

use super::{FlowVerdict, Judgement, Mode, Subject};
use crate::config::Config;
use crate::model::{Alert, FlowSummary, Timestamp, Tuple};

#[derive(Clone, Debug)]
pub struct LoadOptions {
    pub mode: Mode,
    /// Widens the default `HOME_NET`, not one that the user set.
    pub extra_home_net: Vec<ipnet::IpNet>,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Problem {
    pub cause: String,
    /// The rule drops or rejects.
    pub blocking: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct LoadError(Problem);

pub struct Loaded {
    pub rules: Arc<RuleSet>,
    pub problems: Vec<Problem>,
}

pub fn load(_: &Config, _: &LoadOptions) -> Result<Loaded, LoadError> {
    Ok(Loaded { rules: Arc::new(RuleSet), problems: Vec::new() })
}

pub struct RuleSet;

impl RuleSet {
    pub fn len(&self) -> usize {
        0
    }
    pub fn is_empty(&self) -> bool {
        true
    }
    pub fn skipped(&self) -> usize {
        0
    }
    pub fn fingerprint(&self) -> u64 {
        0
    }
    pub fn drops(&self, _sid: u32) -> bool {
        false
    }
    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }
}

#[derive(Default)]
pub struct Session(());

pub struct Inspector(());

impl Inspector {
    pub fn new(_: Arc<RuleSet>, _: Mode) -> Self {
        Self(())
    }
    pub fn inspect(&mut self, _: Subject, _: &mut Session, _: &mut Vec<Alert>) -> Judgement {
        Judgement { flow: FlowVerdict::Exhausted, ..Judgement::default() }
    }
    pub fn finish(&mut self, _: &mut Session, _: &Tuple, _: &FlowSummary, _: Timestamp, _: &mut Vec<Alert>) {}
    pub fn why_inspected(&self, _: &Session, _: &Tuple) -> String {
        String::new()
    }
}
