//! Chooses addresses and ports that a rule's header allows under the stock variables.

use std::net::{Ipv4Addr, SocketAddrV4};

use crate::rule::Rule;

const PORT_VARIABLES: &[(&str, u16)] =
    &[("$HTTP_PORTS", 80), ("$FILE_DATA_PORTS", 80), ("$SSH_PORTS", 22), ("$ORACLE_PORTS", 1521)];
const USUAL_PORTS: &[(&str, u16)] =
    &[("http", 80), ("tls", 443), ("dns", 53), ("smtp", 25), ("ftp", 21), ("ssh", 22), ("smb", 445)];

/// The client, then the server. Each flow has addresses of its own, so that no threshold spans two.
pub fn choose(rule: &Rule, flow: u32) -> [SocketAddrV4; 2] {
    let usual = USUAL_PORTS.iter().find(|entry| entry.0 == rule.protocol).map_or(7000, |entry| entry.1);
    let ports = [20_000 + (flow % 40_000) as u16, usual];
    [0, 1].map(|index| {
        let (addresses, port_list) = &rule.ends[index ^ usize::from(rule.to_client)];
        SocketAddrV4::new(
            address(addresses, flow * 2 + index as u32),
            port(port_list).unwrap_or(ports[index]),
        )
    })
}

fn first(list: &str) -> &str {
    list.trim_start_matches('[').split([',', ']']).next().unwrap_or_default()
}

fn address(list: &str, number: u32) -> Ipv4Addr {
    let item = first(list);
    let is_outside = item == "$EXTERNAL_NET" || item == "!$HOME_NET";
    let base = if is_outside { Ipv4Addr::new(100, 64, 0, 1) } else { Ipv4Addr::new(10, 0, 0, 1) };
    item.split('/').next().and_then(|text| text.parse().ok()).unwrap_or((base.to_bits() + number).into())
}

fn port(list: &str) -> Option<u16> {
    let item = first(list);
    let named = PORT_VARIABLES.iter().find(|entry| entry.0 == item).map(|entry| entry.1);
    named.or(item.split(':').find_map(|bound| bound.parse().ok())).or(item.starts_with('!').then_some(7001))
}
