//! Rules: parsing, compiling, prefiltering and evaluation.

mod api;
pub mod literal;
mod subject;

pub use api::{Inspector, LoadError, LoadOptions, Loaded, Problem, RuleSet, Session, load};
pub use subject::{FlowContext, FlowVerdict, Judgement, Mode, PacketVerdict, Reject, Subject};
