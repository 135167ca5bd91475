//! Thresholds and their kin, in a rule or in a threshold file.

use super::Environment;
use super::bytes::Settings;
use super::draft::Draft;
use super::header::ACTIONS;
use super::values::{Parsed, choice, integer, items, setting, unknown};
use crate::detect::rule::{Limit, Rate, RateKind, Track};

const MAX_LIMITS: usize = 8;

const TRACKS: [(&str, Track); 5] = [
    ("by_src", Track::Source),
    ("by_dst", Track::Destination),
    ("by_both", Track::Pair),
    ("by_rule", Track::Rule),
    ("by_flow", Track::Flow),
];

/// The rules that a line of a threshold file is for. Zero stands for all.
#[derive(Clone, Copy, Debug)]
pub struct Selector {
    pub gid: u32,
    pub sid: u32,
}

fn rate(kind: RateKind, mut settings: Settings) -> Parsed<Limit> {
    let backs_off = matches!(kind, RateKind::Backoff { .. });
    let (track, count) = (choice(&TRACKS, settings.need("track")?)?, integer(settings.need("count")?)?);
    let seconds = if backs_off { 0 } else { integer(settings.need("seconds")?)? };
    settings.finish()?;
    if count == 0 || backs_off && track != Track::Flow {
        return Err("`count` is at least 1, and `backoff` goes with `track by_flow`".into());
    }
    Ok(Limit::Rate(Rate { kind, track, count, seconds }))
}

fn typed_rate(mut settings: Settings) -> Parsed<Limit> {
    let kinds = [
        ("limit", Some(RateKind::Limit)),
        ("threshold", Some(RateKind::Threshold)),
        ("both", Some(RateKind::Both)),
        ("backoff", None),
    ];
    let kind = match choice(&kinds, settings.need("type")?)? {
        Some(kind) => kind,
        None => match integer(settings.need("multiplier")?)? {
            multiplier @ 2.. => RateKind::Backoff { multiplier },
            _ => return Err("`multiplier` is at least 2".into()),
        },
    };
    rate(kind, settings)
}

fn add(draft: &mut Draft, limit: Limit) -> Parsed {
    draft.limits.push(limit);
    if draft.limits.len() > MAX_LIMITS {
        Err(format!("a rule may have {MAX_LIMITS} thresholds at most"))
    } else {
        Ok(())
    }
}

pub fn threshold(draft: &mut Draft, value: &str) -> Parsed {
    add(draft, typed_rate(Settings::new(items(value)))?)
}

pub fn detection_filter(draft: &mut Draft, value: &str) -> Parsed {
    add(draft, rate(RateKind::Detection, Settings::new(items(value)))?)
}

pub fn threshold_line(text: &str, environment: &mut Environment) -> Parsed<(Selector, Limit)> {
    let (verb, rest) = setting(text);
    // The addresses come last, and may hold commas.
    let addresses = rest.match_indices(',').map(|(at, _)| at).find(|&at| setting(&rest[at + 1..]).0 == "ip");
    let mut settings = Settings::new(items(&rest[..addresses.unwrap_or(rest.len())]));
    let selector =
        Selector { gid: integer(settings.need("gen_id")?)?, sid: integer(settings.need("sig_id")?)? };
    let limit = match verb {
        "threshold" | "event_filter" => typed_rate(settings)?,
        "rate_filter" => {
            let action = choice(&ACTIONS[..7], settings.need("new_action")?)?;
            rate(RateKind::Filter { action, timeout: integer(settings.need("timeout")?)? }, settings)?
        }
        "suppress" => {
            let ends = [("by_src", (true, false)), ("by_dst", (false, true)), ("by_either", (true, true))];
            let (hosts, track) = match addresses {
                Some(at) => (setting(&rest[at + 1..]).1, settings.need("track")?),
                None => ("any", "by_either"),
            };
            let (hosts, (source, destination)) = (environment.addresses.parse(hosts)?, choice(&ends, track)?);
            settings.finish()?;
            Limit::Suppress {
                sources: source.then(|| hosts.clone()),
                destinations: destination.then_some(hosts),
            }
        }
        _ => return Err(unknown("entry", verb, ["threshold", "event_filter", "rate_filter", "suppress"])),
    };
    Ok((selector, limit))
}
