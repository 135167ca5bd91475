//! A capture over the control socket.
//!
//! An empty line accepts the request. Pieces of pcapng follow, each after its length, then a length of zero and a
//! [`Summary`] as an ordinary answer. The client ends the capture by shutting its side.

use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::Wish;
use super::listener::Listening;
use crate::daemon::control::{self, Request};
use crate::model::Timestamp;
use crate::offload::monotonic;
use crate::output::pcapng::Pcapng;

/// What tcpdump takes for "whole".
const WHOLE: u32 = 262_144;
const PIECE: usize = 256 << 10;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    pub captured: u64,
    pub lost: u64,
    is_cut_short: bool,
}

pub fn serve(mut client: &UnixStream, listening: Listening, wish: &Wish) -> io::Result<Summary> {
    client.set_read_timeout(None)?;
    let shared = listening.shared.clone();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            // However the client's side ends, the capture does.
            let _ = io::copy(&mut client, &mut io::sink());
            shared.finish();
        });
        let summary = stream(client, listening, wish);
        client.shutdown(Shutdown::Read).and(summary)
    })
}

fn stream(mut client: &UnixStream, listening: Listening, wish: &Wish) -> io::Result<Summary> {
    writeln!(client)?;
    let mut send = |piece: &mut Vec<u8>| {
        client.write_all(&(piece.len() as u32).to_ne_bytes())?;
        client.write_all(piece).map(|()| piece.clear())
    };
    let shared = &listening.shared;
    let names = shared.ports.iter().map(|(name, _)| name.as_str());
    let mut file = Pcapng::begin(
        Vec::new(),
        names,
        wish.snap_len.filter(|&len| len > 0).map_or(WHOLE, |len| len.min(WHOLE)),
    )?;
    send(file.out())?;
    let mut captured = vec![0; shared.ports.len()];
    // Taken once, so that setting the clock puts no frames out of order.
    let to_wall = shared.maps.to_wall(shared.maps.now()).0.wrapping_sub(monotonic());
    let wall = |time: Timestamp| Timestamp(time.0.wrapping_add(to_wall));
    while let Some(lot) = listening.next_lot() {
        for (left, (position, frame)) in (0..lot.len()).rev().zip(lot) {
            file.add(position, wall(frame.time), &frame)?;
            captured[position] += 1;
            if left == 0 || file.out().len() >= PIECE {
                send(file.out())?;
            }
        }
    }
    let mut summary = Summary { is_cut_short: shared.is_cut_short.load(Relaxed), ..Summary::default() };
    for (position, (captured, lost)) in captured.into_iter().zip(&shared.lost).enumerate() {
        let lost = lost.load(Relaxed);
        file.add_totals(position, wall(Timestamp(monotonic())), captured, lost)?;
        summary = Summary { captured: summary.captured + captured, lost: summary.lost + lost, ..summary };
    }
    send(file.out())?;
    send(&mut Vec::new()).map(|()| summary)
}

/// The client's end.
pub struct Session(BufReader<UnixStream>);

impl Session {
    /// Returns once copies are being made.
    pub fn open(folder: &Path, wish: Wish) -> Result<Self> {
        let mut stream = BufReader::with_capacity(PIECE, control::open(folder, &Request::Capture(wish))?);
        stream.get_ref().set_read_timeout(None)?;
        control::read_answer(&mut stream, |_| Ok(()))?;
        Ok(Self(stream))
    }

    /// Calling the result ends the capture, after the frames that have been seen so far.
    pub fn stopper(&self) -> io::Result<impl Fn() + Send + use<>> {
        let stream = self.0.get_ref().try_clone()?;
        Ok(move || drop(stream.shutdown(Shutdown::Write)))
    }

    pub fn copy_to(mut self, out: &mut impl Write) -> Result<Summary> {
        const CUT_OFF: &str = "xskfw stopped, or bound its ports again, during the capture";
        let mut piece = Vec::new();
        loop {
            let mut len = [0; 4];
            self.0.read_exact(&mut len).ok().context(CUT_OFF)?;
            piece.resize(u32::from_ne_bytes(len) as usize, 0);
            if piece.is_empty() {
                break;
            }
            self.0.read_exact(&mut piece).ok().context(CUT_OFF)?;
            out.write_all(&piece)?;
        }
        let mut summary = Summary::default();
        control::read_answer(&mut self.0, |line| Ok(serde_json::from_str(line).map(|read| summary = read)?))?;
        ensure!(!summary.is_cut_short, CUT_OFF);
        Ok(summary)
    }
}
