//! Log formats and files.
