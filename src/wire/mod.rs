//! Checked header views and checksums.
