//! Loads and pins the BPF programs and their maps.
