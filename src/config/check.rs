//! What the types of the settings cannot say.

use super::{Config, ConfigError};
use crate::model::layout::{ITEM_SLOT_BITS, MAX_PORTS, MAX_QUEUES};

const FLOWS: std::ops::Range<u32> = 16..1 << ITEM_SLOT_BITS;

impl Config {
    pub fn check(&self) -> Result<(), ConfigError> {
        self.first_problem().map_or(Ok(()), |problem| Err(ConfigError::Contradiction(problem)))
    }

    fn first_problem(&self) -> Option<String> {
        let ports = &self.interfaces;
        if ports.len() > MAX_PORTS {
            return Some(format!("{} ports are named, but xskfw holds at most {MAX_PORTS}", ports.len()));
        }
        if let Some((_, port)) = ports.iter().enumerate().find(|(at, port)| ports[..*at].contains(port)) {
            return Some(format!("the port {port} is named twice; name each once"));
        }
        if let Some(port) = self.masquerade.iter().find(|port| !ports.contains(port)) {
            return Some(format!(
                "cannot masquerade on {port}, which xskfw does not hold; add --iface {port}"
            ));
        }
        if self.queues.is_some_and(|queues| !(1..=MAX_QUEUES).contains(&(queues as usize))) {
            return Some(format!("queues must be from 1 to {MAX_QUEUES}"));
        }
        if !FLOWS.contains(&self.flows.max) {
            return Some(format!("flows.max must be from {} to {}", FLOWS.start, FLOWS.end - 1));
        }
        None
    }
}
