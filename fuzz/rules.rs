//! Loads any text as rules, and runs those that load on traffic. Nothing may panic or hang.
//!
//! An input is the rules, and after a zero byte, what the traffic carries.
#![no_main]

mod engine;

fn segment(seq: usize, ack: usize, flags: u8, data: &[u8]) -> Vec<u8> {
    [
        &(seq as u32).to_be_bytes()[..],
        &(ack as u32).to_be_bytes(),
        &[0x50, flags, 0xff, 0xff, 0, 0, 0, 0],
        data,
    ]
    .concat()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (text, data) = input.split_at(input.iter().position(|&byte| byte == 0).unwrap_or(input.len()));
    // These read files that a rule names.
    let names_file = |word: &[u8]| {
        [b"datase", b"datare", b"filemd", b"filesh"].iter().any(|known| word.eq_ignore_ascii_case(*known))
    };
    let Some(loaded) = (!text.windows(6).any(names_file)).then(|| engine::load(text)).flatten() else {
        return;
    };
    loaded.problems.iter().for_each(|problem| drop(problem.to_string()));
    let data = data.get(1..).unwrap_or(b"abc 0123456789");
    let request = [b"POST /", data, b" HTTP/1.1\r\nHost: a\r\nContent-Length: 999\r\n\r\n", data].concat();
    let frames = [
        engine::packet(true, 17, &[&(8 + data.len() as u16).to_be_bytes()[..], &[0; 2], data].concat()),
        engine::packet(true, 6, &segment(0, 0, 0x02, b"")),
        engine::packet(false, 6, &segment(0, 1, 0x12, b"")),
        engine::packet(true, 6, &segment(1, 1, 0x10, &request)),
        engine::packet(true, 6, &segment(1 + request.len(), 1, 0x10, data)),
        engine::packet(false, 6, &segment(1, 1, 0x11, &[b"HTTP/1.1 200 OK\r\n\r\n", data].concat())),
    ];
    engine::replay(&loaded.rules, frames.into_iter().map(|frame| (1, frame)));
});
