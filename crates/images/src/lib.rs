//! Makes images from registries, image archives and root tarballs.
//!
//! Layers are merged in memory and written straight into an erofs file. Nothing is unpacked on
//! the host, so no root is needed and no entry can reach the host's files.

mod archive;
mod erofs;
mod layers;
mod registry;
mod tree;

use std::io::Read;

use anyhow::Result;
use clap::{Args, value_parser};
use tempfile::NamedTempFile;

pub use self::registry::{Source, pull};
use self::tree::Tree;

/// The largest manifest, index or configuration, in bytes.
const JSON_LIMIT: u64 = 4 << 20;

#[derive(Debug, Clone, Copy, Args)]
pub struct Limit {
    /// The maximum size of an image's archive or layers. Applies to both the packed and the unpacked size
    #[arg(long, env = "BERM_IMAGE_LIMIT_MIB", default_value_t = 16_384, value_parser = value_parser!(u64).range(1..=1 << 22))]
    pub image_limit_mib: u64,
}

impl Limit {
    pub fn check(self, bytes: u64) -> Result<()> {
        anyhow::ensure!(bytes <= self.image_limit_mib << 20, TooLarge(self.image_limit_mib));
        Ok(())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the image is over the limit of {0} MiB")]
pub struct TooLarge(u64);

/// Takes an OCI archive, the output of `docker save` or a tarball of a root filesystem, each
/// plain or compressed. Blocks the thread. The image and all intermediate files are created in the
/// temporary folder.
pub fn import(source: impl Read, limit: Limit) -> Result<NamedTempFile> {
    let mut unpacked = Tree::new(limit)?;
    layers::apply(&mut unpacked, source, None)?;
    match archive::merge_layers(&unpacked, limit)? {
        Some(root) => erofs::write(root),
        None => erofs::write(unpacked),
    }
}
