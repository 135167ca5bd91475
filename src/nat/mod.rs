//! Source translation.
