//! Rules: parsing, compiling, prefiltering and evaluation.

mod subject;

pub use subject::{FlowContext, FlowVerdict, Judgement, Mode, PacketVerdict, Reject, Subject};
