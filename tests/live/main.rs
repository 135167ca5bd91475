//! Tests on the real kernel, between namespaces that they make themselves. They need root.

mod bypass;
mod capture;
mod control;
mod demo;
mod desk;
mod failure;
mod guest;
mod host;
mod host_rules;
mod inquiry;
mod load;
mod logs;
mod masquerade;
mod metrics;
mod mirror;
mod policy;
mod protocols;
mod refusals;
mod reload;
mod routing;
mod single_port;
mod stacked;
mod support;
mod switching;
mod terminal;
