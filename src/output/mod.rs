//! Log formats and files.

mod eve;
mod fast;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use jiff::ZonedDateTime;
use jiff::tz::TimeZone;

use crate::model::{Alert, Timestamp, printable};

/// Lines are written out once this many bytes wait.
const BATCH: usize = 64 << 10;

/// fast.log and eve.json. Only whole lines are written, so other writers and readers can share them.
#[derive(Debug)]
pub struct Logs {
    fast: LogFile,
    eve: LogFile,
    zone: TimeZone,
}

impl Logs {
    /// Creates the folder and both files where they are missing, and appends otherwise.
    pub fn open(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder).map_err(|error| naming("create the log folder", folder, error))?;
        Ok(Self {
            fast: LogFile::open(folder.join("fast.log"))?,
            eve: LogFile::open(folder.join("eve.json"))?,
            zone: TimeZone::system(),
        })
    }

    /// `port_names` is indexed by `AlertSource::Port`.
    pub fn write_alert(&mut self, alert: &Alert, port_names: &[String]) -> io::Result<()> {
        fast::write(&mut self.fast.waiting, alert, &self.zone)?;
        serde_json::to_writer(&mut self.eve.waiting, &eve::record(alert, port_names, &self.zone))?;
        self.eve.waiting.push(b'\n');
        if self.eve.waiting.len() >= BATCH { self.flush() } else { Ok(()) }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.fast.flush().and(self.eve.flush())
    }
}

#[derive(Debug)]
struct LogFile {
    path: PathBuf,
    file: File,
    waiting: Vec<u8>,
}

impl LogFile {
    fn open(path: PathBuf) -> io::Result<Self> {
        let file = File::options().append(true).create(true).open(&path);
        Ok(Self { file: file.map_err(|error| naming("open", &path, error))?, path, waiting: Vec::new() })
    }

    /// Lines that cannot be written are given up, so that a full disk does not fill memory too.
    fn flush(&mut self) -> io::Result<()> {
        let written = self.file.write_all(&self.waiting);
        self.waiting.clear();
        written.map_err(|error| naming("write", &self.path, error))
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
fn address_text(address: IpAddr) -> String {
    match address {
        IpAddr::V4(address) => address.to_string(),
        IpAddr::V6(address) => address.segments().map(|segment| format!("{segment:04x}")).join(":"),
    }
}

/// IANA's keywords, by protocol number.
const PROTOCOL_NAMES: &str = "HOPOPT ICMP IGMP GGP IP-in-IP ST TCP CBT EGP IGP BBN-RCC-MON NVP-II PUP ARGUS EMCON \
    XNET CHAOS UDP MUX DCN-MEAS HMP PRM XNS-IDP TRUNK-1 TRUNK-2 LEAF-1 LEAF-2 RDP IRTP ISO-TP4 NETBLT MFE-NSP \
    MERIT-INP DCCP 3PC IDPR XTP DDP IDPR-CMTP TP++ IL IPv6 SDRP IPv6-Route IPv6-Frag IDRP RSVP GRE DSR BNA ESP AH \
    I-NLSP SWIPE NARP MOBILE TLSP SKIP IPv6-ICMP IPv6-NoNxt IPv6-Opts - CFTP - SAT-EXPAK KRYPTOLAN RVD IPPC - \
    SAT-MON VISA IPCV CPNX CPHB WSN PVP BR-SAT-MON SUN-ND WB-MON WB-EXPAK ISO-IP VMTP SECURE-VMTP VINES TTP \
    NSFNET-IGP DGP TCF EIGRP OSPFIGP Sprite-RPC LARP MTP AX.25 IPIP MICP SCC-SP ETHERIP ENCAP - GMTP IFMP PNNI PIM \
    ARIS SCPS QNX A/N IPComp SNP Compaq-Peer IPX-in-IP VRRP PGM - L2TP DDX IATP STP SRP UTI SMP SM PTP ISIS FIRE \
    CRTP CRUDP SSCOPMCE IPLT SPS PIPE SCTP FC RSVP-E2E-IGNORE Mobility-Header UDPLite MPLS-in-IP manet HIP Shim6 \
    WESP ROHC";

/// An unnamed protocol is its number, after `prefix`.
pub fn protocol_name(number: u8, prefix: &str) -> Cow<'static, str> {
    let name = PROTOCOL_NAMES.split(' ').nth(number.into()).filter(|&name| name != "-");
    name.map_or_else(|| format!("{prefix}{number:03}").into(), Cow::Borrowed)
}
