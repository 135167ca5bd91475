//! The command line, and how it overrides the configuration.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::config::{self, Config};

/// An inline firewall, intrusion prevention system and NAT on AF_XDP.
#[derive(Debug, Parser)]
#[command(version, arg_required_else_help = true)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Option<Command>,

    /// Read this TOML configuration
    #[arg(short, long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
    /// Override any key of the configuration
    #[arg(long, value_name = "KEY=VALUE", global = true)]
    set: Vec<String>,

    /// Filter this port; repeat for more
    #[arg(short, long, value_name = "IFACE", value_delimiter = ',', global = true)]
    pub iface: Vec<String>,
    /// Receive queues that each port must have, and the most workers to run [default: the ports' own count]
    #[arg(long, value_name = "N")]
    queues: Option<u32>,
    /// Pin a worker to each of these CPUs, such as 2,4-7
    #[arg(long, value_name = "LIST", value_parser = cpu_list)]
    cpus: Option<CpuList>,
    /// Hide inside addresses behind this port's own; repeat for more
    #[arg(long, value_name = "IFACE", value_delimiter = ',')]
    pub masquerade: Vec<String>,
    /// Join the two ports as a cable would, instead of routing or bridging
    #[arg(long)]
    wire: bool,
    /// Log what drop rules match, but let it through
    #[arg(long)]
    alert_only: bool,
    /// Forward uninspected while xskfw is not running, instead of blocking
    #[arg(long)]
    fail_open: bool,
    /// Serve Prometheus metrics on this address, such as 127.0.0.1:9469
    #[arg(long, value_name = "ADDR")]
    metrics: Option<std::net::SocketAddr>,

    /// Load only these rules: a file, a folder or a glob
    #[arg(short = 'S', value_name = "FILE")]
    only_rules: Vec<PathBuf>,
    /// Load these rules too
    #[arg(short = 's', value_name = "FILE")]
    more_rules: Vec<PathBuf>,
    /// Write fast.log and eve.json here [default: /var/log/xskfw, or . in a replay]
    #[arg(short, long, value_name = "DIR")]
    logs: Option<PathBuf>,

    /// Check the configuration and the rules, and exit
    #[arg(short = 'T', long = "test")]
    pub test: bool,
    /// Replay a pcap or pcapng file instead of filtering ports
    #[arg(short, long, value_name = "FILE", conflicts_with_all = ["iface", "test"])]
    pub replay: Option<PathBuf>,
    /// In a replay, let drop rules block as they would live
    #[arg(long)]
    pub simulate_ips: bool,
    /// Which checksums to check
    #[arg(short = 'k', value_name = "WHICH")]
    checksums: Option<Checksums>,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Show what the running firewall is doing; exits 0 only while every queue is forwarding
    Status {
        #[command(flatten)]
        listing: Listing,
        /// Also count the entries of the flow index, which reads all of it
        #[arg(long)]
        audit: bool,
    },
    /// List the flows
    Flows(Listing),
    /// Watch rates, fill, the busiest flows, alerts and the costliest rules
    Top(Listing),
    /// Copy the frames that arrive and leave, on every path, as pcapng
    Capture(super::capture::Capture),
    /// Show the latest drops, each with its stage, reason and rule
    Drops(super::inquiry::Filter),
    /// Show each decision about a described packet, or about the flow that it belongs to
    Explain(super::explain::Explain),
    /// End the matching flows, on whatever path they are
    Kill {
        #[command(flatten)]
        filter: super::inquiry::Filter,
        /// Send a reset to both ends of each TCP connection
        #[arg(long)]
        reset: bool,
    },
    /// Show the packets and bytes that each policy rule has evaluated and matched
    Policy(Listing),
    /// Show how the outside addresses are used, or who had a port
    Nat(super::nat::Nat),
    /// Check the kernel, the ports and the host, and say how to put right what is in the way
    Doctor(Listing),
    /// Have the running firewall read its configuration and rules again; returns once they are in force
    Reload {
        /// Undo it after so many seconds, unless it is confirmed
        #[arg(long, value_name = "SECONDS")]
        confirm_within: Option<u32>,
        /// Keep the last reload, and read nothing
        #[arg(long, conflicts_with = "confirm_within")]
        confirm: bool,
    },
    /// The check and the hook that keepalived calls on a node of a pair
    Failover(super::failover::Failover),
    /// Remove all that a stopped xskfw left on the ports, so that traffic flows unfiltered
    Detach {
        /// Even if it ran with a policy
        #[arg(long)]
        force: bool,
    },
    /// Show the firewall at work, on namespaces of its own
    Demo,
    /// Send test traffic between hosts of your own, for a bounded time
    Load(super::load::Load),
    /// Print the manual page, in roff
    Manual,
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Debug, Args)]
pub struct Listing {
    /// Print one JSON object a line
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Checksums {
    All,
    None,
}

#[derive(Clone, Debug)]
struct CpuList(Vec<usize>);

fn cpu_list(text: &str) -> Result<CpuList, String> {
    let mut cpus = Vec::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        match (first.trim().parse::<u16>(), last.trim().parse::<u16>()) {
            (Ok(first), Ok(last)) if first <= last => cpus.extend((first..=last).map(usize::from)),
            _ => return Err("write CPU numbers and ranges, such as 2,4-7".into()),
        }
    }
    Ok(CpuList(cpus))
}

impl Arguments {
    /// Reads the configuration file and applies the command line to it.
    pub fn config(&self) -> anyhow::Result<Config> {
        fn replace<T: Clone>(configured: &mut Vec<T>, given: &[T]) {
            if !given.is_empty() {
                *configured = given.to_vec();
            }
        }
        if !matches!(self.command, None | Some(Command::Doctor(_))) {
            self.refuse_idle_options()?;
            return self.paths();
        }
        let mut config = config::load(self.config.as_deref(), &self.set)?;
        replace(&mut config.interfaces, &self.iface);
        replace(&mut config.masquerade, &self.masquerade);
        replace(&mut config.cpus, self.cpus.as_ref().map_or(&[], |cpus| &cpus.0));
        config.queues = self.queues.or(config.queues);
        config.metrics = self.metrics.or(config.metrics);
        config.wire |= self.wire;
        config.alert_only |= self.alert_only;
        config.fail_open |= self.fail_open;
        if !self.only_rules.is_empty() {
            config.rules.files = Some(self.only_rules.clone());
            config.rules.extra_files.clear();
        }
        config.rules.extra_files.extend(self.more_rules.iter().cloned());
        config.paths.logs = self.logs.clone().or(config.paths.logs);
        if let Some(which) = self.checksums {
            config.stream.checksum_validation = Some(which == Checksums::All);
        }
        config.check()?;
        Ok(config)
    }

    /// A configuration in which only the paths can be relied on.
    pub fn paths(&self) -> anyhow::Result<Config> {
        let mut config = config::load_paths(self.config.as_deref(), &self.set)?;
        config.paths.logs = self.logs.clone().or(config.paths.logs);
        Ok(config)
    }

    /// For a command that only talks to the running firewall.
    fn refuse_idle_options(&self) -> anyhow::Result<()> {
        let given = [
            ("--iface", !self.iface.is_empty() && !matches!(self.command, Some(Command::Capture(_)))),
            ("--set", self.set.iter().any(|setting| !setting.trim_start().starts_with("paths."))),
            ("-S", !self.only_rules.is_empty()),
            ("-s", !self.more_rules.is_empty()),
            ("--masquerade", !self.masquerade.is_empty()),
            ("--queues", self.queues.is_some()),
            ("--cpus", self.cpus.is_some()),
            ("--metrics", self.metrics.is_some()),
            ("--wire", self.wire),
            ("--alert-only", self.alert_only),
            ("--fail-open", self.fail_open),
        ];
        match given.into_iter().find(|&(_, is_given)| is_given) {
            Some((option, _)) => {
                anyhow::bail!("{option} would have no effect on this command; give it when xskfw starts")
            }
            None => Ok(()),
        }
    }
}
