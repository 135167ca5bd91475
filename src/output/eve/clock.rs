//! Times as EVE has them. A second's date and zone are worked out once.

use std::cell::Cell;

use jiff::tz::TimeZone;

use crate::model::Timestamp;
use crate::model::json::{Json, Plain};
use crate::output::local;

/// A flow's record looks some minutes back.
const REMEMBERED: usize = 512;
const PATTERN: &str = "%Y-%m-%dT%H:%M:%S.000000%z";
const LEN: usize = "2000-01-01T00:00:00.000000+0000".len();
const MICROS: std::ops::Range<usize> = 20..26;

#[derive(Debug)]
pub struct Clock {
    pub zone: TimeZone,
    seconds: Vec<Cell<(u64, [u8; LEN])>>,
}

impl Clock {
    pub fn new(zone: TimeZone) -> Self {
        Self { zone, seconds: vec![Cell::new((u64::MAX, [0; LEN])); REMEMBERED] }
    }

    pub fn text(&self, time: Timestamp) -> impl Json {
        let place = &self.seconds[time.secs() as usize % REMEMBERED];
        if place.get().0 != time.secs() {
            let text = local(time, &self.zone).strftime(PATTERN).to_string();
            place.set((time.secs(), *text.as_bytes().first_chunk().expect("the year has four digits")));
        }
        let (mut text, mut micros) = (place.get().1, (time.0 % 1_000_000_000) as u32 / 1000);
        for digit in text[MICROS].iter_mut().rev() {
            (*digit, micros) = (b'0' + (micros % 10) as u8, micros / 10);
        }
        Plain(move |out: &mut Vec<u8>| out.extend_from_slice(&text))
    }
}
