//! Compares short texts a word at a time. The standard library takes those under sixteen bytes singly.

/// Fewer than eight bytes as a little-endian number.
#[inline(always)]
pub fn short_word(bytes: &[u8]) -> u64 {
    let len = bytes.len();
    if let (Some(&first), Some(&last)) = (bytes.first_chunk(), bytes.last_chunk()) {
        let [first, last] = [first, last].map(|half| u64::from(u32::from_le_bytes(half)));
        return first | last << (8 * (len - 4));
    }
    let placed = |at: usize| u64::from(bytes[at]) << (8 * at);
    if len == 0 { 0 } else { placed(0) | placed(len / 2) | placed(len - 1) }
}

/// The bit that tells the cases apart, in each byte that is a letter.
#[inline(always)]
fn case_bits(word: u64) -> u64 {
    const EACH: u64 = u64::MAX / 255;
    let lower = (word | (0x20 * EACH)) & (0x7f * EACH);
    let from = |byte: u8| lower + u64::from(0x80 - byte) * EACH;
    (from(b'a') & !from(b'z' + 1) & !word & (0x80 * EACH)) >> 2
}

/// It is fastest where `known` is a constant.
#[inline(always)]
pub fn same_but_for_case(text: &[u8], known: &[u8]) -> bool {
    let same = |one: u64, other: u64| (one ^ other) & !case_bits(other) == 0;
    let same_words = |(&one, &other)| same(u64::from_le_bytes(one), u64::from_le_bytes(other));
    text.len() == known.len()
        && match text.last_chunk().zip(known.last_chunk()) {
            Some(lasts) => {
                same_words(lasts) && text.as_chunks().0.iter().zip(known.as_chunks().0).all(same_words)
            }
            None => same(short_word(text), short_word(known)),
        }
}

#[test]
fn any_two_bytes_at_any_place_compare_as_in_the_standard_library() {
    for (len, at) in (1..=17).flat_map(|len| [(len, 0), (len, len / 2), (len, len - 1)]) {
        let (mut text, mut known) =
            (b"aB-\xe1z@[`{0Z\xc1mNoPq"[..len].to_vec(), b"Ab-\xe1Z@[`{0z\xc1MnOpQ"[..len].to_vec());
        for [one, other] in (0..=u16::MAX).map(u16::to_le_bytes) {
            (text[at], known[at]) = (one, other);
            assert_eq!(same_but_for_case(&text, &known), text.eq_ignore_ascii_case(&known));
        }
    }
    assert!(same_but_for_case(b"", b"") && !same_but_for_case(b"a", b"a\0"));
}
