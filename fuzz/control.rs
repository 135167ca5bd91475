//! Gives the control socket's parser any line. A request that it accepts must come back the same when sent again.
#![no_main]

use xskfw::daemon::control::Request;

libfuzzer_sys::fuzz_target!(|line: &[u8]| {
    let Ok(request) = serde_json::from_slice::<Request>(line) else { return };
    let sent = serde_json::to_string(&request).expect("a client can send every request");
    assert!(!sent.contains('\n'), "a request is one line");
    let again: Request = serde_json::from_str(&sent).expect("what a client sends is understood");
    assert_eq!(format!("{again:?}"), format!("{request:?}"));
});
