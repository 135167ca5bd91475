//! The programs of bpf/bench.bpf.c on one host.

use anyhow::{Context, Result};
use libbpf_rs::{Link, MapCore, MapFlags, MapHandle, Object, ObjectBuilder};
use nix::net::if_::if_nametoindex;
use xskfw::lab::Host;

static OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/bench.bpf.o"));

/// What the sink is told, and what it counts.
#[derive(Clone, Copy)]
pub enum Cell {
    /// While this is not zero, each frame is answered.
    Answering,
    Arrived,
    /// The source was not an inside address.
    Translated,
    /// The last byte was `!`.
    Forbidden,
}

pub struct Probe<'a> {
    pub host: &'a Host,
    object: Object,
    cells: MapHandle,
    links: Vec<Link>,
}

fn map(object: &Object, name: &str) -> Result<MapHandle> {
    Ok(MapHandle::try_from(&object.maps().find(|map| map.name() == name).context("no such map")?)?)
}

impl<'a> Probe<'a> {
    pub fn load(host: &'a Host) -> Result<Self> {
        let object = ObjectBuilder::default().open_memory(OBJECT)?.load()?;
        Ok(Self { host, cells: map(&object, "cells")?, object, links: Vec::new() })
    }

    pub fn index_of(&self, device: &str) -> Result<u32> {
        self.host.enter(|| if_nametoindex(device))
    }

    pub fn attach(&mut self, program: &str, device: &str) -> Result<()> {
        let (index, object) = (self.index_of(device)?, &mut self.object);
        let link = self.host.enter(move || {
            let program =
                object.progs_mut().find(|found| found.name() == program).context("no such program")?;
            anyhow::Ok(program.attach_xdp(index as i32)?)
        })?;
        self.links.push(link);
        Ok(())
    }

    /// Attaches `program`, which finds `target` in the map `through`.
    pub fn lead(&mut self, device: &str, program: &str, through: &str, target: u32) -> Result<()> {
        let key = self.index_of(device)?.to_ne_bytes();
        map(&self.object, through)?.update(&key, &target.to_ne_bytes(), MapFlags::ANY)?;
        self.attach(program, device)
    }

    pub fn redirect(&mut self, from: &str, to: &str) -> Result<()> {
        self.lead(from, "redirect", "onward", self.index_of(to)?)
    }

    pub fn set(&self, cell: Cell, value: u64) -> Result<()> {
        Ok(self.cells.update(&(cell as u32).to_ne_bytes(), &value.to_ne_bytes(), MapFlags::ANY)?)
    }

    pub fn get(&self, cell: Cell) -> Result<u64> {
        let value =
            self.cells.lookup(&(cell as u32).to_ne_bytes(), MapFlags::ANY)?.context("no such cell")?;
        Ok(bytemuck::pod_read_unaligned(&value))
    }
}
