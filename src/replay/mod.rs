//! A capture file as the packet source.
