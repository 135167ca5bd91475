//! Log formats and files.

mod clock;
mod eve;
mod fast;
pub mod mappings;
pub mod pcapng;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use jiff::ZonedDateTime;
use jiff::tz::TimeZone;

use crate::config::{Eve, EveType};
use crate::model::{Address, Alert, Event, Happening, Timestamp, printable};
use clock::Clock;

/// Lines are written out once this many bytes wait.
const BATCH: usize = 256 << 10;

/// fast.log and eve.json. Only whole lines are written, so other writers and readers can share them.
#[derive(Debug)]
pub struct Logs {
    fast: LogFile,
    eve: LogFile,
    fast_format: fast::Format,
    format: eve::Format,
    clock: Clock,
    alerts_in_eve: bool,
}

impl Logs {
    /// Creates the folder and both files where they are missing, and appends otherwise.
    /// `port_names` is indexed by `AlertSource::Port`.
    pub fn open(folder: &Path, settings: &Eve, port_names: Vec<String>) -> io::Result<Self> {
        fs::create_dir_all(folder).map_err(|error| naming("create the log folder", folder, error))?;
        Ok(Self {
            fast: LogFile::open(folder.join("fast.log"))?,
            eve: LogFile::open(folder.join("eve.json"))?,
            fast_format: fast::Format::default(),
            format: eve::Format::new(port_names, settings.community_id_seed),
            clock: Clock::new(TimeZone::system()),
            alerts_in_eve: settings.has(EveType::Alert),
        })
    }

    pub fn write_alert(&mut self, alert: &Alert) -> io::Result<()> {
        let fast = self.fast.add(|line| self.fast_format.alert(line, alert, &mut self.clock));
        if !self.alerts_in_eve {
            return fast;
        }
        fast.and(self.eve.add(|line| self.format.alert(line, alert, &mut self.clock)))
    }

    pub fn write_event(&mut self, event: &Event) -> io::Result<()> {
        if let Happening::Stored(file) = &event.what {
            let path = self.eve.path.with_file_name(&file.path);
            store(&path, &file.bytes).map_err(|error| {
                self.eve.lost += 1;
                naming("store", &path, error)
            })?;
        }
        self.eve.add(|line| self.format.event(line, event, &mut self.clock))
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.fast.flush().and(self.eve.flush())
    }

    pub fn reopen(&mut self) -> io::Result<()> {
        self.fast.reopen().and(self.eve.reopen())
    }

    /// Lines that could not be written.
    pub fn lost(&self) -> u64 {
        self.fast.lost + self.eve.lost
    }
}

/// The name is a digest of the bytes, so a whole file of that name will do, and no part of one may stay.
fn store(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if path.metadata().is_ok_and(|earlier| earlier.len() == bytes.len() as u64) {
        return Ok(());
    }
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, bytes).inspect_err(|_| _ = fs::remove_file(path))
}

/// A file of lines that is appended to in batches.
#[derive(Debug)]
pub struct LogFile {
    path: PathBuf,
    file: File,
    waiting: Vec<u8>,
    lost: u64,
}

fn append_to(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).open(path).map_err(|error| naming("open", path, error))
}

impl LogFile {
    pub fn open(path: PathBuf) -> io::Result<Self> {
        let (file, mut last) = (append_to(&path)?, *b"\n");
        // A crash may have left half a line, which must not spoil the next.
        if let Some(end) = file.metadata()?.len().checked_sub(1) {
            let _ = File::open(&path).and_then(|earlier| earlier.read_exact_at(&mut last, end));
        }
        Ok(Self { file, path, waiting: if last == *b"\n" { Vec::new() } else { vec![b'\n'] }, lost: 0 })
    }

    /// `write` appends one line, with its end.
    pub fn add(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> io::Result<()> {
        write(&mut self.waiting);
        if self.waiting.len() >= BATCH { self.flush() } else { Ok(()) }
    }

    /// Lines that cannot be written are given up, so that a full disk does not fill memory too.
    pub fn flush(&mut self) -> io::Result<()> {
        let (mut written, mut outcome) = (0, Ok(()));
        while written < self.waiting.len() && outcome.is_ok() {
            match self.file.write(&self.waiting[written..]) {
                Ok(0) => outcome = Err(ErrorKind::WriteZero.into()),
                Ok(count) => written += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => outcome = Err(error),
            }
        }
        if outcome.is_err() {
            self.give_up_after(written);
        }
        self.waiting.clear();
        outcome.map_err(|error| naming("write", &self.path, error))
    }

    fn give_up_after(&mut self, written: usize) {
        let (written, unwritten) = self.waiting.split_at(written);
        self.lost += memchr::memchr_iter(b'\n', unwritten).count() as u64;
        // Half a line would spoil the next one too. A pipe cannot take it back.
        let torn = written.iter().rev().take_while(|&&byte| byte != b'\n').count() as u64;
        if torn > 0 {
            let _ = self.file.metadata().and_then(|file| self.file.set_len(file.len().saturating_sub(torn)));
        }
    }

    /// Lets go of a file that has been rotated away. If no new one can be opened, the old one is kept.
    pub fn reopen(&mut self) -> io::Result<()> {
        let flushed = self.flush();
        self.file = append_to(&self.path)?;
        flushed
    }
}

impl Drop for LogFile {
    fn drop(&mut self) {
        // Whoever cares about the error has called `flush`.
        let _ = self.flush();
    }
}

fn naming(action: &str, path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot {action} {}: {error}", printable(&path.to_string_lossy())))
}

fn local(time: Timestamp, zone: &TimeZone) -> ZonedDateTime {
    jiff::Timestamp::from_nanosecond(time.0.into())
        .expect("64 bits of nanoseconds are in range")
        .to_zoned_datetime(zone.clone())
}

/// Suricata writes IPv6 addresses without any shortening.
fn write_address(out: &mut Vec<u8>, address: &Address, ipv6: bool) {
    if ipv6 {
        for [high, low] in address.0.as_chunks().0 {
            out.extend(
                [high >> 4, high & 15, low >> 4, low & 15]
                    .map(|digit| b"0123456789abcdef"[usize::from(digit)]),
            );
            out.push(b':');
        }
        out.pop();
        return;
    }
    // Copies of a fixed length need no call, and no branch on the number of digits.
    static DOTTED: LazyLock<[([u8; 4], u8); 256]> = LazyLock::new(|| {
        std::array::from_fn(|octet| {
            let text = format!("{octet}.");
            (std::array::from_fn(|at| *text.as_bytes().get(at).unwrap_or(&0)), text.len() as u8)
        })
    });
    let (start, dotted, mut len) = (out.len(), &*DOTTED, 0);
    out.extend_from_slice(&[0; 20]);
    let text = &mut out[start..][..20];
    for &octet in &address.0[..4] {
        let (digits, count) = dotted[usize::from(octet)];
        text[len % 16..][..4].copy_from_slice(&digits);
        len += usize::from(count);
    }
    out.truncate(start + len - 1);
}

/// Suricata's names, by protocol number.
const PROTOCOL_NAMES: &str = "HOPOPT ICMP IGMP GGP IP-in-IP ST TCP CBT EGP IGP BBN-RCC-MON NVP-II PUP ARGUS EMCON \
    XNET CHAOS UDP MUX DCN-MEAS HMP PRM XNS-IDP TRUNK-1 TRUNK-2 LEAF-1 LEAF-2 RDP IRTP ISO-TP4 NETBLT MFE-NSP \
    MERIT-INP DCCP 3PC IDPR XTP DDP IDPR-CMTP TP++ IL IPv6 SDRP IPv6-Route IPv6-Frag IDRP RSVP GRE DSR BNA ESP AH \
    I-NLSP SwIPe NARP MOBILE TLSP SKIP IPv6-ICMP IPv6-NoNxt IPv6-Opts Any CFTP Any SAT-EXPAK KRYPTOLAN RVD IPPC Any \
    SAT-MON VISA IPCU CPNX CPHB WSN PVP BR-SAT-MON SUN-ND WB-MON WB-EXPAK ISO-IP VMTP SECURE-VMTP VINES TTP \
    NSFNET-IGP DGP TCF EIGRP OSPF Sprite-RPC LARP MTP AX.25 OS MICP SCC-SP ETHERIP ENCAP Any GMTP IFMP PNNI PIM \
    ARIS SCPS QNX A/N IPComp SNP Compaq-Peer IPX-in-IP VRRP PGM Any L2TP DDX IATP STP SRP UTI SMP SM PTP IS-IS FIRE \
    CRTP CRUDP SSCOPMCE IPLT SPS PIPE SCTP FC RSVP-E2E-IGNORE Mobility UDPLite MPLS-in-IP manet HIP Shim6 \
    WESP ROHC Ethernet";

/// An unnamed protocol is its number, after `prefix`.
pub fn protocol_name(number: u8, prefix: &str) -> Cow<'static, str> {
    static NAMES: LazyLock<Vec<&str>> = LazyLock::new(|| PROTOCOL_NAMES.split(' ').collect());
    let name = NAMES.get(usize::from(number)).copied();
    name.map_or_else(|| format!("{prefix}{number:03}").into(), Cow::Borrowed)
}
