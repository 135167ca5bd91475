//! Many reloads under load, for the test and the benchmark.

use std::time::Instant;

use anyhow::Result;

use super::{CLIENT, Crowd, Daemon, Lab, SERVER, Trickle, wait_until};

/// Keeps the traffic to port 7 under inspection, and lets that to port 5001 go.
const STEERING: &str = r#"
alert ip any any <> any 7 (msg:"watched"; content:"needle"; sid:9000001;)
alert ip any any -> any 5001 (msg:"bypassed"; bypass; noalert; sid:9000002;)
"#;

pub struct Reloads {
    /// After each.
    pub mebibytes: Vec<f64>,
    pub seconds: Vec<f64>,
    /// All of them arrived.
    pub datagrams: u64,
}

impl Reloads {
    /// Each changes one rule, so that every flow is judged again. It fails if a packet or a connection is lost.
    pub fn under_load(lab: &Lab, daemon: &Daemon, rules: &str, times: usize) -> Result<Self> {
        let reload = |round: usize| {
            let changed =
                format!("alert tcp any any -> any 9 (msg:\"changed\"; content:\"{round}\"; sid:9000003;)");
            daemon.write_rules(&[rules, STEERING, &changed].join("\n"))?;
            let start = Instant::now();
            daemon.command("reload")?.finish()?;
            anyhow::Ok((start.elapsed().as_secs_f64(), daemon.heap_mebibytes()?))
        };
        reload(0)?;
        let crowd = Crowd::gather(&lab.client, &[CLIENT.ipv4], &lab.server, (SERVER.ipv4, 7).into(), 50)?;
        let trickle =
            |port| Trickle::start(&lab.client, &lab.server, (SERVER.ipv4, port).into(), b"still here");
        let trickles = [trickle(7)?, trickle(5001)?];
        wait_until(|| trickles.iter().all(|trickle| trickle.arrived() > 0));
        let (seconds, mebibytes) = (1..=times).map(reload).collect::<Result<_>>()?;
        crowd.carries_on()?;
        let datagrams = trickles.into_iter().map(Trickle::lost_none).sum::<Result<_>>()?;
        Ok(Self { mebibytes, seconds, datagrams })
    }
}

/// The medians of the second quarter of some readings, when all has warmed up, and of the last.
pub fn early_and_late(readings: &[f64]) -> [f64; 2] {
    let quarter = (readings.len() / 4).max(1);
    [quarter.min(readings.len() - quarter), readings.len() - quarter].map(|start| {
        let mut part = readings[start..start + quarter].to_vec();
        part.sort_by(f64::total_cmp);
        part[quarter / 2]
    })
}
