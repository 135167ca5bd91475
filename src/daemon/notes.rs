//! What travels beside a packet that crosses the helper pair. The packet holds its note's serial in place of four
//! bytes, which the note keeps.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::model::layout::*;
use crate::offload::Maps;
use crate::pipeline::{Egress, Origin};

static MERGED_SERIAL: AtomicU32 = AtomicU32::new(0);

fn serial_in(frame: &mut [u8]) -> Option<&mut [u8; 4]> {
    frame.get_mut(EGRESS_SERIAL_AT..)?.first_chunk_mut()
}

/// Finds out where a caught frame was going, and gives it back its bytes.
pub fn read(maps: &Maps, frame: &mut [u8]) -> Option<Origin> {
    let field = serial_in(frame)?;
    let serial = u32::from_ne_bytes(*field);
    let note = maps.egress_note(serial);
    *field = note.replaced.get().to_ne_bytes();
    let egress = Egress {
        mark: note.mark.get(),
        priority: note.priority.get(),
        ticket: note.ticket.get(),
        judged: note.judged.get() != 0,
        ingress: note.ingress.get(),
    };
    let origin = Origin { port: note.port.acquire(), egress: Some(egress), ..Origin::default() };
    // Whoever reuses a note writes the serial first.
    (note.serial.get() == serial && maps.settings().ports.get(usize::from(origin.port))?.ifindex.get() != 0)
        .then_some(origin)
}

/// For a merged packet with these headers, from which the programs could not cut a trailer.
pub fn write(maps: &Maps, head: &mut [u8], handback: &Handback) {
    let (field, serial) = (serial_in(head).expect("it is a frame"), MERGED_SERIAL.fetch_add(1, Relaxed));
    let note = maps.merged_note(serial);
    note.serial.set(serial);
    std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
    note.replaced.set(u32::from_ne_bytes(std::mem::replace(field, serial.to_ne_bytes())));
    let words: &[u32; HANDBACK_WORDS as usize] = bytemuck::cast_ref(handback);
    note.handback.iter().zip(words).for_each(|(stored, &word)| stored.set(word));
}
