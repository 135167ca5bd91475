//! Subcommands and what they print.
