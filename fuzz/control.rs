//! Gives the control socket's parser any line. A request that it accepts must come back the same when sent again.
//!
//! An input is a request's number, and then what fills its holes, with zero bytes between. After a number past the
//! last request comes a whole line.
#![no_main]

use xskfw::daemon::control::Request;

/// Each `%` is a hole.
const SHAPES: [&str; 14] = [
    r#""status"%"#,
    r#""audit"%"#,
    r#""flows"%"#,
    r#"{"top":%}"#,
    r#""policy"%"#,
    r#""nat"%"#,
    r#""mappings"%"#,
    r#"{"reload":%}"#,
    r#""confirm"%"#,
    r#"{"failover":"%"}"#,
    r#"{"drops":{"host":%,"peer":%,"port":%,"proto":%}}"#,
    r#"{"explain":{"protocol":%,"from":"%","to":"%","interface":%}}"#,
    r#"{"capture":{"ports":[%],"direction":"%","filter":"%","snap_len":%,"count":%}}"#,
    r#"{"kill":{"selection":{"host":%,"peer":%,"port":%,"proto":%},"reset":%}}"#,
];

/// Its place in [`SHAPES`]. A new request does not compile until it has one.
fn shape_of(request: &Request) -> usize {
    match request {
        Request::Status => 0,
        Request::Audit => 1,
        Request::Flows => 2,
        Request::Top(_) => 3,
        Request::Policy => 4,
        Request::Nat => 5,
        Request::Mappings => 6,
        Request::Reload(_) => 7,
        Request::Confirm => 8,
        Request::Failover(_) => 9,
        Request::Drops(_) => 10,
        Request::Explain(_) => 11,
        Request::Capture(_) => 12,
        Request::Kill { .. } => 13,
    }
}

fn fill(shape: &str, fillings: &[u8]) -> Vec<u8> {
    let mut fillings = fillings.split(|&byte| byte == 0);
    let parts: Vec<_> = shape.split('%').map(str::as_bytes).collect();
    let rest = parts[1..].iter().flat_map(|&part| [fillings.next().unwrap_or(b"null"), part]);
    [parts[0]].into_iter().chain(rest).flatten().copied().collect()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&number, rest)) = input.split_first() else { return };
    let number = usize::from(number) % (SHAPES.len() + 1);
    let line = SHAPES.get(number).map_or_else(|| rest.to_vec(), |shape| fill(shape, rest));
    let Ok(request) = serde_json::from_slice::<Request>(&line) else { return };
    assert!(number == SHAPES.len() || number == shape_of(&request));
    let sent = serde_json::to_string(&request).expect("a client can send every request");
    assert!(!sent.contains('\n'), "a request is one line");
    let again: Request = serde_json::from_str(&sent).expect("what a client sends is understood");
    assert_eq!(format!("{again:?}"), format!("{request:?}"));
});
