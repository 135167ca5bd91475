//! Rules: parsing, compiling, prefiltering and evaluation.
