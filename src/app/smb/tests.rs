use super::*;
use crate::app::dcerpc::tests::packet;
use crate::app::testing::{Flow, counted, tcp};

fn wide(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

/// Zeros, but for these bytes at these offsets.
fn layout(len: usize, parts: &[(usize, &[u8])]) -> Vec<u8> {
    let mut bytes = vec![0; len];
    parts.iter().for_each(|(at, part)| bytes[*at..at + part.len()].copy_from_slice(part));
    bytes
}

fn two(direction: Direction, command: u8, body: Vec<u8>, data: &[u8]) -> (Direction, Vec<u8>) {
    let header = layout(64, &[(0, b"\xfeSMB"), (12, &[command]), (16, &[direction as u8]), (24, &[command])]);
    (direction, counted(4, &[&header, &body, data].concat()))
}

fn one(direction: Direction, command: u8, words: Vec<u8>, data: &[u8]) -> (Direction, Vec<u8>) {
    let header = layout(
        33,
        &[(0, b"\xffSMB"), (4, &[command]), (9, &[(direction as u8) << 7]), (32, &[words.len() as u8 / 2])],
    );
    (direction, counted(4, &[&header[..], &words, &[data.len() as u8, 0], data].concat()))
}

fn play(messages: &[(Direction, Vec<u8>)]) -> testing::Seen {
    tcp(445, &messages.iter().map(|(direction, bytes)| (*direction, &bytes[..])).collect::<Vec<_>>())
}

fn create(name: &str, size: u8) -> [(Direction, Vec<u8>); 2] {
    [
        two(ToServer, 5, layout(56, &[(44, &[120, 0, 2 * name.len() as u8])]), &wide(name)),
        two(ToClient, 5, layout(88, &[(48, &[size]), (64, &[7])]), b""),
    ]
}

fn write(offset: u8, data: &[u8]) -> (Direction, Vec<u8>) {
    two(ToServer, 9, layout(48, &[(2, &[112, 0, data.len() as u8]), (8, &[offset]), (16, &[7])]), data)
}

#[test]
fn files_that_are_closed_in_a_chain_or_left_open_take_bounded_memory() {
    let chain = |(direction, first): (Direction, Vec<u8>), (_, second): (Direction, Vec<u8>)| {
        let mut first = first[4..].to_vec();
        first[20] = first.len() as u8;
        (direction, counted(4, &[&first, &second[4..]].concat()))
    };
    let held_after = |count: u8, messages: &dyn Fn(u8) -> Vec<(Direction, Vec<u8>)>| {
        let (mut smb, mut ledger) = (Smb::default(), Ledger::default());
        for (direction, bytes) in (1..=count).flat_map(messages) {
            smb.version_2(direction, &bytes[4..], &mut ledger).unwrap();
            ledger.settle(direction);
        }
        (smb.transfers.held(), ledger.transactions.len())
    };
    let look = |handle| {
        let asking = chain(create("a", 0)[0].clone(), two(ToServer, 6, layout(24, &[(8, &[0xff; 16])]), b""));
        vec![
            asking,
            chain(two(ToClient, 5, layout(88, &[(64, &[handle])]), b""), two(ToClient, 6, vec![0; 60], b"")),
        ]
    };
    assert_eq!(held_after(200, &look), (0, 0));
    let write = |handle| vec![two(ToServer, 9, layout(48, &[(2, &[112, 0, 4]), (16, &[handle])]), b"text")];
    assert_eq!(held_after(200, &write).1, 64);
}

#[test]
fn reads_logins_shares_and_files() {
    let login =
        layout(64, &[(0, b"NTLMSSP\0\x03"), (28, &[4, 0, 4, 0, 64]), (36, &[6, 0, 6, 0, 68]), (60, &[1])]);
    let start = [
        two(ToServer, 1, layout(24, &[(12, &[88, 0, 74])]), &[login, wide("HQann")].concat()),
        two(ToServer, 3, layout(8, &[(4, &[72, 0, 16])]), &wide(r"\\a\docs")),
    ];
    let transfers = [
        two(ToServer, 8, layout(48, &[(16, &[7])]), b""),
        two(ToClient, 8, layout(16, &[(2, &[80, 0, 99])]), &[b'r'; 99]),
        write(0, b"one "),
        write(4, b"two"),
        two(ToServer, 6, layout(24, &[(8, &[7])]), b""),
    ];
    let seen = play(&[&start[..], &create("a.txt", 99), &transfers].concat());
    assert_eq!([seen.request("smb.ntlmssp_user"), seen.request("smb.ntlmssp_domain")], [["ann"], ["HQ"]]);
    assert_eq!([seen.request("smb.share"), seen.response("file.name")], [[r"\\a\docs"], ["a.txt"]]);
    assert_eq!(
        [seen.request("file.data"), seen.request("filesize"), seen.response("filesize")],
        [["one two"], ["7"], ["99"]]
    );
    assert_eq!(seen.records[&2]["smb"]["command"], "SMB2_COMMAND_CREATE");
    assert_eq!(seen.events(), [""; 0]);
}

#[test]
fn a_pipe_carries_calls_however_it_is_written() {
    let call = packet(0, 3, b"\0\0\0\0\0\0\x1f\0stub");
    let seen = play(&[&create("srvsvc", 0)[..], &[write(0, &call[..9]), write(0, &call[9..])]].concat());
    assert_eq!([seen.request("operation"), seen.request("dcerpc.stub_data")], [["31"], ["stub"]]);
    assert_eq!(seen.request("file.name"), [""; 0]);
}

#[test]
fn reads_version_1() {
    let seen = play(&[
        one(ToServer, 0x75, layout(8, &[(0, &[0xff]), (6, &[1])]), b"\0\\\\a\\IPC$\0?????\0"),
        one(ToServer, 0xa2, layout(48, &[(0, &[0xff])]), b"a.exe\0"),
        one(ToClient, 0xa2, layout(68, &[(0, &[0xff]), (5, &[9])]), b""),
        one(ToServer, 0x2f, layout(24, &[(0, &[0xff]), (4, &[9]), (20, &[90, 0, 59])]), &[b'w'; 90]),
        one(ToServer, 0x04, layout(6, &[(0, &[9])]), b""),
    ]);
    assert_eq!([seen.request("smb.named_pipe"), seen.request("file.name")], [[r"\\a\IPC$"], ["a.exe"]]);
    assert_eq!(seen.request("file.data"), ["w".repeat(90)]);
}

#[test]
fn resumes_after_a_gap_and_reports_overlaps() {
    let flow = Flow::tcp(445)
        .send(ToServer, &write(0, b"one ").1)
        .lose(ToServer, 30)
        .send(ToServer, b"the end of something");
    let seen = flow.play(&[(ToServer, &write(2, b"two").1)]);
    assert_eq!([seen.request("file.data"), seen.events()], [["one two"], ["file_overlap"]]);
}

#[test]
fn reports_irregular_negotiations_logins_and_chains() {
    let negotiate = two(ToServer, 0, layout(36, &[(2, &[1])]), b"");
    let login = layout(64, &[(0, b"NTLMSSP\0\x03"), (36, &[2, 0, 2, 0, 8])]);
    let mut chained = negotiate.clone();
    chained.1[NETBIOS + 21] = 1;
    for (messages, event) in [
        (vec![negotiate.clone(), negotiate.clone()], "duplicate_negotiate"),
        (vec![chained], "record_overflow"),
        (vec![two(ToServer, 1, layout(24, &[(12, &[88, 0, 64])]), &login)], "unusual_ntlmssp_order"),
        (
            vec![negotiate, two(ToClient, 1, vec![0; 8], b"NTLMSSP\0\x02\0\0\0short")],
            "malformed_ntlmssp_response",
        ),
    ] {
        assert_eq!(play(&messages).events(), [event]);
    }
}

#[test]
fn reports_many_pieces_that_wait_for_an_earlier_one() {
    let events = |first: u8| {
        let pieces: Vec<_> = (first..70).map(|offset| write(offset, b"a")).collect();
        play(&[&create("a.txt", 0)[..], &pieces].concat()).events()
    };
    assert_eq!([events(0), events(1)], [&[][..], &["write_queue_cnt_exceeded"]]);
}
