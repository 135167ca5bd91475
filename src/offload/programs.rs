//! Loads the programs, and puts them on the ports all at once or not at all.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, bail};
use libbpf_rs::{MapCore, MapHandle, Object, ObjectBuilder, PrintLevel, Program};

use super::link::{Hook, Link};
use super::maps::Maps;
use super::pins::Pins;
use crate::flow::FlowIndex;
use crate::model::layout::{LAYOUT_VERSION, Settings};
use crate::model::shared::Region;

static OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/xskfw.bpf.o"));
/// The maps that outlive the process.
const KEPT: [&str; 5] = ["settings", "records", "buckets", "action_counts", "local_addresses"];
/// libbpf's warnings, which hold the verifier's verdict.
static WARNINGS: Mutex<String> = Mutex::new(String::new());

pub struct Programs {
    object: Object,
    adopted: bool,
}

/// A program that could not be attached.
#[derive(Debug)]
pub struct Attachment {
    pub ifindex: u32,
    pub hook: Hook,
    pub error: io::Error,
}

fn note_warning(_: PrintLevel, text: String) {
    WARNINGS.lock().unwrap_or_else(PoisonError::into_inner).push_str(&text);
}

fn last_warnings() -> String {
    let all = std::mem::take(&mut *WARNINGS.lock().unwrap_or_else(PoisonError::into_inner));
    let lines: Vec<_> = all.lines().collect();
    lines[lines.len().saturating_sub(12)..].join("\n")
}

/// How many flows the pinned maps are for, if they are all there.
fn pinned_capacity(pins: &Pins) -> Result<Option<u32>> {
    if !KEPT.iter().all(|name| pins.map(name).exists()) {
        return Ok(None);
    }
    let version = pins.settings().map_or(0, |settings| settings[0].version.get());
    if version != LAYOUT_VERSION {
        bail!(
            "the pinned flows have format {version}, and this xskfw knows only {LAYOUT_VERSION}; run the xskfw \
             that made them, or forget them with `xskfw detach`"
        );
    }
    Ok(Some(MapHandle::from_pinned_path(pins.map("records"))?.max_entries()))
}

impl Pins {
    /// The settings that an earlier process left.
    pub fn settings(&self) -> Option<Region<Settings>> {
        Region::map(MapHandle::from_pinned_path(self.map("settings")).ok()?.as_fd(), 1).ok()
    }
}

impl Programs {
    /// Loads the programs with room for `flows`, on the maps in `pins` if an earlier process left some.
    pub fn load(flows: u32, pins: Option<&Pins>) -> Result<(Self, Maps)> {
        libbpf_rs::set_print(Some((PrintLevel::Warn, note_warning)));
        let pinned = pins.map(pinned_capacity).transpose()?.flatten();
        let reused = pins.filter(|_| pinned == Some(flows));
        let mut open = ObjectBuilder::default().open_memory(OBJECT)?;
        for mut map in open.maps_mut() {
            let name = map.name().to_string_lossy().into_owned();
            match (reused, name.as_str()) {
                (Some(pins), name) if KEPT.contains(&name) => map.reuse_pinned_map(pins.map(name))?,
                (_, "records") => map.set_max_entries(flows)?,
                (_, "buckets") => map.set_max_entries(FlowIndex::buckets_for(flows))?,
                (_, "drafts") => map.set_max_entries(libbpf_rs::num_possible_cpus()? as u32)?,
                _ => {}
            }
        }
        let object = open.load().map_err(|error| match error.kind() {
            libbpf_rs::ErrorKind::OutOfMemory => {
                anyhow!("there is no memory for {flows} flows; lower flows.max")
            }
            _ => anyhow!("the kernel refuses the BPF programs: {error}\n{}", last_warnings()),
        })?;
        let programs = Self { object, adopted: reused.is_some() };
        let mut maps =
            Maps::open(|name| programs.map(name), programs.adopted).context("cannot map the flow table")?;
        if let Some(pins) = pins.filter(|_| pinned.is_some() && !programs.adopted) {
            let earlier =
                Maps::open(|name| MapHandle::from_pinned_path(pins.map(name)).or(programs.map(name)), true)?;
            maps.take_over(&earlier)?;
        }
        Ok((programs, maps))
    }

    pub(super) fn map(&self, name: &str) -> libbpf_rs::Result<MapHandle> {
        MapHandle::try_from(
            &self.object.maps().find(|map| map.name() == name).expect("bpf/ declares this map"),
        )
    }

    pub(super) fn program(&self, name: &str) -> Program<'_> {
        self.object.progs().find(|program| program.name() == name).expect("bpf/ defines this program")
    }

    /// Attaches the programs of the helper pair until the result is dropped.
    pub fn attach_helper(&self, kernel_end: u32, worker_end: u32) -> io::Result<[Link; 3]> {
        let attach = |name, ifindex, hook| Link::attach(self.program(name).as_fd(), ifindex, hook);
        Ok([
            attach("helper_ingress", kernel_end, Hook::Ingress)?,
            attach("helper_egress", kernel_end, Hook::Egress)?,
            attach("helper_xdp", worker_end, Hook::Xdp)?,
        ])
    }

    /// Puts the programs on these ports, each with its kind of XDP, and takes them off any other.
    ///
    /// After the inner error, the ports are as they were.
    pub fn attach(&self, ports: &[(u32, Hook)], pins: &Pins) -> Result<Result<(), Attachment>> {
        let (mut new, mut kept): (Vec<(PathBuf, Link)>, Vec<_>) = Default::default();
        for &(ifindex, xdp) in ports {
            // In this order, nothing that a program expects of another is missing in between.
            for (name, hook) in
                [("port_egress", Hook::Egress), ("port_ingress", Hook::Ingress), ("port_xdp", xdp)]
            {
                let (program, pin) = (self.program(name), pins.link(ifindex, hook));
                match Link::open_on(&pin, ifindex) {
                    Some(link) => kept.push((pin, link, program)),
                    None => match Link::attach(program.as_fd(), ifindex, hook) {
                        Ok(link) => new.push((pin, link)),
                        Err(error) => return Ok(Err(Attachment { ifindex, hook, error })),
                    },
                }
            }
        }
        for (_, link, program) in &kept {
            link.replace_program(program.as_fd()).context("cannot replace a pinned program")?;
        }
        let kept: Vec<_> = kept.into_iter().map(|(pin, ..)| pin).collect();
        self.pin(&new, &kept, pins).context("cannot pin the programs").map(Ok)
    }

    fn pin(&self, new: &[(PathBuf, Link)], kept: &[PathBuf], pins: &Pins) -> Result<()> {
        pins.make_room()?;
        pins.remove_links(kept)?;
        for name in KEPT.into_iter().filter(|_| !self.adopted) {
            match fs::remove_file(pins.map(name)) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
                _ => self.map(name)?.pin(pins.map(name))?,
            }
        }
        Ok(new.iter().try_for_each(|(pin, link)| link.pin(pin))?)
    }

    /// Runs a program of a port once, with `context` as the start of its `xdp_md` or `__sk_buff`. Returns its
    /// verdict and the frame as it left it.
    pub fn try_out(&self, hook: Hook, frame: &[u8], context: &mut [u8]) -> Result<(u32, Vec<u8>)> {
        let name = match hook {
            Hook::Xdp | Hook::GenericXdp => "port_xdp",
            Hook::Ingress => "port_ingress",
            Hook::Egress => "port_egress",
        };
        let program =
            self.object.progs_mut().find(|program| program.name() == name).context("no such program")?;
        let mut room = vec![0; frame.len() + 256];
        let output = program.test_run(libbpf_rs::ProgramInput {
            context_in: Some(context),
            data_in: Some(frame),
            data_out: Some(&mut room),
            ..Default::default()
        })?;
        Ok((output.return_value, output.data.map_or(Vec::new(), |data| data.to_vec())))
    }
}
