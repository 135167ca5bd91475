//! Reads any bytes as a capture file. Nothing may panic or hang, or yield more than the file holds.
//!
//! An input is a pcap or pcapng file, so real ones make a good corpus.
#![no_main]

use std::io::Write;
use std::os::fd::AsRawFd;

use xskfw::replay::capture::Capture;

/// What fits in a pipe that nobody reads yet.
const MAX_INPUT: usize = 64 << 10;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let input = &input[..input.len().min(MAX_INPUT)];
    let (reader, mut writer) = std::io::pipe().expect("there are descriptors");
    writer.write_all(input).expect("the pipe is open");
    drop(writer);
    let Ok(mut capture) = Capture::open(format!("/proc/self/fd/{}", reader.as_raw_fd()).as_ref()) else {
        return;
    };
    let (mut frame, mut yielded) = (Vec::new(), 0);
    while let Ok(Some(record)) = capture.next_record() {
        yielded += record.bytes.len();
        frame.clear();
        record.append_ethernet(&mut frame);
    }
    assert!(yielded <= input.len() && capture.bytes_read() <= input.len() as u64);
});
