//! Makes images from registries, image archives and root tarballs.
//!
//! Layers are merged in memory and written straight into an erofs file. Nothing is unpacked on
//! the host, so no root is needed and no entry can reach the host's files.

mod archive;
mod context;
mod erofs;
mod layers;
mod reference;
mod registry;
mod tree;

use std::io::Read;

use anyhow::{Result, ensure};
use berm_protocol::agent::SHELLS;
use berm_types::images::ImageConfig;
use clap::{Args, value_parser};
use tempfile::NamedTempFile;

pub use self::context::BuildContext;
pub use self::reference::Reference;
pub use self::registry::{RemoteImage, Source};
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

/// An image on this host, in the temporary folder.
pub struct ImageFile {
    pub file: NamedTempFile,
    pub config: ImageConfig,
    has_shell: bool,
}

impl ImageFile {
    fn write(tree: Tree, config: ImageConfig) -> Result<Self> {
        let has_shell = SHELLS.iter().any(|shell| matches!(tree.file_content(shell.as_bytes()), Ok(Some(_))));
        Ok(Self { file: erofs::write(tree)?, config, has_shell })
    }

    /// The image that `FROM scratch` stands for.
    pub fn empty() -> Result<Self> {
        Self::write(Tree::new(Limit { image_limit_mib: 1 })?, ImageConfig::default())
    }

    /// Only a build can use an image without a shell.
    pub fn require_shell(self) -> Result<Self> {
        ensure!(
            self.has_shell,
            "it has neither bash nor /bin/sh; in a root tarball, `bin` and `etc` are at the top"
        );
        Ok(self)
    }
}

/// Takes an OCI archive, the output of `docker save` or a tarball of a root filesystem, each
/// plain or compressed. Blocks the thread. The image and all intermediate files are created in the
/// temporary folder.
pub fn import(source: impl Read, limit: Limit) -> Result<ImageFile> {
    let mut unpacked = Tree::new(limit)?;
    layers::apply(&mut unpacked, source, None)?;
    let (root, config) =
        archive::merge_layers(&unpacked, limit)?.unwrap_or((unpacked, ImageConfig::default()));
    ImageFile::write(root, config)?.require_shell()
}
