//! The veth pair through which frames pass between the workers and the host's stack.

use anyhow::Result;

use super::ports::HELPER_MTU;
use super::say;
use crate::host::link;
use crate::offload::{BpfLink, Pins, Programs};
use crate::route::Link;

/// The offloads with which the workers can send merged segments.
const MERGING: [&str; 3] = ["tx-checksum-ip-generic", "tx-tcp-segmentation", "tx-tcp6-segmentation"];

/// Deletes the pair when it is dropped.
pub struct Helper {
    pub kernel_end: Link,
    pub worker_end: Link,
    _links: Option<[BpfLink; 3]>,
}

impl Helper {
    pub fn create(pins: &Pins, programs: &Programs, queues: u32) -> Result<Self> {
        let [first, second] = &pins.helper_names();
        link::delete(first)?;
        let [kernel_end, worker_end] = link::create_veth([first, second], queues, HELPER_MTU)?;
        let mut helper = Self { kernel_end, worker_end, _links: None };
        link::set_features(helper.worker_end.ifindex, &MERGING, true)?;
        let links = programs.attach_helper(helper.kernel_end.ifindex, helper.worker_end.ifindex)?;
        helper._links = Some(links);
        Ok(helper)
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        if let Err(error) = link::delete(&self.kernel_end.name) {
            say(format_args!("cannot delete {}: {error}", self.kernel_end.name));
        }
    }
}
