//! Google's QUIC up to version 46, whose client hello is a list of tags in the clear.

use super::*;

/// The most tags of a hello that are read.
const MAX_TAGS: usize = 128;

pub fn is_google(version: u32) -> bool {
    matches!(version.to_be_bytes(), [b'Q', b'0', b'0'..=b'4', b'0'..=b'9'])
}

/// Takes a packet from its version on. The hello is found by its tag, since the framing differs by version.
pub fn read_hello(version: u32, packet: &[u8], side: &mut Side) -> Option<()> {
    let start = memchr::memmem::find(&packet[..packet.len().min(80)], b"CHLO")?;
    let mut reader = Reader::at(packet, start + 4);
    let count = usize::from(reader.u16_le()?).min(MAX_TAGS);
    let (index, values) = (reader.skip(2).take(count * 8)?, reader.0);
    let (mut tags, mut from) =
        (format!("{},", String::from_utf8_lossy(&version.to_be_bytes()[2..])).into_bytes(), 0);
    for (position, entry) in index.as_chunks::<8>().0.iter().enumerate() {
        let end = Reader::at(entry, 4).u32_le()? as usize;
        match (&entry[..4], values.get(std::mem::replace(&mut from, end)..end)) {
            (b"SNI\0", Some(name)) => side.keep(SNI, name),
            (b"UAID", Some(agent)) => side.keep(USER_AGENT, agent),
            _ => {}
        }
        tags.extend((position > 0).then_some(b'-'));
        tags.extend(entry[..4].iter().filter(|&&byte| byte != 0));
    }
    side.put(CYU_STRING, &tags);
    side.build(CYU, |out| push_md5(out, &tags));
    Some(())
}
