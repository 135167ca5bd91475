//! One streaming parser per application protocol.
