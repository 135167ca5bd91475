//! The rule language, through the pipeline that replay and the workers use.

mod events;
mod language;
mod loading;
mod properties;
mod traffic;
mod verdicts;
