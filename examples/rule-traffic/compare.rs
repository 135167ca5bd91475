//! Compares the alerts in two fast.log files.

use std::collections::{BTreeMap, BTreeSet};

/// A rule, and a flow's two ends in rising order.
type Pair<'a> = (u32, [&'a str; 2]);

fn pair(line: &str) -> Option<Pair<'_>> {
    let sid = line.split_once("[**] [")?.1.split(':').nth(1)?.parse().ok()?;
    let (from, to) = line.rsplit_once("} ")?.1.split_once(" -> ")?;
    Some((sid, [from.min(to), from.max(to)]))
}

/// Prints the differences and the totals. Returns the percentage of all pairs that both logs have.
pub fn report(reference: &str, other: &str) -> f64 {
    let [reference, other]: [BTreeSet<_>; 2] =
        [reference, other].map(|log| log.lines().filter_map(pair).collect());
    for (label, pairs, without) in [("missed", &reference, &other), ("extra", &other, &reference)] {
        let mut by_rule = BTreeMap::new();
        for (sid, flow) in pairs.difference(without) {
            by_rule.entry(sid).or_insert((0, flow)).0 += 1;
        }
        for (sid, (count, [one, another])) in by_rule {
            println!("{label} {sid} in {count} flows, such as {one} {another}");
        }
    }
    for (label, pairs) in [("reference", &reference), ("other", &other)] {
        let rules: BTreeSet<_> = pairs.iter().map(|pair| pair.0).collect();
        println!("{label}: {} rules fire, in {} pairs", rules.len(), pairs.len());
    }
    let (both, either) = (reference.intersection(&other).count(), reference.union(&other).count());
    let agreement = 100.0 * both as f64 / either.max(1) as f64;
    println!("agreement: {both} of {either} pairs ({agreement:.3}%)");
    agreement
}
