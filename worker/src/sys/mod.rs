//! The host's files, programs, mounts and loop devices.

pub mod files;
pub(crate) mod loop_devices;
pub mod mounts;
pub mod programs;
pub(crate) mod sparse;

/// A hash that is short enough for a file name.
pub(crate) fn short_hash(content: impl AsRef<[u8]>) -> String {
    blake3::hash(content.as_ref()).to_hex()[..24].to_owned()
}
