//! One line of fast.log.

use std::sync::Arc;

use super::clock::Clock;
use super::{protocol_name, write_address};
use crate::model::json::Json;
use crate::model::memo::Memo;
use crate::model::{Alert, AlertAction, Signature, printable};

#[derive(Debug, Default)]
pub(super) struct Format {
    rules: Memo<Arc<Signature>, String>,
}

fn rule_text(Signature { gid, sid, rev, message, category, priority, .. }: &Signature) -> String {
    format!(
        "[**] [{gid}:{sid}:{rev}] {} [**] [Classification: {}] [Priority: {priority}] {{",
        printable(if message.is_empty() { "(null)" } else { message }),
        printable(category.as_deref().unwrap_or("(null)")),
    )
}

impl Format {
    pub fn alert(&mut self, out: &mut Vec<u8>, alert: &Alert, clock: &mut Clock) {
        let Alert { signature, tuple, .. } = alert;
        clock.write_for_fast(out, alert.time);
        out.extend_from_slice(match alert.action {
            AlertAction::Allowed => b"  ",
            AlertAction::WouldBlock => b"  [wDrop] ",
            AlertAction::Blocked => b"  [Drop] ",
        });
        out.extend_from_slice(
            self.rules.get(signature.sid as usize, signature, || rule_text(signature)).as_bytes(),
        );
        out.extend_from_slice(protocol_name(tuple.protocol, "PROTO:").as_bytes());
        let (src_port, dst_port) =
            alert.icmp.map_or((tuple.src_port, tuple.dst_port), |(kind, code)| (kind.into(), code.into()));
        for (lead, address, port) in [("} ", &tuple.src, src_port), (" -> ", &tuple.dst, dst_port)] {
            out.extend_from_slice(lead.as_bytes());
            write_address(out, address, tuple.ipv6);
            out.push(b':');
            port.write(out);
        }
        out.push(b'\n');
    }
}
