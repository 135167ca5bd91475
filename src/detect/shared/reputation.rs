//! The scores of hosts in one category of IP reputation.

use ipnet::IpNet;
use prefix_trie::joint::JointPrefixMap;

#[derive(Debug, Default)]
pub struct Reputations(JointPrefixMap<IpNet, u8>);

impl Reputations {
    pub fn insert(&mut self, hosts: IpNet, score: u8) {
        self.0.insert(hosts, score);
    }

    /// That of the narrowest network that holds the host.
    pub fn score(&self, host: std::net::IpAddr) -> Option<u8> {
        self.0.get_lpm(&host.into()).map(|(_, &score)| score)
    }
}
