//! Makes traffic from rules, and compares what two engines say about it.
//!
//! `generate` writes, for each rule, connections that should match it and some that narrowly should not.
//! `compare` reads two fast.log files. The rules are read here without the engine's parser, so that a
//! misreading there cannot shape the traffic that is to reveal it.

mod buffer;
mod capture;
mod compare;
mod conversation;
mod endpoints;
mod http;
mod regex;
mod rule;
mod tls;

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use buffer::Twist;
use capture::Capture;
use clap::Parser;
use rule::Rule;

#[derive(Parser)]
#[command(about = "Makes traffic from rules, and compares what two engines say about it")]
enum Command {
    /// Write a capture with matching connections and near misses for each rule
    Generate {
        capture: PathBuf,
        #[arg(required = true)]
        rules: Vec<PathBuf>,
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
    /// Compare the (rule, flow) pairs of two fast.log files
    Compare {
        reference: PathBuf,
        other: PathBuf,
        /// Fail if a smaller percentage of the pairs is in both
        #[arg(long, default_value_t = 99.5)]
        min: f64,
    },
}

/// The most bytes in a segment of an ordinary connection.
const MSS: usize = 1448;

fn main() -> anyhow::Result<ExitCode> {
    match Command::parse() {
        Command::Generate { capture, rules, seed } => generate(&capture, &rules, seed)?,
        Command::Compare { reference, other, min } => {
            let agreement = compare::report(&read(&reference)?, &read(&other)?);
            if agreement < min {
                eprintln!("the engines agree on less than {min}% of the pairs");
                return Ok(ExitCode::FAILURE);
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn read(path: &Path) -> anyhow::Result<String> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn generate(path: &Path, files: &[PathBuf], seed: u64) -> anyhow::Result<()> {
    let mut rules = Vec::new();
    for file in files {
        rules.extend(read(file)?.replace("\\\n", "").lines().filter_map(Rule::parse));
    }
    let setters: HashMap<_, _> =
        rules.iter().flat_map(|rule| rule.sets.iter().map(move |bit| (bit, rule))).collect();
    let unwritable = || format!("cannot write {}", path.display());
    let mut capture = Capture::create(path).with_context(unwritable)?;
    for rule in &rules {
        let earlier = rule.needs.iter().filter_map(|bit| setters.get(bit));
        for twist in Twist::ALL {
            let mut random = fastrand::Rng::with_seed(seed << 32 | u64::from(rule.sid));
            let mut messages = Vec::new();
            for setter in earlier.clone() {
                messages.extend(conversation::build(setter, Twist::None, &mut random));
            }
            for _ in 0..rule.repeats {
                messages.extend(conversation::build(rule, twist, &mut random));
            }
            let total: usize = messages.iter().map(|message| message.1.len()).sum();
            let segment = if twist == Twist::Cut { (total / random.usize(3..8)).clamp(8, MSS) } else { MSS };
            let ends = endpoints::choose(rule, capture.flows);
            capture.write_flow(rule, ends, &messages, segment).with_context(unwritable)?;
        }
    }
    println!("{} rules, {} flows, {} packets", rules.len(), capture.flows, capture.packets);
    capture.finish().with_context(unwritable)
}
