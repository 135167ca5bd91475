//! An inline firewall, intrusion prevention system and NAT on AF_XDP.
//!
//! docs/architecture.md describes the way of a packet and the order of these modules.

pub mod app;
pub mod classify;
pub mod cli;
pub mod config;
pub mod daemon;
pub mod detect;
pub mod flow;
pub mod host;
pub mod lab;
pub mod load;
pub mod model;
pub mod nat;
pub mod offload;
pub mod output;
pub mod pipeline;
pub mod policy;
pub mod replay;
pub mod ring;
pub mod route;
pub mod wire;
