//! The batch stages and the verdict.
