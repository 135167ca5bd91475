//! Slots of the flow table that change hands, and those beyond the flow map.

use anyhow::Result;
use xskfw::model::layout::FLOW_TUNNEL;
use xskfw::pipeline::{self, Egress, Fate, Frame, Origin};
use xskfw::wire::Headers;
use xskfw::wire::tcp::SYN;

use super::packet::{Body, CLIENT, Connection, Packet};
use super::{Desk, IFINDEXES, at_desk, number_of};

const SMALL: &str = "flows.max = 64";

#[test]
fn a_slot_that_went_to_another_flow_lets_no_source_out_untranslated() -> Result<()> {
    at_desk("masquerade = ['wan']", false, |desk| {
        desk.change(|network| network.ports.iter_mut().for_each(|port| port.direct = false));
        let delayed = Packet::udp("10.0.1.2:5", "8.8.8.8:53");
        let fate = desk.send("lan", &delayed).fate;
        let Fate::Stack { ticket } = fate else { panic!("{fate:?}") };
        desk.wait(1000);
        assert_eq!(desk.udp("lan", "10.0.1.3:5", "192.168.0.2:53").fate, fate, "the slot is used again");

        let egress = Egress { ticket, judged: true, ingress: IFINDEXES[0], ..Egress::default() };
        let origin = Origin { port: number_of("wan") as u8, egress: Some(egress), ..Origin::default() };
        let mut bytes = delayed.frame("wan");
        let mut frames = [Frame::new(&mut bytes, origin, desk.now())];
        desk.pipeline.process(&mut frames);
        assert_eq!(frames[0].fate, Fate::Resume);
        assert_eq!(Headers::decode(&bytes).unwrap().tuple.src_ip().to_string(), "203.0.113.1");
        let index = desk.pipeline.index();
        assert!(!index.record(index.redeem(ticket).unwrap().slot).is_translated());
    })
}

/// A datagram from this port inside GRE from this host.
fn tunnelled(host: u8, port: u16) -> Packet {
    let inner = Packet::udp(format!("172.16.0.1:{port}"), "172.16.0.2:7").frame("lan");
    let payload = [&[0, 0, 8, 0], &inner[14..]].concat();
    Packet { payload, ..Packet::new(Body::Gre, format!("10.0.1.{host}"), "8.8.8.8") }
}

fn passes(desk: &mut Desk, packet: &Packet) -> bool {
    desk.send_frame("lan", packet.frame("lan")).passed()
}

fn nested_flows(desk: &Desk) -> usize {
    desk.pipeline.index().flows().filter(|(_, record)| record.is_nested()).count()
}

#[test]
fn a_flow_inside_a_tunnel_takes_the_place_of_a_half_open_one() -> Result<()> {
    at_desk(SMALL, false, |desk| {
        assert!(passes(desk, &tunnelled(2, 1)));
        for port in 0..62 {
            Connection::new("lan", format!("10.0.1.3:{}", 1000 + port), "8.8.8.8:80")
                .send(desk, CLIENT, SYN, 0);
        }
        assert!(passes(desk, &tunnelled(2, 2)));
        let evicted = desk.pipeline.holdings().flows_evicted;
        assert_eq!((desk.pipeline.flow_count(), nested_flows(desk), evicted), (64, 2, 1));
    })
}

#[test]
fn a_flow_inside_a_tunnel_ends_no_tunnel() -> Result<()> {
    at_desk(SMALL, false, |desk| {
        let empty = |host| Packet { payload: vec![0; 4], ..tunnelled(host, 1) };
        assert!((2..66).all(|host| passes(desk, &empty(host))));
        // By now each is a single packet that came to nothing.
        desk.wait(5);
        assert!(passes(desk, &tunnelled(2, 1)));
        let tunnels =
            |desk: &Desk| desk.pipeline.index().flows().filter(|(_, record)| record.has(FLOW_TUNNEL)).count();
        assert_eq!((tunnels(desk), nested_flows(desk)), (64, 1));
        assert!(desk.udp("lan", "10.0.1.2:5", "8.8.8.8:53").passed());
        assert_eq!(tunnels(desk), 63, "a flow outside may");
    })
}

#[test]
fn a_standby_holds_no_flow_ready_beyond_the_flow_map() -> Result<()> {
    at_desk(SMALL, false, |desk| {
        let mut open: Vec<_> = (1..=65)
            .map(|port| desk.connect("lan", format!("10.0.1.2:{port}"), "8.8.8.8:80").unwrap())
            .collect();
        let (index, now) = (desk.pipeline.index().clone(), desk.now());
        assert_eq!(index.flows().filter(|&(slot, _)| index.overflows(slot)).count(), 1);
        for (slot, record) in index.flows() {
            let held = desk.pipeline.stand_by(&pipeline::Connection::of(record, 100), now);
            assert_eq!(held, Some((!index.overflows(slot)).then_some(slot)));
        }
        open[64].chat(desk);
    })
}

#[test]
fn every_flow_is_reviewed_although_changes_and_new_flows_keep_coming() -> Result<()> {
    at_desk("", false, |desk| {
        let open = |desk: &mut Desk, ports: std::ops::Range<u16>| {
            ports.for_each(|port| _ = desk.udp("lan", format!("10.0.1.2:{port}"), "8.8.8.8:53"))
        };
        open(desk, 1..5000);
        let first = desk.network.generation;
        for round in 0..6 {
            desk.network.generation += 1;
            desk.pipeline.set_network(std::sync::Arc::new(desk.network.clone()));
            open(desk, 5000 + 10 * round..5010 + 10 * round);
            assert!(desk.pipeline.maintain(desk.now()), "one call should not be enough");
        }
        assert!(desk.pipeline.index().flows().all(|(_, record)| record.generation.get() != first));
    })
}
