//! Routing rules.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::duty::Duty;
use super::netlink::{Bytes, Request, Socket, family_header, family_of, optional};
use crate::route::{Rule, Step};

const HEADER_LEN: usize = 12;
const FIB_RULE_INVERT: u32 = 2;
const FR_ACT_TO_TBL: u8 = 1;
const FR_ACT_GOTO: u8 = 2;
const FR_ACT_NOP: u8 = 3;
const FRA_DST: u16 = 1;
const FRA_SRC: u16 = 2;
const FRA_IIFNAME: u16 = 3;
const FRA_GOTO: u16 = 4;
const FRA_PRIORITY: u16 = 6;
const FRA_SUPPRESS_PREFIXLEN: u16 = 14;
const FRA_TABLE: u16 = 15;
const FRA_PROTOCOL: u16 = 21;
const UNDERSTOOD: [u16; 8] =
    [FRA_DST, FRA_SRC, FRA_IIFNAME, FRA_GOTO, FRA_PRIORITY, FRA_SUPPRESS_PREFIXLEN, FRA_TABLE, FRA_PROTOCOL];

fn parse(body: Bytes, any: IpAddr) -> Option<Rule> {
    let attrs = body.skip(HEADER_LEN);
    let prefix = |kind, len_at| IpNet::new(attrs.ip(kind).unwrap_or(any), body.u8_at(len_at)).ok();
    let step = match body.u8_at(7) {
        FR_ACT_TO_TBL => Step::Lookup {
            table: attrs.u32(FRA_TABLE).unwrap_or(body.u8_at(4).into()),
            // It is -1 where nothing is suppressed.
            shortest: attrs.u32(FRA_SUPPRESS_PREFIXLEN).map_or(0, |longest| longest.wrapping_add(1)),
        },
        FR_ACT_GOTO => Step::Jump(attrs.u32(FRA_GOTO)?),
        FR_ACT_NOP => return None,
        _ => Step::Refuse,
    };
    let tests_tos = body.u8_at(3) != 0;
    Some(Rule {
        priority: attrs.u32(FRA_PRIORITY).unwrap_or(0),
        src: prefix(FRA_SRC, 2)?,
        dst: prefix(FRA_DST, 1)?,
        from: attrs.get(FRA_IIFNAME).map(Bytes::string),
        is_opaque: tests_tos || attrs.attrs().any(|(kind, _)| !UNDERSTOOD.contains(&kind)),
        is_inverted: body.u32_at(8) & FIB_RULE_INVERT != 0,
        step,
    })
}

/// The table that a rule sends every packet to; zero if it does anything else.
fn plain_lookup(rule: &Rule) -> u8 {
    let selects = rule.src.prefix_len() > 0 || rule.dst.prefix_len() > 0 || rule.from.is_some();
    match rule.step {
        _ if selects || rule.is_opaque || rule.is_inverted => 0,
        Step::Lookup { table, shortest: 0 } => table.try_into().unwrap_or(0),
        _ => 0,
    }
}

/// The rules of both families and the duties that they are, or neither if they are those that every host has.
pub fn dump(socket: &mut Socket) -> io::Result<(Vec<Rule>, Vec<Duty>)> {
    use libc::{RT_TABLE_DEFAULT as DEFAULT, RT_TABLE_LOCAL as LOCAL, RT_TABLE_MAIN as MAIN};
    let (mut all, mut duties) = (Vec::new(), Vec::new());
    for (any, name) in [(IpAddr::from(Ipv4Addr::UNSPECIFIED), "IPv4"), (Ipv6Addr::UNSPECIFIED.into(), "IPv6")]
    {
        let request =
            Request::dump(libc::RTM_GETRULE, &family_header::<HEADER_LEN>(family_of(any.is_ipv6())));
        // A kernel that has no rules for a family goes by the main table.
        let rules = optional(socket.ask(&request, |body| parse(body, any)))?
            .unwrap_or_else(|| vec![Rule::to_main(any)]);
        let tables: Vec<_> = rules.iter().map(plain_lookup).collect();
        if !matches!(tables[..], [MAIN] | [LOCAL, MAIN] | [LOCAL, MAIN, DEFAULT]) {
            duties.push(Duty::everywhere(&format!("{name} policy routing rules")));
        }
        all.extend(rules);
    }
    Ok((if duties.is_empty() { Vec::new() } else { all }, duties))
}
