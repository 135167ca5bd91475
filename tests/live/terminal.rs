//! What xskfw draws on a terminal, as tmux sees it.

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use xskfw::lab::{Host, Process, SERVER, wait_until};

use crate::support::*;

const TMUX: &str = "tmux -u -f /dev/null -S /run/tmux";

/// A window of 80 by 24.
struct Terminal<'a> {
    host: &'a Host,
    _server: Process,
}

impl<'a> Terminal<'a> {
    fn open(host: &'a Host, command: &str) -> Result<Self> {
        let server = host.start(&format!("env SHELL=/bin/sh {TMUX} -D"))?;
        ensure!(wait_until(|| host.succeeds("test -S /run/tmux").unwrap()), "{}", server.transcript());
        host.run(&format!("{TMUX} new-session -d -x 80 -y 24 '{command}; echo ended with $?; read line'"))?;
        Ok(Self { host, _server: server })
    }

    /// Waits until each pattern's words stand on one line, calling `meanwhile` between looks.
    fn expect(&self, patterns: &[&str], mut meanwhile: impl FnMut()) -> String {
        let mut screen = String::new();
        let shown = wait_until(|| {
            meanwhile();
            screen = self.host.run(&format!("{TMUX} capture-pane -p")).unwrap();
            let has = |pattern: &&str| {
                screen.lines().any(|line| pattern.split(' ').all(|word| line.contains(word)))
            };
            patterns.iter().all(has)
        });
        assert!(shown, "{patterns:?} are not all in\n{screen}");
        screen
    }
}

#[test]
fn top_fits_80_by_24_and_outlasts_the_daemon() -> Result<()> {
    let lab = plain_lab()?;
    let rules = "alert udp any any -> any any (msg:\"Odd \x1b[2J name\"; content:\"needle\"; sid:4242;)\n\
                 alert udp any any -> any any (msg:\"Slow search\"; pcre:\"/(a|b)*c.z/\"; sid:4343;)";
    let mut daemon = start(&lab, BOTH_PORTS, rules)?;
    let pair = Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 5001)?;
    pair.round_trip(b"needle")?;
    let terminal = Terminal::open(&lab.firewall, &format!("{BINARY} top"))?;
    let patterns = [
        "forwarding, 2 rules quits",
        "Flows of 4096 Alerts 2",
        "PATH PKT/S BIT/S WORKER RING FLOWS",
        "closed",
        "10.0.1.2: 203.0.113.2:5001 UDP inspect",
        "4242 10.0.1.2 Odd \\u{1b}[2J name",
        "4343 Slow search",
    ];
    let screen =
        terminal.expect(&patterns, || (0..200).for_each(|_| _ = pair.round_trip(&[b'a'; 100]).unwrap()));
    println!("{screen}");

    daemon.process.signal(Signal::SIGTERM)?;
    terminal.expect(&["it is not running", "4242"], || ());
    lab.firewall.run(&format!("{TMUX} send-keys q"))?;
    assert!(!terminal.expect(&["ended with 0"], || ()).contains("PATH"));
    Ok(())
}

#[test]
fn top_ends_when_its_terminal_goes() -> Result<()> {
    let lab = plain_lab()?;
    let _daemon = start(&lab, BOTH_PORTS, NO_RULES)?;
    let terminal = Terminal::open(&lab.firewall, &format!("exec flock -F /run/top {BINARY} top"))?;
    terminal.expect(&["PATH PKT/S"], || ());
    assert!(!lab.firewall.succeeds("flock -n /run/top true")?);
    lab.firewall.run(&format!("{TMUX} kill-session; flock -w 30 /run/top true")).map(drop)
}

#[test]
fn a_replay_from_a_pipe_logs_while_it_waits() -> Result<()> {
    let lab = plain_lab()?;
    let _daemon = start(&lab, BOTH_PORTS, NO_RULES)?;
    lab.firewall.write("/run/watch.rules", WATCH)?;
    let replay = format!("{BINARY} -r /dev/stdin -k none -S /run/watch.rules -l /run/piped");
    let mut pipe = lab.firewall.start(&format!("sh -c '{BINARY} capture | {replay}'"))?;
    pipe.wait_for("listening")?;
    Datagrams::connect(&lab.client, &lab.server, SERVER.ipv4, 5001)?.round_trip(b"needle")?;
    assert!(wait_until(|| lab.firewall.read("/run/piped/fast.log").is_ok_and(|log| log.contains("watched"))));
    Ok(())
}

#[test]
fn a_long_replay_shows_its_progress_on_a_terminal_only() -> Result<()> {
    let host = Host::new()?;
    let header = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 65535, 1].map(u32::to_le_bytes).concat();
    let record = [[0, 0, 60, 60].map(u32::to_le_bytes).concat(), vec![0; 60]].concat();
    host.enter(|| std::fs::write("/run/head", header).and(std::fs::write("/run/more", record.repeat(1000))))?;
    let replay = |times| {
        let feed = format!(
            "cat /run/head; for i in $(seq {times}); do [ -e /run/stop ] || {{ cat /run/more; sleep 0.1; }}; done"
        );
        format!("({feed}) | {BINARY} -r /dev/stdin -l /run")
    };
    assert_eq!(host.run(&format!("{} 2>&1", replay(10)))?.lines().count(), 1);
    let terminal = Terminal::open(&host, &replay(600))?;
    terminal.expect(&["Replaying: so far"], || ());
    host.write("/run/stop", "")?;
    assert!(!terminal.expect(&["Replayed packets", "ended with 0"], || ()).contains("so far"));
    Ok(())
}
