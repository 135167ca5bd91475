//! Words that all modules share.

mod alert;
pub mod ascii;
mod event;
mod fault;
pub mod file;
pub mod json;
pub mod layout;
pub mod memo;
mod path;
mod reason;
pub mod shared;
mod text;
mod time;
mod tuple;

pub use alert::*;
pub use event::*;
pub use fault::Fault;
pub use path::Path;
pub use reason::DropReason;
pub use text::{printable, printable_lines};
pub use time::Timestamp;
pub use tuple::{Address, Direction, Tuple, protocol};
