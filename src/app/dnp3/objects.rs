//! The object headers of an application fragment, after IEEE 1815.

use super::*;

/// Each group, and the bytes of a point in its variations from 1 on. [`BIT`] and [`TWO_BITS`] are packed,
/// and [`SIZED`] points carry their own length.
#[rustfmt::skip]
const POINTS: &[(u8, &[u8])] = &[
    (1, &[BIT, 1]), (2, &[1, 7, 3]), (3, &[TWO_BITS, 1]), (4, &[1, 7, 3]), (10, &[BIT, 1]), (11, &[1, 7]),
    (12, &[11, 11, BIT]), (13, &[1, 7]), (20, &[5, 3, 5, 3, 4, 2, 4, 2]),
    (21, &[5, 3, 5, 3, 11, 9, 11, 9, 4, 2, 4, 2]), (22, &[5, 3, 5, 3, 11, 9, 11, 9]),
    (23, &[5, 3, 5, 3, 11, 9, 11, 9]), (30, &[5, 3, 4, 2, 5, 9]), (31, &[5, 3, 11, 9, 4, 2, 5, 9]),
    (32, &[5, 3, 11, 9, 5, 9, 11, 15]), (33, &[5, 3, 11, 9, 5, 9, 11, 15]), (34, &[2, 4, 4]), (40, &[5, 3, 5, 9]),
    (41, &[5, 3, 5, 9]), (42, &[5, 3, 11, 9, 5, 9, 11, 15]), (43, &[5, 3, 11, 9, 5, 9, 11, 15]),
    (50, &[6, 10, 6, 11]), (51, &[6, 6]), (52, &[2, 2]), (60, &[0; 4]), (70, &[SIZED; 8]), (80, &[BIT]), (81, &[3]),
    (83, &[SIZED]), (85, &[SIZED]), (86, &[SIZED, 1, SIZED]), (87, &[SIZED]), (88, &[SIZED]), (90, &[SIZED]),
    (101, &[2, 4, 8]), (102, &[1]),
    (120, &[SIZED, SIZED, 6, 2, SIZED, SIZED, SIZED, SIZED, SIZED, SIZED, SIZED, SIZED, SIZED, SIZED, SIZED]),
    (121, &[7]), (122, &[7, 13]),
];
const BIT: u8 = 0xf1;
const TWO_BITS: u8 = 0xf2;
const SIZED: u8 = 0xff;

/// Reads, freezes and the like name points without carrying them.
fn only_names_points(function: u8) -> bool {
    matches!(function, 1 | 7..=10 | 20..=22)
}

fn point_size(group: u8, variation: u8) -> Option<u8> {
    let sizes = POINTS.iter().find(|entry| entry.0 == group).map(|entry| entry.1);
    match (group, variation) {
        (110..=113, _) => Some(SIZED),
        (_, 0) => sizes.map(|_| 0),
        _ => sizes?.get(usize::from(variation) - 1).copied(),
    }
}

fn little_endian(reader: &mut Reader, width: usize) -> Option<usize> {
    Some(reader.take(width)?.iter().rfold(0, |number, &byte| number << 8 | usize::from(byte)))
}

/// Notes each object's group and variation. `None` if the fragment is malformed.
pub fn read(function: u8, mut objects: Reader, side: &mut Side) -> Option<()> {
    while !objects.is_empty() {
        let [group, variation, qualifier] = objects.array()?;
        side.put_number(OBJECT, u16::from_be_bytes([group, variation]));
        let Some(size) = point_size(group, variation) else {
            side.raise("unknown_object");
            break;
        };
        let mut number = |width| little_endian(&mut objects, width);
        let count = match qualifier & 15 {
            range @ 0..=5 => {
                let (first, last) = (number(1 << (range % 3))?, number(1 << (range % 3))?);
                last.checked_sub(first)? + 1
            }
            6 => 0,
            range @ 7..=9 => number(1 << (range - 7))?,
            11 => number(1)?,
            _ => return None,
        };
        let code = qualifier >> 4 & 7;
        let prefix = *[0, 1, 2, 4, 1, 2, 4].get(usize::from(code))?;
        let len = match size {
            _ if code >= 4 => {
                (0..count).try_for_each(|_| {
                    little_endian(&mut objects, prefix).and_then(|len| objects.take(len)).map(drop)
                })?;
                0
            }
            _ if only_names_points(function) => count * prefix,
            // The variation of a string is its length.
            _ if (110..=113).contains(&group) => count * (prefix + usize::from(variation)),
            SIZED => objects.0.len(),
            BIT | TWO_BITS => (count * usize::from(size & 3)).div_ceil(8),
            _ => count * (prefix + usize::from(size)),
        };
        objects.take(len)?;
    }
    Some(())
}
