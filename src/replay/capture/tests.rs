use std::io::Write;

use super::*;

type Packets = Vec<(u64, Vec<u8>)>;

/// The packets as Ethernet, and the error that ended the file.
fn read(file: &[u8]) -> (Packets, Option<String>) {
    let mut temporary = tempfile::NamedTempFile::new().unwrap();
    temporary.write_all(file).unwrap();
    let mut packets = Vec::new();
    let outcome = Capture::open(temporary.path()).and_then(|mut capture| {
        while let Some(record) = capture.next_record()? {
            let mut frame = Vec::new();
            record.append_ethernet(&mut frame);
            packets.push((record.time.0, frame));
        }
        Ok(())
    });
    (packets, outcome.err().map(|error| error.cause.to_string()))
}

fn words(big_endian: bool, values: &[u32]) -> Vec<u8> {
    values
        .iter()
        .flat_map(|value| if big_endian { value.to_be_bytes() } else { value.to_le_bytes() })
        .collect()
}

fn pcap(big_endian: bool, magic: u32, link: u32, packets: &[&[u8]]) -> Vec<u8> {
    let mut file = words(big_endian, &[magic, 0, 0, 0, 65535, link]);
    for packet in packets {
        file.extend(words(big_endian, &[3, 7, packet.len() as u32, packet.len() as u32]));
        file.extend(*packet);
    }
    file
}

fn pcapng() -> Vec<u8> {
    let block = |kind, body: &[u32]| {
        let len = body.len() as u32 * 4 + 12;
        words(false, &[&[kind, len], body, &[len]].concat())
    };
    [
        block(SECTION, &[0x1a2b_3c4d, 1, !0, !0]),
        block(INTERFACE, &[1, 0]),
        block(INTERFACE, &[1, 0, 0x0001_0009, 9]),
        block(5, &[0, 0, 0]),
        block(ENHANCED_PACKET, &[0, 0, 5, 3, 3, 0x0003_0201]),
        block(ENHANCED_PACKET, &[1, 1, 5, 1, 1, 9]),
        block(SIMPLE_PACKET, &[2, 0x0807]),
    ]
    .concat()
}

#[test]
fn reads_both_byte_orders_and_resolutions() {
    let large = vec![7; BUFFER_LEN + 5];
    for big_endian in [false, true] {
        for (magic, time) in [(0xa1b2_c3d4, 3_000_007_000), (0xa1b2_3c4d, 3_000_000_007)] {
            let expected = vec![(time, b"a".to_vec()), (time, large.clone()), (time, vec![])];
            assert_eq!(read(&pcap(big_endian, magic, 1, &[b"a", &large, b""])), (expected, None));
        }
    }
}

#[test]
fn reads_pcapng_with_a_resolution_per_interface() {
    let late = (1 << 32) + 5;
    assert_eq!(read(&pcapng()), (vec![(5000, vec![1, 2, 3]), (late, vec![9]), (late, vec![7, 8])], None));
}

#[test]
fn every_link_becomes_ethernet() {
    let cooked = [&[0; 14][..], &[0x86, 0xdd]].concat();
    let cooked_v2 = [&[0x86, 0xdd][..], &[0; 18]].concat();
    let links: [(u32, &[u8]); 6] = [
        (101, &[]),
        (0, &[30, 0, 0, 0]),
        (113, &cooked),
        (276, &cooked_v2),
        (9, &[0xff, 3, 0, 0x57]),
        (104, &[15, 0, 0x86, 0xdd]),
    ];
    for (link, header) in links {
        let (packets, _) = read(&pcap(false, 0xa1b2_c3d4, link, &[&[header, &[0x60, 1]].concat()]));
        assert_eq!(packets[0].1[12..], [0x86, 0xdd, 0x60, 1], "link type {link}");
    }
}

#[test]
fn errors_name_the_cause() {
    let whole = pcap(false, 0xa1b2_c3d4, 1, &[b"one", b"two"]);
    let cases: [(&[u8], &str); 5] = [
        (b"", "empty"),
        (b"alert tcp any", "not a pcap"),
        (b"\x1f\x8b\x08\x00", "compressed"),
        (&pcap(false, 0xa1b2_c3d4, 127, &[]), "link type 127"),
        (&whole[..whole.len() - 1], "cut short after packet 1"),
    ];
    for (file, cause) in cases {
        assert!(read(file).1.unwrap().contains(cause), "{cause}");
    }
}

#[test]
fn damage_never_yields_more_bytes_than_the_file_has() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let mut file = pcapng();
        let at = random.usize(..file.len());
        file[at] = random.u8(..);
        assert!(read(&file).0.iter().all(|(_, frame)| frame.len() < file.len()));
    }
}
