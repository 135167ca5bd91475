//! Repeated measurements, and the table of them.

use std::num::NonZero;
use std::{env, fmt};

use anyhow::{Context, Result};

use crate::contender::Contender;

/// A change from the baseline that is smaller than this is not flagged, even if it is steady.
const TOLERANCE: f64 = 1.05;

#[derive(Clone, Copy)]
pub struct Figure {
    unit: &'static str,
    more_is_better: bool,
}

impl Figure {
    pub fn rate(unit: &'static str) -> Self {
        Self { unit, more_is_better: true }
    }

    pub fn cost(unit: &'static str) -> Self {
        Self { unit, more_is_better: false }
    }

    /// How many times better `ours` is.
    fn lead(self, ours: f64, theirs: f64) -> f64 {
        if self.more_is_better { ours / theirs } else { theirs / ours }
    }
}

/// Each contender's values, sorted. xskfw comes first.
pub struct Samples {
    figure: Figure,
    values: Vec<(Contender, Vec<f64>)>,
}

pub fn rounds(usual: usize) -> Result<usize> {
    let Ok(text) = env::var("ROUNDS") else { return Ok(usual) };
    Ok(text.parse::<NonZero<usize>>().context("ROUNDS must be 1 or more")?.get())
}

fn median(sorted: &[f64]) -> f64 {
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

impl Samples {
    /// The contenders take turns, so that a disturbance falls on all of them.
    pub fn take(
        figure: Figure,
        contenders: &[Contender],
        usual_rounds: usize,
        mut measure: impl FnMut(usize) -> Result<f64>,
    ) -> Result<Self> {
        let mut values: Vec<_> = contenders.iter().map(|&contender| (contender, Vec::new())).collect();
        for _ in 0..rounds(usual_rounds)? {
            for (at, (contender, values)) in values.iter_mut().enumerate() {
                values.push(measure(at).context(*contender)?);
            }
        }
        Ok(Self::new(figure, values))
    }

    pub fn new(figure: Figure, mut values: Vec<(Contender, Vec<f64>)>) -> Self {
        values.iter_mut().for_each(|(_, values)| values.sort_by(f64::total_cmp));
        Self { figure, values }
    }

    pub fn medians(&self) -> Vec<f64> {
        self.values.iter().map(|(_, values)| median(values)).collect()
    }

    /// Whether xskfw is clearly worse than its baseline: in the median, and in every round.
    pub fn has_fallen(&self) -> bool {
        let [(_, ours), (Contender::Baseline, before), ..] = self.values.as_slice() else { return false };
        let is_always_worse = ours.iter().all(|&a| before.iter().all(|&b| self.figure.lead(a, b) < 1.0));
        is_always_worse && self.figure.lead(median(before), median(ours)) > TOLERANCE
    }
}

fn three_digits(value: f64) -> String {
    format!("{value:.*}", [100.0, 10.0, 1.0].iter().filter(|&&bound| value < bound).count())
}

impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "  {:<20} {:>14} {:>17} {:>14}", "", self.figure.unit, "range", "xskfw's lead")?;
        for (contender, values) in &self.values {
            let range = format!("{} - {}", three_digits(values[0]), three_digits(values[values.len() - 1]));
            write!(f, "  {contender:<20} {:>14} {range:>17}", three_digits(median(values)))?;
            if *contender != Contender::Xskfw {
                write!(f, " {:>13.3}x", self.figure.lead(median(&self.values[0].1), median(values)))?;
            }
            writeln!(
                f,
                "{}",
                if *contender == Contender::Baseline && self.has_fallen() { "  FALL" } else { "" }
            )?;
        }
        Ok(())
    }
}
