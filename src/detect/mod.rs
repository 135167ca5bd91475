//! Rules: parsing, compiling, prefiltering and evaluation.
//!
//! `load` reads files, `parse` turns each line into a `rule`, and `compile` indexes them into a
//! [`RuleSet`]. Each worker's [`Inspector`] asks those indexes for candidates and has `eval` decide them.

mod compile;
mod eval;
mod events;
mod inspect;
pub mod literal;
mod load;
mod parse;
mod regex;
mod rule;
mod shared;
mod subject;

pub use compile::{RuleSet, Upheld};
pub use inspect::{Inspector, Session};
pub use load::{LoadError, LoadOptions, Loaded, Problem, load, load_text};
pub use subject::{FlowContext, FlowVerdict, Judgement, Mode, PacketVerdict, Reject, Subject};
