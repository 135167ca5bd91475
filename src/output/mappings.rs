//! nat.log: writes it, and finds in it who had an address and port. docs/nat.md gives the format.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp as Time;
use serde::{Deserialize, Serialize};

use super::LogFile;
use crate::model::Timestamp;
use crate::model::json::write_with_serde;
use crate::nat::{Entry, Event, Grant, Kind};

pub const FILE: &str = "nat.log";
const FORMAT: u32 = 1;
/// No line is longer.
const LINE: u64 = 4096;

#[derive(Serialize, Deserialize)]
struct Line {
    seq: u64,
    time: Time,
    /// Only on the line that a process starts with. It lists again the mappings that still hold.
    #[serde(skip_serializing_if = "Option::is_none")]
    format: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    event: Option<Event>,
    #[serde(flatten)]
    grant: Option<Grant>,
}

pub struct MappingLog(pub LogFile);

impl MappingLog {
    /// Also returns the number that the next line should have.
    pub fn open(folder: &Path) -> io::Result<(Self, u64)> {
        let path = folder.join(FILE);
        let log = LogFile::open(path.clone())?;
        let (mut file, mut tail) = (File::open(&path)?, Vec::new());
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(LINE)))?;
        file.take(LINE).read_to_end(&mut tail)?;
        let last =
            tail.rsplit(|&byte| byte == b'\n').find_map(|line| serde_json::from_slice::<Line>(line).ok());
        Ok((Self(log), last.map_or(1, |line| line.seq + 1)))
    }

    /// Without an entry, it is the line that a process starts with.
    pub fn write(&mut self, seq: u64, time: Timestamp, entry: Option<Entry>) -> io::Result<()> {
        let time = Time::from_microsecond((time.0 / 1000) as i64).map_err(io::Error::other)?;
        let (event, grant) = entry.map(|entry| (entry.event, entry.grant)).unzip();
        let record = Line { seq, time, format: entry.is_none().then_some(FORMAT), event, grant };
        self.0.add(|line| {
            write_with_serde(&record, line);
            line.push(b'\n');
        })
    }
}

pub struct Question {
    pub address: IpAddr,
    pub port: u16,
    pub proto: Option<Kind>,
    pub time: Time,
}

#[derive(Debug, Serialize)]
pub struct Holder {
    #[serde(flatten)]
    pub grant: Grant,
    /// Absent where it lies outside the files.
    pub from: Option<Time>,
    pub until: Option<Time>,
    /// False if lines are missing that could have given the port to somebody else.
    pub certain: bool,
}

#[derive(Debug, Default)]
pub struct Answer {
    pub holders: Vec<Holder>,
    /// How many lines are missing or damaged.
    pub missing: u64,
}

fn lines(path: &Path) -> Result<impl Iterator<Item = Result<Option<Line>>>> {
    let cannot = move || format!("cannot read {}", path.display());
    let file = File::open(path).with_context(cannot)?;
    let packed = path.extension().is_some_and(|extension| extension == "gz");
    let bytes: Box<dyn Read> =
        if packed { Box::new(flate2::read::MultiGzDecoder::new(file)) } else { Box::new(file) };
    let (mut reader, mut line) = (BufReader::with_capacity(1 << 16, bytes), Vec::new());
    Ok(std::iter::from_fn(move || {
        line.clear();
        match reader.by_ref().take(LINE).read_until(b'\n', &mut line).with_context(cannot) {
            Ok(0) => None,
            read => Some(read.map(|_| serde_json::from_slice(&line).ok())),
        }
    }))
}

/// The files may come in any order.
pub fn who_had(question: &Question, files: &[PathBuf]) -> Result<Answer> {
    let mut ordered = Vec::new();
    for path in files {
        let mut some = lines(path)?.take(16).peekable();
        let is_empty = some.peek().is_none();
        let first = some.find_map(Result::transpose).transpose()?;
        ensure!(is_empty || first.is_some(), "{} is not a mapping log of xskfw's", path.display());
        ordered.extend(first.map(|line| ((line.time, line.seq), path)));
    }
    ordered.sort();
    ordered.dedup_by_key(|(first, _)| *first);
    let mut search =
        Search { question, answer: Answer::default(), open: Vec::new(), seen: Vec::new(), next: None };
    for (_, path) in ordered {
        for line in lines(path)?.filter_map(Result::transpose) {
            search.read(line?).with_context(|| path.display().to_string())?;
        }
    }
    search.open.drain(..).for_each(|holder| search.answer.holders.push(holder));
    search.answer.holders.retain(|holder| holder.from.is_none_or(|from| from <= question.time));
    Ok(search.answer)
}

struct Search<'a> {
    question: &'a Question,
    answer: Answer,
    /// Who has the port, as far as the lines go that have been read.
    open: Vec<Holder>,
    /// The protocols of which it is known who had the port before.
    seen: Vec<Option<Kind>>,
    next: Option<u64>,
}

impl Search<'_> {
    fn read(&mut self, Line { seq, time, format, event, grant }: Line) -> Result<()> {
        ensure!(format.is_none_or(|format| format <= FORMAT), "a newer xskfw wrote this log");
        let missing = seq.saturating_sub(self.next.replace(seq + 1).unwrap_or(seq));
        self.answer.missing += missing;
        if missing > 0 {
            self.open.iter_mut().for_each(|holder| holder.certain = false);
        }
        if format.is_some() {
            self.close(time, |_| true);
        }
        let Some((event, grant)) = event.zip(grant) else { return Ok(()) };
        let Grant { proto, outside_ip, outside_ports, .. } = grant;
        let Question { address, port, proto: asked, .. } = *self.question;
        let other_protocol = proto.zip(asked).is_some_and(|(proto, asked)| proto != asked);
        if outside_ip != address || !(outside_ports[0]..=outside_ports[1]).contains(&port) || other_protocol {
            return Ok(());
        }
        let from = (event == Event::Map).then_some(time);
        let is_first = !self.seen.contains(&proto);
        let certain = from.is_some() || self.answer.missing == 0;
        let holder = Holder { grant, from, until: None, certain };
        if is_first {
            self.seen.push(proto);
        }
        match event {
            Event::Map => {
                self.close(time, |holder| holder.grant.proto == proto);
                self.open.push(holder);
            }
            Event::Unmap => {
                self.open.extend(is_first.then_some(holder));
                self.close(time, |holder| holder.grant.proto == proto);
            }
        }
        Ok(())
    }

    fn close(&mut self, time: Time, ends: impl Fn(&Holder) -> bool) {
        let ended = self.open.extract_if(.., |holder| ends(holder)).filter(|_| self.question.time < time);
        let asked = ended.filter(|holder| holder.from.is_none_or(|from| from <= self.question.time));
        self.answer.holders.extend(asked.map(|holder| Holder { until: Some(time), ..holder }));
    }
}
