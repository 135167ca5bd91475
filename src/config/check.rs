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
        let translates =
            !(self.masquerade.is_empty() && self.nat.source.is_empty() && self.nat.destination.is_empty());
        if self.wire && (translates || !self.nat.r#static.is_empty()) {
            return Some(
                "a wire changes no byte, so it cannot translate; leave out --wire, or the NAT rules".into(),
            );
        }
        if self.wire && ports.len() != 2 {
            return Some(format!(
                "a wire joins two ports, and {} are named; give --iface twice",
                ports.len()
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
