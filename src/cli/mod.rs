//! Subcommands and what they print.

pub mod check;
