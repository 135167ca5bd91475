//! The rule language, through the pipeline that replay and the workers use.

mod evasions;
mod events;
mod language;
mod limits;
mod loading;
mod properties;
mod records;
mod replay;
mod streams;
mod traffic;
mod verdicts;
