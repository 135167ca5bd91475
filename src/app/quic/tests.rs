use aes_gcm::AeadInOut;

use super::*;
use crate::app::testing::{counted, udp};
use crate::app::tls::tests::client_hello;

const CONNECTION: &[u8] = b"\x83\x94\xc8\xf0\x3e\x51\x57\x08";

fn crypto(offset: u8, data: &[u8]) -> Vec<u8> {
    [&[6, 0x40, offset, 0x40], &counted(1, data)[..]].concat()
}

fn initial(version: u32, number: u8, frames: Vec<u8>) -> Vec<u8> {
    sealed(CONNECTION, ToServer, version, number, frames)
}

fn sealed(connection: &[u8], direction: Direction, version: u32, number: u8, mut frames: Vec<u8>) -> Vec<u8> {
    let keys = Keys::new(version, connection, direction);
    let first = if version == VERSION_2 { 0xd0 } else { 0xc0 };
    let len = (0x4000 | (1 + frames.len() + keys::TAG) as u16).to_be_bytes();
    let header =
        [&[first][..], &version.to_be_bytes(), &counted(1, connection), &[0, 0], &len, &[number]].concat();
    let nonce = keys.nonce(&[number]).into();
    let tag = keys.payload.encrypt_inout_detached(&nonce, &header, frames.as_mut_slice().into()).unwrap();
    let (mut packet, at) = ([&header[..], &frames, &tag].concat(), header.len() - 1);
    let mask = keys.mask(&packet, at).unwrap();
    packet[0] ^= mask[0] & 0x0f;
    packet[at] ^= mask[1];
    packet
}

#[test]
fn keys_are_those_of_the_standard() {
    let keys = Keys::new(1, CONNECTION, ToServer);
    assert_eq!(hex::encode(keys.nonce(&[])), "fa044b2f42a3fd3b46fb255c");
    let sample = hex::decode("00000000d1b1c98dd7689fb8ec11d242b123dc9b").unwrap();
    assert_eq!(hex::encode(&keys.mask(&sample, 0).unwrap()[..5]), "437b9aec36");
}

#[test]
fn reads_a_hello_that_is_shuffled_over_packets() {
    let hello = client_hello();
    for version in [1, VERSION_2] {
        let first =
            initial(version, 0, [crypto(70, &hello[70..]), vec![0, 0, 1], crypto(0, &hello[..9])].concat());
        let second = initial(version, 1, crypto(9, &hello[9..70]));
        let seen = udp(4433, &[(ToServer, &first), (ToServer, &second)]);
        assert_eq!(seen.request("quic.sni"), ["www.example.test"]);
        assert!(seen.request("ja4.hash")[0].starts_with("q13d0206h2_"));
        assert_eq!(seen.events(), [""; 0]);
    }
}

#[test]
fn reports_what_cannot_be_read() {
    let mut packet = initial(1, 0, vec![0x1e; 30]);
    assert_eq!(udp(443, &[(ToServer, &packet)]).events(), ["error_on_data"]);
    packet[30] ^= 1;
    assert_eq!(udp(443, &[(ToServer, &packet)]).events(), ["failed_decrypt"]);
}

#[test]
fn reads_googles_tags() {
    let packet = b"\xc3Q046\x50connectn\0\0\0\x01CHLO\x02\0\0\0SNI\0\x06\0\0\0UAID\x08\0\0\0a.testme";
    let seen = udp(443, &[(ToServer, packet)]);
    assert_eq!([seen.request("quic.sni"), seen.request("quic.ua")], [["a.test"], ["me"]]);
    assert_eq!(seen.request("quic.cyu.string"), ["46,SNI-UAID"]);
}

/// The hello, for `wwx.example.test` if the letter is `x`.
fn hello_for(letter: u8) -> Vec<u8> {
    let mut hello = client_hello();
    let name = memchr::memmem::find(&hello, b"www.").unwrap();
    hello[name + 2] = letter;
    hello
}

#[test]
fn reads_a_later_hello_on_the_same_tuple() {
    let first = initial(1, 0, crypto(0, &hello_for(b'a')));
    let answer = [&[2], &counted(3, &[&b"\x03\x03"[..], &[0; 32], b"\0\x13\x01\0"].concat())[..]].concat();
    let answer = sealed(CONNECTION, ToClient, 1, 0, crypto(0, &answer));
    let then = |packet: &[u8]| {
        let seen = udp(443, &[(ToServer, &first), (ToClient, &answer), (ToServer, packet)]);
        assert_eq!(seen.events(), [""; 0]);
        (seen.request("quic.sni"), seen.request("quic.version").len())
    };
    let retried = |letter| initial(1, 1, crypto(client_hello().len() as u8, &hello_for(letter)));
    for packet in [retried(b'b'), sealed(b"another!", ToServer, 1, 0, crypto(0, &hello_for(b'b')))] {
        assert_eq!(then(&packet), (vec!["wwa.example.test".into(), "wwb.example.test".into()], 2));
    }
    for packet in [retried(b'a'), first.clone()] {
        assert_eq!(then(&packet), (vec!["wwa.example.test".into()], 1));
    }
}

#[test]
fn other_connections_do_not_hide_a_hello() {
    let hello = client_hello();
    let play = |others: u8| {
        let mut packets = vec![initial(1, 0, crypto(0, &hello[..9]))];
        packets.extend((0..others).map(|id| sealed(&[id; 8], ToServer, 1, 0, vec![1; 9])));
        packets.push(initial(1, 1, crypto(9, &hello[9..])));
        let flow = testing::Flow::new(crate::model::protocol::UDP, 443, false);
        flow.play(&Vec::from_iter(packets.iter().map(|packet| (ToServer, &packet[..]))))
    };
    assert_eq!(play(7).request("quic.sni"), ["www.example.test"]);
    assert_eq!([play(7).limits_hit > 0, play(8).limits_hit > 0], [false, true]);
}

#[test]
fn a_datagram_that_the_server_ignores_hides_no_hello() {
    let packet = initial(1, 0, crypto(0, &client_hello()));
    for junk in [&b"a"[..], b"\xc0\0\0\0\x01\xff", b"INVITE sip:a SIP/2.0\r\n\r\n"] {
        assert_eq!(
            udp(443, &[(ToServer, junk), (ToServer, &packet)]).request("quic.sni"),
            ["www.example.test"]
        );
    }
}
