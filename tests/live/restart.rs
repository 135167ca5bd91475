//! Restarts under load, and the state that one process leaves to the next.

use anyhow::Result;
use nix::sys::signal::Signal;
use xskfw::lab::{CLIENT, Crowd, Daemon, Host, Lab, Layout, SERVER, Trickle, WAN, Wiring, wait_until};
use xskfw::model::layout::LAYOUT_VERSION;
use xskfw::offload::Pins;

use crate::failure::end;
use crate::support::*;

const SETTINGS: &str = "masquerade = ['wan']
policy.rule = [{ in = 'lan', port = 5001, action = 'accept' }, { in = 'lan', port = 7, action = 'inspect' }]";
const FORBID: &str = r#"drop ip any any -> any any (msg:"forbidden"; content:"forbidden"; sid:2;)"#;

fn again<'a>(lab: &'a Lab) -> Result<Daemon<'a>> {
    let arguments = format!("-c /run/lab.toml {BOTH_PORTS} --set flows.max=4096");
    Daemon::start(&lab.firewall, BINARY.as_ref(), &arguments, FORBID)
}

#[test]
fn fifty_restarts_cost_no_connection_and_let_nothing_forbidden_through() -> Result<()> {
    let lab = Lab::new(Layout::new(Wiring::Tuned, 2))?;
    let Lab { client, firewall, server } = &lab;
    [client, server].into_iter().try_for_each(|end| end.sysctl("ipv4.tcp_thin_linear_timeouts", 1))?;
    let mut daemon = configured(&lab, SETTINGS, BOTH_PORTS, FORBID)?;
    let carrier_changes =
        || firewall.run("cat /sys/class/net/lan/carrier_changes /sys/class/net/wan/carrier_changes");
    let changes_before = carrier_changes()?;
    // On a busy machine, a burst of the crowds can overrun a veth's own ring.
    let overruns = || -> Result<u64> {
        let on = |host: &Host, link| -> Result<u64> {
            Ok(host.read(&format!("/sys/class/net/{link}/statistics/tx_dropped"))?.trim().parse()?)
        };
        Ok(on(client, "eth0")? + on(firewall, "wan")?)
    };
    let overruns_before = overruns()?;
    let gather = |port| Crowd::gather(client, &[CLIENT.ipv4], server, (SERVER.ipv4, port).into(), 500);
    let crowds = [gather(5001)?, gather(7)?];
    let offloaded = Trickle::start(client, server, (SERVER.ipv4, 5001).into(), b"hello")?;
    let forbidden = [
        Trickle::start(client, server, (SERVER.ipv4, 7).into(), b"forbidden")?,
        Trickle::start(client, server, (SERVER.ipv6, 9).into(), b"by the policy")?,
        Trickle::start(server, client, (CLIENT.ipv4, 7).into(), b"from outside")?,
    ];
    assert!(wait_until(
        || flow_to(&daemon, "UDP", SERVER.ipv4, 5001).is_ok_and(|flow| flow["path"] == "offload")
    ));

    for round in 1..=50 {
        end(&mut daemon, [Signal::SIGKILL, Signal::SIGTERM][round % 2])?;
        // These are flows that no record tells the programs to drop.
        let unknown = [
            Trickle::start(client, server, (SERVER.ipv4, 6000 + round as u16).into(), b"by the policy")?,
            Trickle::start(server, client, (CLIENT.ipv6, 6000 + round as u16).into(), b"from outside")?,
        ];
        daemon = again(&lab)?;
        unknown.into_iter().try_for_each(Trickle::leaked_none)?;
        // The ends back off after a few losses in a row, and must get their turn.
        if round % 5 == 0 {
            crowds.iter().try_for_each(Crowd::carries_on)?;
        }
    }
    offloaded.lost_at_most(|| Ok(overruns()? - overruns_before))?;
    forbidden.into_iter().try_for_each(Trickle::leaked_none)?;
    assert_eq!(carrier_changes()?, changes_before);
    let mappings = listing(&daemon, "nat --mappings")?;
    let ports: Vec<_> =
        mappings.iter().filter(|each| each["proto"] == "TCP").map(|each| &each["outside_port"]).collect();
    for seen_as in [crowds[0].seen_as()?, crowds[1].seen_as()?].concat() {
        assert!(seen_as.ip() == WAN.ipv4 && ports.iter().any(|&port| port == seen_as.port()), "{seen_as}");
    }
    Ok(())
}

#[test]
fn state_of_another_format_is_refused_and_left_as_it_is() -> Result<()> {
    let lab = plain_lab()?;
    let mut daemon = configured(&lab, SETTINGS, BOTH_PORTS, FORBID)?;
    let [mut offloaded, mut inspected] =
        [5001, 7].map(|port| Echo::connect(&lab.client, &lab.server, SERVER.ipv4, port).unwrap());
    offloaded.chat(3).and(inspected.chat(3))?;
    end(&mut daemon, Signal::SIGTERM)?;
    let stamp = |version| {
        lab.firewall.enter(|| {
            Pins::claim("/sys/fs/bpf/xskfw".as_ref())
                .map(|pins| pins.settings().unwrap()[0].version.set(version))
        })
    };

    stamp(LAYOUT_VERSION + 1)?;
    let complaint = format!("{:#}", again(&lab).err().expect("it started"));
    assert!(
        complaint.contains(&format!("the pinned flows have format {}", LAYOUT_VERSION + 1)),
        "{complaint}"
    );
    offloaded.chat(3)?;
    assert!(is_silent(&lab.client, SERVER.ipv4)?);

    stamp(LAYOUT_VERSION)?;
    let _daemon = again(&lab)?;
    offloaded.chat(3).and(inspected.chat(3))
}
