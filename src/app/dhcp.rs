//! DHCP. Each message is a transaction.

use std::net::Ipv4Addr;

use super::record::{name_of, push_hex};
use super::*;

pub(super) static DHCP: Protocol = Protocol::over_udp(&["dhcp"], |opening| {
    Guess::when(
        matches!(opening.bytes, [1 | 2, ..])
            && Reader::at(opening.bytes, OPTIONS - 4).u32() == Some(0x6382_5363),
    )
})
.served_on(67)
.parsed(FIELDS, Framed::<Dhcp>::start, describe);

const OPTIONS: usize = 240;
#[rustfmt::skip]
const TYPES: &[(&str, u64)] =
    &[("discover", 1), ("offer", 2), ("request", 3), ("decline", 4), ("ack", 5), ("nak", 6), ("release", 7), ("inform", 8)];

fields! {
    events ["malformed_options" "truncated_options"];
    LEASE = number(&["dhcp.leasetime"]);
    RENEWAL = number(&["dhcp.renewal_time"]);
    REBINDING = number(&["dhcp.rebinding_time"]);
    TYPE = hidden(&["message type"]);
    HOST = hidden(&["host name"]);
    HEADER = hidden(&["fixed part"]);
}

#[derive(Default)]
struct Dhcp;

impl Messages for Dhcp {
    fn message(&mut self, direction: Direction, bytes: &[u8], ledger: &mut Ledger) {
        let side = ledger.message(direction);
        side.keep(HEADER, Reader(bytes).take_up_to(34));
        read_options(Reader::at(bytes, OPTIONS), side).unwrap_or_else(|event| side.raise(event));
    }
}

fn read_options(mut options: Reader, side: &mut Side) -> Result<(), &'static str> {
    loop {
        let code = match options.u8().ok_or("truncated_options")? {
            0 => continue,
            255 => return Ok(()),
            code => code,
        };
        let value = options.counted(1).ok_or("truncated_options")?;
        let number =
            |width| Reader(value).number(width).filter(|_| value.len() == width).ok_or("malformed_options");
        match code {
            12 => side.keep(HOST, value),
            51 => side.keep_number(LEASE, number(4)?),
            53 => side.keep_number(TYPE, number(1)?),
            58 => side.keep_number(RENEWAL, number(4)?),
            59 => side.keep_number(REBINDING, number(4)?),
            _ => {}
        }
    }
}

fn describe(transaction: &Transaction, record: &mut Record) {
    let side = transaction.message();
    let header = side.bytes(HEADER).unwrap_or_default();
    record.set("type", if header.starts_with(&[1]) { "request" } else { "reply" });
    record.set("id", Reader::at(header, 4).u32());
    let mut mac = Vec::new();
    push_hex(&mut mac, Reader::at(header, 28).0, ":");
    record.text("client_mac", &mac[..]);
    record
        .set("assigned_ip", Reader::at(header, 16).u32().map(|address| Ipv4Addr::from(address).to_string()));
    record.set("dhcp_type", side.number(TYPE).and_then(|kind| name_of(TYPES, kind)));
    record.text("hostname", side.bytes(HOST));
    record.set("lease_time", side.number(LEASE));
    record.set("renewal_time", side.number(RENEWAL));
    record.set("rebinding_time", side.number(REBINDING));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::app::testing::udp;

    #[test]
    fn reads_options_and_reports_broken_ones() {
        let play =
            |options: &[u8]| udp(67, &[(ToClient, &[&[2; 236][..], b"\x63\x82\x53\x63", options].concat())]);
        let seen = play(b"\x35\x01\x05\0\x33\x04\0\0\x0e\x10\xff");
        assert_eq!((seen.response("dhcp.leasetime"), seen.events()), (vec!["3600".into()], vec![]));
        assert_eq!(seen.records[&0]["dhcp"]["dhcp_type"], "ack");
        assert_eq!(
            [play(b"\x33\x01\0\xff").events(), play(b"\x33\x04\0").events()],
            [["malformed_options"], ["truncated_options"]]
        );
    }
}
