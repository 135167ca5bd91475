//! One line of fast.log.

use std::io::{self, Write};

use jiff::tz::TimeZone;

use super::{local, protocol_name, write_address};
use crate::model::{Alert, AlertAction, Signature, printable};

pub(super) fn write(out: &mut Vec<u8>, alert: &Alert, zone: &TimeZone) -> io::Result<()> {
    let Signature { gid, sid, rev, message, category, priority, .. } = &*alert.signature;
    let tuple = &alert.tuple;
    let action = match alert.action {
        AlertAction::Allowed => "",
        AlertAction::WouldBlock => "[wDrop] ",
        AlertAction::Blocked => "[Drop] ",
    };
    let (src_port, dst_port) = match alert.icmp {
        Some((kind, code)) => (kind.into(), code.into()),
        None => (tuple.src_port, tuple.dst_port),
    };
    write!(
        out,
        "{}  {action}[**] [{gid}:{sid}:{rev}] {} [**] [Classification: {}] [Priority: {priority}] \
         {{{}}} ",
        local(alert.time, zone).strftime("%m/%d/%Y-%H:%M:%S.%6f"),
        printable(if message.is_empty() { "(null)" } else { message }),
        printable(category.as_deref().unwrap_or("(null)")),
        protocol_name(tuple.protocol, "PROTO:"),
    )?;
    write_address(out, tuple.src_ip());
    write!(out, ":{src_port} -> ")?;
    write_address(out, tuple.dst_ip());
    writeln!(out, ":{dst_port}")
}
