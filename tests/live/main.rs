//! Real traffic across namespaces. These tests need root, and fail without it; `make test` arranges that.

mod demo;
mod host;
mod load;
mod logs;
