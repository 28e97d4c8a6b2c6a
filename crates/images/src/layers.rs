//! Applies layers and their configuration, as the OCI image specification defines them.

use std::collections::BTreeMap;
use std::io::{self, Read};

use anyhow::{Context, Result, bail, ensure};
use berm_protocol::agent::{IMAGE_ENV, IMAGE_ENV_LIMIT};
use berm_protocol::builds::packing::clean_path;
use berm_protocol::tarballs::{self, Entry};
use berm_types::images::ImageConfig;
use serde::Deserialize;
use serde::de::IgnoredAny;
use sha2::{Digest, Sha256};
use tar::EntryType;

use crate::Limit;
use crate::tree::{self, Attributes, Content, Node, Tree, Whiteout};

const LAYER_LIMIT: usize = 256;
const MAX_SYMLINK_BYTES: usize = 4095;
const MAX_XATTR_BYTES: usize = 3000;
/// The most bytes in an image's user, working folder and commands together.
const MAX_CONFIG_BYTES: usize = 256 << 10;

#[derive(Deserialize)]
pub struct Configuration {
    architecture: String,
    os: String,
    config: Option<Process>,
    rootfs: RootFs,
}

#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Process {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    exposed_ports: Option<BTreeMap<String, IgnoredAny>>,
    shell: Option<Vec<String>>,
    on_build: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Vec<String>,
}

impl Configuration {
    /// Makes the checks that need only the number of layers, so that they can run before any download.
    pub fn check(&self, layers: usize) -> Result<()> {
        let Self { os, architecture, .. } = self;
        ensure!(
            os == "linux" && architecture == "amd64",
            "the image is for {os}/{architecture}, not linux/amd64"
        );
        ensure!(layers <= LAYER_LIMIT, "the image has over {LAYER_LIMIT} layers");
        ensure!(
            layers == self.rootfs.diff_ids.len(),
            "the image's configuration lists other layers than its manifest"
        );
        Ok(())
    }

    pub fn image_config(&self) -> Result<ImageConfig> {
        let process = self.config.clone().unwrap_or_default();
        let ports = process.exposed_ports.unwrap_or_default().into_keys();
        let config = ImageConfig {
            user: process.user.filter(|user| !user.is_empty()),
            workdir: process
                .working_dir
                .filter(|path| !path.is_empty())
                .map(|path| clean_path(path.as_ref()).to_string_lossy().into()),
            entrypoint: process.entrypoint.filter(|argv| *argv != [""]).unwrap_or_default(),
            cmd: process.cmd.unwrap_or_default(),
            ready_command: None,
            exposed_ports: ports.filter_map(|port| port.trim_end_matches("/tcp").parse().ok()).collect(),
            shell: process.shell.unwrap_or_default(),
            has_build_triggers: process.on_build.is_some_and(|triggers| !triggers.is_empty()),
        };
        let texts = || {
            config
                .user
                .iter()
                .chain(&config.workdir)
                .chain(&config.entrypoint)
                .chain(&config.cmd)
                .chain(&config.shell)
        };
        ensure!(texts().all(|text| !text.contains('\0')), "the image's configuration holds a NUL character");
        let bytes: usize = texts().map(|text| text.len() + 1).sum();
        ensure!(
            bytes <= MAX_CONFIG_BYTES,
            "the image's user, folder and commands take over {} KiB",
            MAX_CONFIG_BYTES >> 10
        );
        Ok(config)
    }

    /// Applies the layers in order, and writes the image's variables to [`IMAGE_ENV`].
    pub fn merge<R: Read>(&self, layers: impl Iterator<Item = Result<R>>, limit: Limit) -> Result<Tree> {
        let mut tree = Tree::new(limit)?;
        for (number, (layer, digest)) in (1..).zip(layers.zip(&self.rootfs.diff_ids)) {
            apply(&mut tree, layer?, Some(digest)).with_context(|| format!("layer {number}"))?;
        }
        let variables = self.config.iter().flat_map(|process| process.env.iter().flatten());
        let env: String = variables.flat_map(|variable| [variable, "\0"]).collect();
        ensure!(
            env.len() <= IMAGE_ENV_LIMIT,
            "the image's variables take over {} KiB",
            IMAGE_ENV_LIMIT >> 10
        );
        let content = Content::File(tree.store_content(env.as_bytes(), env.len() as u64)?);
        tree.add(IMAGE_ENV.as_bytes(), Node { attributes: Attributes::owned_by_root(0o644), content })?;
        Ok(tree)
    }
}

/// Hashes and counts a layer's unpacked bytes.
struct HashingReader<R> {
    source: R,
    hash: Sha256,
    bytes: u64,
    limit: Limit,
}

impl<R: Read> Read for HashingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        self.hash.update(&buffer[..length]);
        self.bytes += length as u64;
        self.limit.check(self.bytes).map_err(io::Error::other)?;
        Ok(length)
    }
}

/// Adds a layer to `tree`. `digest` is that of the uncompressed layer. Without a digest, only the archive's
/// end marker shows that the layer is complete.
pub fn apply(tree: &mut Tree, layer: impl Read, digest: Option<&str>) -> Result<()> {
    add_archive(tree, layer, digest, Whiteouts::Apply)
}

/// What to do with the entries whose names begin with `.wh.`.
#[derive(Clone, Copy, PartialEq)]
pub enum Whiteouts {
    Apply,
    KeepAsFiles,
}

pub fn add_archive(
    tree: &mut Tree,
    layer: impl Read,
    digest: Option<&str>,
    whiteouts: Whiteouts,
) -> Result<()> {
    let source = tarballs::decompress(layer)?;
    let mut layer = HashingReader { source, hash: Sha256::new(), bytes: 0, limit: tree.limit };
    tree.begin_layer();
    let applied = tarballs::each_entry(&mut layer, |path, entry| add_entry(tree, path, entry, whiteouts));
    // The size limit is checked first, because exceeding it also makes `applied` fail, with a vaguer error.
    tree.limit.check(layer.bytes)?;
    let has_end_marker = applied?;
    ensure!(has_end_marker || digest.is_some(), "the archive ends too soon");
    let found = format!("sha256:{}", hex::encode(layer.hash.finalize()));
    ensure!(digest.is_none_or(|digest| digest == found), "its content does not match its digest");
    Ok(())
}

fn add_entry(tree: &mut Tree, path: &[u8], entry: &mut Entry<impl Read>, whiteouts: Whiteouts) -> Result<()> {
    let (folder, name) = tree::split(path);
    if let Some(hidden) = name.strip_prefix(b".wh.").filter(|_| whiteouts == Whiteouts::Apply) {
        let whiteout = if hidden == b".wh..opq" { Whiteout::Opaque } else { Whiteout::Name(hidden) };
        return tree.apply_whiteout(folder, whiteout);
    }
    let attributes = read_attributes(entry)?;
    let length = entry.size();
    let target = entry.link_name_bytes().unwrap_or_default().into_owned();
    let content = match entry.header().entry_type() {
        EntryType::Directory => Content::Folder(BTreeMap::new()),
        EntryType::Regular if path.ends_with(b"/") => Content::Folder(BTreeMap::new()),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            Content::File(tree.store_content(entry, length)?)
        }
        EntryType::Symlink => {
            ensure!(
                (1..=MAX_SYMLINK_BYTES).contains(&target.len()),
                "a link's target must have 1 to {MAX_SYMLINK_BYTES} bytes"
            );
            Content::Symlink(tree.store_content(&target[..], target.len() as u64)?)
        }
        EntryType::Link => return tree.add_hard_link(path, &target),
        EntryType::Fifo => Content::Fifo,
        // A guest has its own devices, so these are skipped once their path is checked.
        EntryType::Char | EntryType::Block => return tree.lookup(path).map(drop),
        other => bail!("its type, {other:?}, is not one that a root filesystem has"),
    };
    tree.add(path, Node { attributes, content })
}

/// Keeps only the extended attributes `security.capability` and `user.*`. Those in `trusted.` must be left
/// out, because overlayfs would act on them.
fn read_attributes(entry: &mut Entry<impl Read>) -> Result<Attributes> {
    let mut xattrs = Vec::new();
    for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
        let name = record.key().ok().and_then(|key| key.strip_prefix("SCHILY.xattr."));
        if let Some(name) = name
            && (name == "security.capability" || (name.starts_with("user.") && name.len() < 256))
        {
            xattrs.push((name.to_owned(), record.value_bytes().to_vec()));
        }
    }
    let bytes: usize = xattrs.iter().map(|(name, value)| name.len() + value.len()).sum();
    ensure!(bytes <= MAX_XATTR_BYTES, "its extended attributes take over {MAX_XATTR_BYTES} bytes");
    let header = entry.header();
    // Some tar writers leave an id of 0 blank.
    let id = |id: io::Result<u64>| u32::try_from(id.unwrap_or(0)).context("its owner's id is too large");
    Ok(Attributes {
        permissions: (header.mode()? & 0o7777) as u16,
        uid: id(header.uid())?,
        gid: id(header.gid())?,
        modified: header.mtime().unwrap_or(0),
        xattrs,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const LIMIT: Limit = Limit { image_limit_mib: 1 };

    /// Entries are `folder/`, `file`, `link>target` and `hard=target`.
    fn layer(entries: &str) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for entry in entries.split_whitespace() {
            let (path, target) = entry.split_once(['>', '=']).unwrap_or((entry, ""));
            let kinds = [('>', EntryType::Symlink), ('=', EntryType::Link)];
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(
                kinds.iter().find(|it| entry.contains(it.0)).map_or(EntryType::Regular, |it| it.1),
            );
            // The crate's setters refuse the very paths that are to be tested.
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
            header.set_mode(0o644);
            header.set_size(0);
            header.set_cksum();
            builder.append(&header, io::empty()).unwrap();
        }
        builder.into_inner().unwrap()
    }

    fn merged(layers: &[&str]) -> Result<String> {
        fn list(tree: &Tree, node: tree::NodeId, path: &str) -> Vec<String> {
            match tree.entries(node).filter(|names| !names.is_empty()) {
                Some(names) => {
                    let below = |(name, to): (&Vec<u8>, &tree::DirEntry)| {
                        list(tree, to.node, &format!("{path}/{}", name.escape_ascii()))
                    };
                    names.iter().flat_map(below).collect()
                }
                None => vec![path.into()],
            }
        }
        let mut tree = Tree::new(LIMIT)?;
        layers.iter().try_for_each(|entries| apply(&mut tree, &layer(entries)[..], None))?;
        Ok(list(&tree, tree::ROOT, "").join(" "))
    }

    #[test]
    fn whiteouts_hide_only_what_earlier_layers_wrote() {
        assert_eq!(merged(&["a/x a/y b/x", "a/.wh.x .wh.b"]).unwrap(), "/a/y");
        for upper in ["a/.wh..wh..opq a/sub/new", "a/sub/new a/.wh..wh..opq", "a/sub/new .wh.a"] {
            assert_eq!(merged(&["a/old a/sub/old b", upper]).unwrap(), "/a/sub/new /b", "{upper}");
        }
    }

    #[test]
    fn an_entry_replaces_one_of_another_kind_and_follows_links_within_the_root() {
        assert_eq!(merged(&["a/x b c>b", "a b/ b/x c/"]).unwrap(), "/a /b/x /c");
        assert_eq!(
            merged(&["./ ./usr/lib/ lib>usr/lib e>/etc", "lib/x /e/y"]).unwrap(),
            "/e /etc/y /lib /usr/lib/x"
        );
    }

    #[test]
    fn an_entry_that_would_escape_the_root_is_refused_by_name() {
        for entries in
            ["../x", "a/../../x", "../", "up>.. up/x", "a/b>../../c a/b/x", "x=../etc/passwd", "../.wh.x"]
        {
            let error = format!("{:#}", merged(&[entries]).unwrap_err());
            let name = entries.rsplit(' ').next().unwrap().split('=').next().unwrap();
            assert!(error.contains("escape the root") && error.contains(name), "{entries}: {error}");
        }
        assert!(format!("{:#}", merged(&["a>a a/x"]).unwrap_err()).contains("circle"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_layers_make_a_tree_with_plain_names_or_an_error(
            layers in prop::collection::vec(r"((a|b|\.|\.\.|\.wh\.a|\.wh\.\.wh\.\.opq)/?){1,3}([>=]/?(a|b|\.\.))?( [ab](/[ab]){0,2}/?){0,4}", 1..4),
        ) {
            if let Ok(listing) = merged(&layers.iter().map(String::as_str).collect::<Vec<_>>()) {
                prop_assert!(!listing.split([' ', '/']).any(|name| matches!(name, "." | "..")), "{}", listing);
            }
        }

        #[test]
        fn a_damaged_archive_never_panics(offset in 0..3072usize, byte: u8, length in 0..4000usize) {
            let mut bytes = layer("a/ a/x l>a h=a/x l/y bin/sh");
            bytes[offset] = byte;
            let intact = bytes == layer("a/ a/x l>a h=a/x l/y bin/sh") && length >= 3584;
            bytes.truncate(length);
            prop_assert!(crate::import(&bytes[..], LIMIT).is_ok() || !intact);
        }
    }
}
