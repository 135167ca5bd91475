use super::*;

const LAN: u32 = 2;
const WAN: u32 = 3;
const GATEWAY_MAC: [u8; 6] = [2, 0, 0, 0, 0, 9];

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn net(text: &str) -> IpNet {
    text.parse().unwrap()
}

fn router() -> Routing {
    let mut routing = Routing::default();
    routing.add_link(Link::ethernet(LAN, "lan", [2, 0, 0, 0, 0, 1], 9000));
    routing.add_link(Link::ethernet(WAN, "wan", [2, 0, 0, 0, 0, 2], 1500));
    routing.add_address(LAN, net("10.0.0.1/24"));
    routing.add_address(WAN, net("198.51.100.1/24"));
    routing.add_address(WAN, net("192.0.2.1/24"));
    routing.add_route(net("0.0.0.0/0"), Entry::via(WAN, Some(ip("192.0.2.9"))));
    routing.add_neighbour(WAN, ip("192.0.2.9"), GATEWAY_MAC);
    routing
}

fn hop_to(routing: &Routing, dst: &str) -> Option<Hop> {
    let src = if dst.contains(':') { "fd00::2" } else { "10.0.0.2" };
    match routing.route(LAN, ip(src), ip(dst)) {
        Route::Forward(hop) => Some(hop),
        Route::Host => None,
    }
}

fn edit_link(routing: &mut Routing, ifindex: u32, edit: impl FnOnce(&mut Link)) {
    edit(Arc::make_mut(&mut routing.links).get_mut(&ifindex).unwrap());
}

#[test]
fn takes_the_longest_prefix_then_the_lowest_metric() {
    let mut routing = router();
    let default = Hop { ifindex: WAN, next: ip("192.0.2.9"), mac: Some(GATEWAY_MAC), mtu: 1500 };
    assert_eq!(hop_to(&routing, "203.0.113.5"), Some(default));
    let prefix = net("203.0.113.0/24");
    routing.add_route(prefix, Entry { metric: 20, ..Entry::via(WAN, None) });
    routing.add_route(prefix, Entry { metric: 10, mtu: Some(1400), ..Entry::via(LAN, Some(ip("fe80::1"))) });
    let best = Hop { ifindex: LAN, next: ip("fe80::1"), mac: None, mtu: 1400 };
    assert_eq!(hop_to(&routing, "203.0.113.5"), Some(best));
    Arc::make_mut(&mut routing.main).remove(prefix, 10);
    assert_eq!(hop_to(&routing, "203.0.113.5").unwrap().next, ip("203.0.113.5"));
}

#[test]
fn leaves_the_stack_its_own_business() {
    let mut routing = router();
    routing.add_route(net("::/0"), Entry::via(WAN, None));
    routing.add_route(net("172.16.0.0/12"), Entry::new(Target::Kernel));
    routing.add_route(net("100.64.0.0/10"), Entry::new(Target::Object(7)));
    let special = "192.0.2.1 10.0.0.255 255.255.255.255 224.0.0.5 127.0.0.1 0.1.2.3 169.254.1.1";
    for address in special.split(' ') {
        assert_eq!(hop_to(&routing, address), None, "to {address}");
        assert_eq!(routing.route(LAN, ip(address), ip("203.0.113.5")), Route::Host, "from {address}");
    }
    for address in "172.16.0.1 100.64.0.1 ff02::1 fe80::1 ::1 :: ::ffff:1.2.3.4".split(' ') {
        assert_eq!(hop_to(&routing, address), None, "to {address}");
    }
    assert!(hop_to(&routing, "2001:db8::1").is_some());
    edit_link(&mut routing, WAN, |link| link.up = false);
    assert_eq!(hop_to(&routing, "2001:db8::1"), None);
}

#[test]
fn spreads_by_weight_over_live_paths() {
    let mut routing = router();
    let path = |ifindex, weight| Nexthop { ifindex, gateway: None, weight };
    Arc::make_mut(&mut routing.nexthops).insert(7, vec![path(LAN, 1), path(WAN, 3)]);
    routing.add_route(net("203.0.113.0/24"), Entry::new(Target::Object(7)));
    let over_wan = |routing: &Routing| {
        (0..200).filter(|n| hop_to(routing, &format!("203.0.113.{n}")).unwrap().ifindex == WAN).count()
    };
    assert!((125..175).contains(&over_wan(&routing)));
    edit_link(&mut routing, LAN, |link| link.up = false);
    assert_eq!(over_wan(&routing), 200);
}

#[test]
fn follows_the_forwarding_sysctls_and_rp_filter() {
    let mut routing = router();
    routing.add_route(net("172.16.0.0/12"), Entry::new(Target::Kernel));
    let passes = |routing: &Routing| {
        ["10.0.0.2", "203.0.113.5", "172.16.0.1"]
            .map(|src| routing.kernel_would_forward(LAN, ip(src), ip("192.0.2.9")))
    };
    assert_eq!(passes(&routing), [true, true, true]);
    routing.settings.rp_filter = 1;
    assert_eq!(passes(&routing), [true, false, false]);
    edit_link(&mut routing, LAN, |link| link.settings.rp_filter = 2);
    assert_eq!(passes(&routing), [true, true, false]);
    edit_link(&mut routing, LAN, |link| {
        link.settings.forward_ipv4 = false;
        link.settings.forward_ipv6 = false;
    });
    assert_eq!(passes(&routing), [false, false, false]);
    assert!(!routing.kernel_would_forward(LAN, ip("fd00::2"), ip("2001:db8::1")));
    routing.settings.forward_ipv6 = true;
    assert!(routing.kernel_would_forward(LAN, ip("fd00::2"), ip("2001:db8::1")));
}

#[test]
fn chooses_a_source_near_the_next_hop() {
    let mut routing = router();
    assert_eq!(routing.source_address(WAN, ip("203.0.113.5")), Some(ip("192.0.2.1")));
    assert_eq!(routing.source_address(WAN, ip("198.51.100.7")), Some(ip("198.51.100.1")));
    let link_local = LinkAddress { net: net("fe80::2/64"), rank: SourceRank::Unfit };
    Arc::make_mut(&mut routing.addresses).get_mut(&WAN).unwrap().push(link_local);
    assert_eq!(routing.source_address(WAN, ip("2001:db8:9::1")), None);
    routing.add_address(WAN, net("fd00:1::1/64"));
    routing.add_address(WAN, net("2001:db8::1/64"));
    assert_eq!(routing.source_address(WAN, ip("2001:db8:9::1")), Some(ip("2001:db8::1")));
    assert_eq!(routing.source_address(WAN, ip("fd00:2::1")), Some(ip("fd00:1::1")));
}
