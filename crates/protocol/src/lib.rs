//! The messages between the API, the worker and the guest agent, and the channels that carry them.

pub mod agent;
pub mod builds;
pub mod files;
pub mod filesystem;
pub mod globs;
pub mod link;
pub mod masking;
pub mod paths;
#[cfg(feature = "rpc")]
pub mod rpc;
pub mod tarballs;
