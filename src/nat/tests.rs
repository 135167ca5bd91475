use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::*;
use crate::classify::{address_number, number_address};
use crate::model::{DropReason, Timestamp, protocol};

/// Every open flow in a list, searched from the start for each question.
#[derive(Default)]
struct Model(Vec<Binding>);

impl Model {
    fn mappings(&self) -> BTreeMap<End, End> {
        self.0.iter().map(|flow| (flow.outside, flow.inside)).collect()
    }

    /// The ports that a new mapping of `host` may get on `address`.
    fn open_to(&self, plan: &Plan, host: u128, address: u128) -> BTreeSet<u16> {
        let taken: Vec<_> = self.0.iter().filter(|flow| flow.outside.0 == address).collect();
        let holder = |port: u16| {
            let same_block = |flow: &&&Binding| {
                plan.block.is_some() && plan.block_of(flow.outside.1) == plan.block_of(port)
            };
            taken.iter().find(same_block).map(|flow| flow.inside.0)
        };
        let ports = plan.ports.clone().map(|port| port as u16);
        let free: Vec<_> =
            ports.filter(|&port| !is_busy(port) && taken.iter().all(|flow| flow.outside.1 != port)).collect();
        let held_by =
            |wanted| free.iter().copied().filter(|&port| holder(port) == wanted).collect::<BTreeSet<_>>();
        Some(held_by(Some(host))).filter(|own| !own.is_empty()).unwrap_or_else(|| held_by(None))
    }
}

fn is_busy(port: u16) -> bool {
    port.is_multiple_of(11)
}

fn wanted(inside: End) -> Binding {
    Binding { kind: Some(Kind::Udp), inside, outside: inside, peer: Some(inside.0) }
}

#[test]
fn the_allocator_does_what_a_plain_list_allows() {
    let (random, now) = (&mut fastrand::Rng::with_seed(7), Timestamp(0));
    let pool: Vec<u128> = vec![0xc000_0201, 0xc000_0202];
    let (mut busy, mut outlook) = (BusyPorts::default(), Outlook::default());
    busy.insert(protocol::UDP, (1000..1048).filter(|&port| is_busy(port)));
    for block in [None, Some(8)] {
        let plan =
            Arc::new(Plan { pool: pool.clone(), ports: 1000..1048, block, max_ports: 24, ..Plan::default() });
        let (mut mappings, mut model, mut refusals) =
            (Mappings::default(), Model::default(), BTreeSet::new());
        for step in 0..3000 {
            if step % 500 == 0 {
                // A new process fills its book from the flows.
                mappings = Mappings::default();
                assert!(model.0.iter().all(|flow| mappings.hold(&plan, flow, now)));
            }
            if !model.0.is_empty() && random.u8(..10) < [3, 7][step / 400 % 2] {
                mappings.release(&model.0.swap_remove(random.usize(..model.0.len())), now);
                continue;
            }
            let inside = (0x0a00_0000 + u128::from(random.u8(..5)), random.u16(..40));
            let known = model.mappings();
            let own: Vec<_> = known.iter().filter(|(_, theirs)| theirs.0 == inside.0).collect();
            let addresses = own.first().map_or(pool.clone(), |(outside, _)| vec![outside.0]);
            match (
                mappings.acquire(&plan, &wanted(inside), |_| busy.of(Some(Kind::Udp)), &mut outlook, now),
                own.iter().find(|own| *own.1 == inside),
            ) {
                (Ok(outside), existing) => {
                    let is_allowed =
                        own.len() < 24 && model.open_to(&plan, inside.0, outside.0).contains(&outside.1);
                    assert!(
                        addresses.contains(&outside.0)
                            && existing.map_or(is_allowed, |own| *own.0 == outside)
                    );
                    model.0.push(Binding { outside, ..wanted(inside) });
                }
                (Err(reason), existing) => {
                    let exhausted =
                        addresses.iter().any(|&address| model.open_to(&plan, inside.0, address).is_empty());
                    assert!(
                        existing.is_none()
                            && if reason == DropReason::NatLimit { own.len() == 24 } else { exhausted }
                    );
                    refusals.insert(<&str>::from(reason));
                }
            }
            let listed = pool.iter().flat_map(|&address| mappings.list(number_address(address)));
            let listed = listed.map(|each| {
                (
                    (address_number(each.outside_ip), each.outside_port),
                    (address_number(each.inside_ip), each.inside_port),
                )
            });
            assert_eq!(listed.collect::<BTreeMap<_, _>>(), model.mappings());
        }
        assert!(refusals.contains("nat_no_port"), "{refusals:?}");
        model.0.iter().for_each(|flow| mappings.release(flow, now));
        assert!(mappings.usage().is_empty());
    }
}

#[test]
fn an_address_gives_out_all_of_its_ports_once() {
    let plan = Arc::new(Plan { pool: vec![1], ..Plan::default() });
    let (mappings, host) = (Mappings::default(), 0x0a00_0001);
    let acquire = |port| {
        mappings.acquire(&plan, &wanted((host, port)), |_| &NONE_BUSY, &mut Outlook::default(), Timestamp(0))
    };
    let given: Vec<_> = (0..=u16::MAX).map_while(|port| acquire(port).ok()).collect();
    assert!(given.iter().map(|outside| outside.1).collect::<BTreeSet<_>>().into_iter().eq(1024..=u16::MAX));
    // The tables shrink on the way, and must keep the rest.
    let (kept, ended): (Vec<_>, Vec<_>) = (0..).zip(given).partition(|(port, _)| port % 499 == 0);
    for (port, outside) in ended {
        mappings.release(&Binding { outside, ..wanted((host, port)) }, Timestamp(0));
    }
    assert_eq!(mappings.usage()[0].udp, kept.len());
    assert!(kept.into_iter().all(|(port, outside)| acquire(port) == Ok(outside)));
}
