//! Local times as the logs have them. A second's date and zone are worked out once.

use core::fmt::NumBuffer;

use jiff::tz::TimeZone;

use super::local;
use crate::model::Timestamp;
use crate::model::json::{Json, Plain};
use crate::model::memo::Memo;

const PATTERN: &str = "%Y-%m-%dT%H:%M:%S.000000%z";
const LEN: usize = "2000-01-01T00:00:00.000000+0000".len();
const MICROS: std::ops::Range<usize> = 20..26;

#[derive(Debug)]
pub(super) struct Clock {
    zone: TimeZone,
    seconds: Memo<u64, [u8; LEN]>,
}

impl Clock {
    pub fn new(zone: TimeZone) -> Self {
        Self { zone, seconds: Memo::default() }
    }

    #[inline]
    fn second(&mut self, time: Timestamp) -> &[u8; LEN] {
        self.seconds.get(time.secs() as usize, &time.secs(), || {
            let text = local(time, &self.zone).strftime(PATTERN).to_string();
            *text.as_bytes().first_chunk().expect("the year has four digits")
        })
    }

    pub fn for_eve(&mut self, time: Timestamp) -> impl Json {
        let second = self.second(time);
        Plain(move |out: &mut Vec<u8>| {
            out.extend_from_slice(second);
            fill_micros(out, LEN - MICROS.end, time);
        })
    }

    /// Month first, and without the zone.
    pub fn write_for_fast(&mut self, out: &mut Vec<u8>, time: Timestamp) {
        let [y0, y1, y2, y3, _, m0, m1, _, d0, d1, _, of_day @ .., _, _, _, _, _] = *self.second(time);
        out.extend_from_slice(&[m0, m1, b'/', d0, d1, b'/', y0, y1, y2, y3, b'-']);
        out.extend_from_slice(&of_day);
        fill_micros(out, 0, time);
    }
}

/// Their digits end so many bytes before `text` does.
#[inline]
fn fill_micros(text: &mut [u8], after: usize, time: Timestamp) {
    // The seventh digit keeps the leading zeros.
    let (micros, end) = (1_000_000 + (time.0 % 1_000_000_000) as u32 / 1000, text.len() - after);
    text[end - MICROS.len()..end].copy_from_slice(&micros.format_into(&mut NumBuffer::new()).as_bytes()[1..]);
}
