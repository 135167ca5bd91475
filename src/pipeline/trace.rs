//! What a capture says about a frame.

use super::{Frame, Pipeline, Sorted};
use crate::model::Path;

impl Pipeline {
    /// The path that the frame takes if it is processed next. Whatever path its flow is on, a worker that has
    /// the frame and does not inspect it treats it as `local`.
    pub fn path_ahead(&mut self, frame: &mut Frame) -> Path {
        let mut sorted = Sorted::default();
        self.run().sort(frame, &mut sorted);
        let found = (!sorted.done).then(|| self.index.find(&sorted.headers.tuple, sorted.zone)).flatten();
        match found.map(|found| self.index.record(found.slot).path()) {
            None | Some(Path::Inspect) => Path::Inspect,
            Some(_) => Path::Local,
        }
    }
}
