//! Finds the image in an OCI archive or in the output of `docker save`.

use std::io::BufReader;

use anyhow::{Context, Result, bail, ensure};
use berm_types::images::ImageConfig;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::layers::Configuration;
use crate::tree::Tree;
use crate::{JSON_LIMIT, Limit};

/// An index may list further indexes.
pub const INDEX_DEPTH: usize = 4;

/// The paths of an image's configuration and layers in its archive, as in `manifest.json` of `docker save`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ImagePaths {
    config: String,
    layers: Vec<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Document {
    Index { manifests: Vec<Descriptor> },
    Manifest { config: Descriptor, layers: Vec<Descriptor> },
}

#[derive(Deserialize)]
pub struct Descriptor {
    pub digest: String,
    #[serde(default)]
    pub size: u64,
    platform: Option<Platform>,
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    architecture: String,
}

impl Descriptor {
    fn path(&self) -> String {
        format!("blobs/{}", self.digest.replace(':', "/"))
    }

    pub fn is_runnable(&self) -> bool {
        self.platform
            .as_ref()
            .is_none_or(|platform| platform.os == "linux" && platform.architecture == "amd64")
    }
}

/// Merges the layers of the image in `archive`. Returns `None` if the archive is a plain root filesystem.
pub fn merge_layers(archive: &Tree, limit: Limit) -> Result<Option<(Tree, ImageConfig)>> {
    let paths = match read_json::<Vec<ImagePaths>>(archive, "manifest.json") {
        Ok(images) if !images.is_empty() => single_image(images)?,
        _ if archive.file_content(b"oci-layout")?.is_some() => oci_image_paths(archive)?,
        _ => return Ok(None),
    };
    let configuration: Configuration = read_json(archive, &paths.config)?;
    configuration.check(paths.layers.len())?;
    let root = configuration.merge(paths.layers.iter().map(|path| open(archive, path)), limit)?;
    Ok(Some((root, configuration.image_config()?)))
}

fn oci_image_paths(archive: &Tree) -> Result<ImagePaths> {
    let mut path = "index.json".to_owned();
    for _ in 0..INDEX_DEPTH {
        match read_json(archive, &path)? {
            Document::Manifest { config, layers } => {
                return Ok(ImagePaths {
                    config: config.path(),
                    layers: layers.iter().map(Descriptor::path).collect(),
                });
            }
            Document::Index { manifests } => {
                let mut paths: Vec<_> = manifests
                    .iter()
                    .filter(|descriptor| descriptor.is_runnable())
                    .map(Descriptor::path)
                    .collect();
                // One image is listed once for each of its tags.
                paths.dedup();
                path = single_image(paths)?;
            }
        }
    }
    bail!("the archive's indexes are over {INDEX_DEPTH} deep")
}

fn single_image<T>(mut images: Vec<T>) -> Result<T> {
    ensure!(images.len() < 2, "the archive holds {} images; save only one", images.len());
    images.pop().context("the archive holds no image for linux/amd64")
}

fn open<'a>(archive: &'a Tree, path: &str) -> Result<std::io::Take<&'a std::fs::File>> {
    let content =
        archive.file_content(path.as_bytes())?.with_context(|| format!("the archive lacks {path}"))?;
    archive.reader(&content)
}

fn read_json<T: DeserializeOwned>(archive: &Tree, path: &str) -> Result<T> {
    let file = open(archive, path)?;
    ensure!(file.limit() <= JSON_LIMIT, "{path} is over {} MiB", JSON_LIMIT >> 20);
    serde_json::from_reader(BufReader::new(file)).with_context(|| format!("{path} is not valid"))
}
