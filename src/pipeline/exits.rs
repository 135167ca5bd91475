//! The ways out that flow entries name by number.

use ahash::HashMap;

use crate::model::layout::{self, EXIT_BRIDGED, EXIT_KEEPS_TAGS, EXIT_WIRE, MAX_EXITS};
use crate::route::{Member, Outlet, Role, Routing, Switching, Topology};
use crate::wire::vlan::Tags;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Exit {
    pub outlet: Outlet,
    /// The interface that the host would have sent by.
    pub ifindex: u32,
    /// `EXIT_*`; none for a routed one.
    pub flags: u8,
}

impl Exit {
    #[inline]
    pub fn is_routed(&self) -> bool {
        self.flags & (EXIT_WIRE | EXIT_BRIDGED) == 0
    }

    /// `tags` is None where frames keep their own.
    pub(super) fn switched(port: u8, ifindex: u32, tags: Option<Tags>, kind: u8) -> Self {
        let outlet = Outlet { port, tags: tags.unwrap_or_default(), mac: [0; 6] };
        Self { outlet, ifindex, flags: kind | if tags.is_none() { EXIT_KEEPS_TAGS } else { 0 } }
    }
}

/// A number keeps its meaning for as long as its exit exists, and is given to another as late as can be.
#[derive(Clone, Debug, Default)]
pub struct Exits {
    /// Number zero is none.
    list: Vec<Option<Exit>>,
    numbers: HashMap<Exit, u16>,
    next: usize,
}

impl Exits {
    /// Those that an earlier process numbered.
    pub fn read(shared: &[layout::Exit]) -> Self {
        let read = |exit: &layout::Exit| {
            let [a, b, c, d, e, f, port, flags] = exit.way.get().to_ne_bytes();
            let tags = Tags::of(&[&[0; 12][..], &exit.tags.get().to_ne_bytes(), &[0; 2]].concat());
            let outlet = Outlet { port: port.checked_sub(1)?, tags, mac: [a, b, c, d, e, f] };
            Some(Exit { outlet, ifindex: exit.ifindex.get(), flags })
        };
        let list: Vec<_> = shared.iter().map(read).collect();
        let numbers = (0..).zip(&list).filter_map(|(number, exit)| Some(((*exit)?, number))).collect();
        Self { next: list.iter().rposition(Option::is_some).unwrap_or(0), list, numbers }
    }

    pub fn write(&self, shared: &[layout::Exit]) {
        for (&Exit { outlet: Outlet { port, tags, mac: [a, b, c, d, e, f] }, ifindex, flags }, &number) in
            &self.numbers
        {
            let shared = &shared[usize::from(number)];
            shared.tags.set(u64::from_ne_bytes(tags.bytes().0));
            shared.ifindex.set(ifindex);
            shared.way.publish(u64::from_ne_bytes([a, b, c, d, e, f, port + 1, flags]));
        }
    }

    /// Numbers each exit that the topology has. Any beyond the table's size are left to the host's stack.
    pub(super) fn follow(&mut self, routing: &Routing, topology: &Topology) {
        let wanted: ahash::HashSet<Exit> = all(routing, topology).into_iter().collect();
        self.numbers.retain(|exit, _| wanted.contains(exit));
        self.list.resize(MAX_EXITS, None);
        for exit in wanted {
            let mut places = (1..MAX_EXITS).map(|step| (self.next + step - 1) % (MAX_EXITS - 1) + 1);
            let is_free =
                |&at: &usize| self.list[at].is_none_or(|old| self.numbers.get(&old) != Some(&(at as u16)));
            if !self.numbers.contains_key(&exit)
                && self.numbers.len() < MAX_EXITS - 1
                && let Some(at) = places.find(is_free)
            {
                (self.list[at], self.next) = (Some(exit), at);
                self.numbers.insert(exit, at as u16);
            }
        }
    }

    #[inline]
    pub(super) fn number(&self, exit: &Exit) -> Option<u16> {
        self.numbers.get(exit).copied()
    }

    #[inline]
    pub(super) fn get(&self, number: u16) -> Option<&Exit> {
        self.list.get(usize::from(number))?.as_ref()
    }
}

fn all(routing: &Routing, topology: &Topology) -> Vec<Exit> {
    let mut exits = Vec::new();
    for (ifindex, _) in topology.covered() {
        exits.extend(topology.outlets(ifindex).iter().map(|&outlet| Exit { outlet, ifindex, flags: 0 }));
    }
    for (port, standing) in (0..).zip(&topology.ports) {
        let switched = |tags, kind| Exit::switched(port, standing.carrier, tags, kind);
        match (standing.switching, routing.link(standing.carrier).map(|link| &link.member)) {
            (Switching::Wire(_), _) => exits.push(switched(None, EXIT_WIRE)),
            (Switching::Bridged(bridge), Some(Member::OfBridge(member))) => {
                let filters =
                    routing.link(bridge).is_some_and(|bridge| bridge.role == Role::Bridge { filters: true });
                let tagged =
                    member.vlans.iter().filter(|(_, tagged)| *tagged).map(|&(id, _)| Some(Tags::single(id)));
                exits.extend(
                    tagged.chain([filters.then_some(Tags::NONE)]).map(|tags| switched(tags, EXIT_BRIDGED)),
                );
            }
            _ => {}
        }
    }
    exits
}
