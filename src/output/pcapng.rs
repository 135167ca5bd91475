//! Captured frames as pcapng.

use std::io::{self, Write};
use std::time::Duration;

use pcap_file::DataLink;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use pcap_file::pcapng::blocks::interface_statistics::{InterfaceStatisticsBlock, InterfaceStatisticsOption};
use pcap_file::pcapng::blocks::opt_common::CommonOption;
use pcap_file::pcapng::{PcapNgBlock, PcapNgWriter};

use crate::model::{Path, Timestamp};

const INBOUND: u32 = 1;
const OUTBOUND: u32 = 2;

pub struct Captured {
    /// On CLOCK_MONOTONIC.
    pub time: Timestamp,
    /// Index into the list of held ports.
    pub port: u8,
    pub outbound: bool,
    pub path: Path,
    pub dropped: Option<&'static str>,
    /// Of the whole frame.
    pub len: u32,
    pub bytes: Vec<u8>,
}

pub struct Pcapng<W: Write> {
    file: PcapNgWriter<W>,
    snap_len: u32,
    comment: String,
}

impl<W: Write> Pcapng<W> {
    pub fn begin<'a>(out: W, ports: impl Iterator<Item = &'a str>, snap_len: u32) -> io::Result<Self> {
        let file = PcapNgWriter::new(out).map_err(io::Error::other)?;
        let mut pcapng = Self { file, snap_len, comment: String::new() };
        for name in ports {
            let options = vec![
                InterfaceDescriptionOption::IfName(name.into()),
                InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO),
            ];
            pcapng.write(InterfaceDescriptionBlock {
                linktype: DataLink::ETHERNET,
                snaplen: snap_len,
                options,
            })?;
        }
        Ok(pcapng)
    }

    /// `interface` counts the ports that were given to [`Self::begin`].
    pub fn add(&mut self, interface: usize, time: Timestamp, frame: &Captured) -> io::Result<()> {
        let mut comment = std::mem::take(&mut self.comment);
        comment.clear();
        comment.extend(["path=", frame.path.into()]);
        comment.extend(frame.dropped.into_iter().flat_map(|reason| [" drop=", reason]));
        self.write(EnhancedPacketBlock {
            interface_id: interface as u32,
            timestamp: Duration::from_nanos(time.0),
            original_len: frame.len,
            data: frame.bytes[..frame.bytes.len().min(self.snap_len as usize)].into(),
            options: vec![
                EnhancedPacketOption::Flags(if frame.outbound { OUTBOUND } else { INBOUND }),
                EnhancedPacketOption::Common(CommonOption::Comment(comment.as_str().into())),
            ],
        })?;
        self.comment = comment;
        Ok(())
    }

    pub fn add_totals(
        &mut self,
        interface: usize,
        time: Timestamp,
        captured: u64,
        lost: u64,
    ) -> io::Result<()> {
        self.write(InterfaceStatisticsBlock {
            interface_id: interface as u32,
            timestamp: Duration::from_nanos(time.0),
            options: vec![
                InterfaceStatisticsOption::IsbUsrDeliv(captured),
                InterfaceStatisticsOption::IsbIfDrop(lost),
            ],
        })
    }

    pub fn out(&mut self) -> &mut W {
        self.file.get_mut()
    }

    fn write<'a>(&mut self, block: impl PcapNgBlock<'a>) -> io::Result<()> {
        self.file.write_pcapng_block(block).map(drop).map_err(io::Error::other)
    }
}
