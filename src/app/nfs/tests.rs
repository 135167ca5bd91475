use super::*;
use crate::app::testing::{counted, holds, tcp, udp};

fn words(numbers: &[u32]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_be_bytes()).collect()
}

fn call(version: u32, procedure: u32, parts: &[Vec<u8>]) -> (Direction, Vec<u8>) {
    (ToServer, [words(&[1, 0, 2, PROGRAM, version, procedure, 0, 0, 0, 0]), parts.concat()].concat())
}

fn reply(parts: &[Vec<u8>]) -> (Direction, Vec<u8>) {
    (ToClient, [words(&[1, 1, 0, 0, 0, 0, 0]), parts.concat()].concat())
}

fn text(bytes: &[u8; 4]) -> Vec<u8> {
    counted(4, bytes)
}

/// Over UDP, and over TCP with each record in two fragments.
fn play(records: &[(Direction, Vec<u8>)]) -> testing::Seen {
    let seen =
        udp(2049, &records.iter().map(|(direction, bytes)| (*direction, &bytes[..])).collect::<Vec<_>>());
    let mark = |bytes: &[u8]| [&counted(4, &bytes[..24])[..], &[0x80], &counted(3, &bytes[24..])].concat();
    let marked: Vec<_> = records.iter().map(|(direction, bytes)| (*direction, mark(bytes))).collect();
    assert_eq!(
        tcp(2049, &marked.iter().map(|(direction, bytes)| (*direction, &bytes[..])).collect::<Vec<_>>()),
        seen
    );
    seen
}

#[test]
fn files_have_the_names_that_were_looked_up() {
    let seen = play(&[
        call(3, 3, &[text(b"root"), text(b"a.sh")]),
        reply(&[text(b"file")]),
        call(3, READ, &[text(b"file"), words(&[0, 0, 4])]),
        reply(&[words(&[0, 4, 1]), text(b"data")]),
        call(3, WRITE, &[text(b"file"), words(&[0, 0, 4, 0]), text(b"more")]),
        call(3, COMMIT, &[text(b"file")]),
    ]);
    assert_eq!([seen.response("file.name"), seen.response("file.data")], [["a.sh"], ["data"]]);
    assert_eq!([seen.request("file.data"), seen.request("filesize")], [["more"], ["4"]]);
    assert_eq!(seen.request("procedure"), ["3", "7"]);
    let test = |argument| holds(&NFS, "nfs_procedure", argument, b"", 7);
    assert!(test("2<>7") && test("write") && test(">6") && !test("!WRITE"));
}

#[test]
fn follows_compound_calls() {
    let seen = play(&[
        call(4, 1, &[words(&[0, 0, 3, 24, 15]), text(b"a.sh"), words(&[10])]),
        reply(&[words(&[0, 3, 24, 0, 15, 0, 10, 0]), text(b"file")]),
        call(4, 1, &[words(&[0, 0, 2, 22]), text(b"file"), words(&[38, 0, 0, 0, 0, 0, 0, 2]), text(b"data")]),
    ]);
    assert_eq!([seen.request("file.name"), seen.request("file.data")], [["a.sh"], ["data"]]);
}

#[test]
fn tells_an_obsolete_version_from_one_that_never_was() {
    let seen = play(&[call(3, 0, &[]), call(1, 1, &[]), call(9, 1, &[])]);
    assert_eq!(seen.events(), ["unsupported_version", "non_existing_version"]);
}

#[test]
fn an_operation_on_handles_does_not_hide_a_read() {
    let seen = play(&[
        call(4, 1, &[words(&[0, 0, 4, 23, 22]), text(b"file"), words(&[10, 25, 0, 0, 0, 0, 0, 0, 4])]),
        reply(&[words(&[0, 4, 23, 0, 22, 0, 10, 0]), text(b"file"), words(&[25, 0, 1]), text(b"data")]),
    ]);
    assert_eq!(seen.response("file.data"), ["data"]);
}
