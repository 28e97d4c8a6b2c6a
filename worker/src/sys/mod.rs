//! The host's files, programs, mounts and loop devices.

pub mod files;
pub(crate) mod loops;
pub mod mounts;
pub mod programs;
pub(crate) mod sparse;
