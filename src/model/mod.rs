//! Words that all modules share.

mod alert;
mod path;
mod reason;
mod text;
mod time;
mod tuple;

pub use alert::*;
pub use path::Path;
pub use reason::DropReason;
pub use text::printable;
pub use time::Timestamp;
pub use tuple::{Address, Direction, Tuple, protocol};
