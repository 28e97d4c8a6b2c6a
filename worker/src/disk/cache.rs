//! The cache folder: kernels, images and boot snapshots, shared by all workers of a host. Everything here can
//! be rebuilt or fetched again.

use std::fs::{self, File};
use std::io::{self, Cursor, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use berm_storage::{Store, images};
use clap::Args;
use cpio::newc::ModeFileType;
use tempfile::NamedTempFile;
use url::Url;

use super::build_scripts::{DEFAULT_IMAGE, KERNEL};
use crate::sys::{files, short_hash};

/// The size of a page of guest memory.
const PAGE_BYTES: usize = 4096;

pub(crate) const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/berm-agent"));

#[derive(Debug, Clone, Args)]
pub struct Cache {
    /// The folder for built kernels, images and boot snapshots
    #[arg(long, env = "BERM_CACHE_DIR", default_value_os_t = files::default_folder("/var/cache", "XDG_CACHE_HOME", ".cache"))]
    pub cache_dir: PathBuf,

    /// The Debian 13 mirror used to build the guest kernel and the default image [default: the host's Debian
    /// mirror, otherwise Debian's own]
    #[arg(long, env = "BERM_DEBIAN_MIRROR", value_name = "URL", value_parser = parse_mirror, hide_env_values = true)]
    pub debian_mirror: Option<Url>,
}

fn parse_mirror(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or("expected the http:// or https:// URL of a Debian mirror, as in sources.list")
}

/// What a MicroVM boots.
#[derive(Debug, Clone)]
pub struct Kernel {
    /// Changes with the content of either file.
    pub version: String,
    pub vmlinux: PathBuf,
    pub initramfs: PathBuf,
}

impl Cache {
    /// The guests' kernel, which is built if it is missing or `rebuild` is set. Each kernel's folder is named
    /// by its content, so that a running worker keeps the kernel that it started with.
    pub async fn kernel(&self, rebuild: bool) -> Result<Kernel> {
        let mirror = self.debian_mirror.as_ref();
        let link = self.folder("kernels")?.join(format!("kernel-{}", KERNEL.version(mirror)));
        let _lock = files::lock(&link).await?;
        if rebuild || !link.exists() {
            let built = link.with_extension("built");
            fs::remove_dir_all(&built).ok();
            KERNEL.build(mirror, &built).await?;
            let digest =
                short_hash([KERNEL.version(None).into_bytes(), fs::read(built.join("vmlinux"))?].concat());
            let folder = link.with_file_name(&digest);
            if folder.exists() {
                fs::remove_dir_all(&built)?;
            } else {
                fs::rename(&built, folder)?;
            }
            replace_symlink(&link, &digest)?;
        }
        let digest = fs::read_link(&link)?;
        let folder = link.with_file_name(&digest);
        let initramfs = folder.join(format!("initramfs-{}", short_hash(AGENT)));
        if !initramfs.exists() {
            eprintln!("Building the initramfs.");
            pack_initramfs(&folder, &initramfs).context("build the initramfs")?;
        }
        let version = format!("{} {}", digest.display(), short_hash(AGENT));
        Ok(Kernel { version, vmlinux: folder.join("vmlinux"), initramfs })
    }

    /// The default image's digest and file. It is built if there is none, or if `rebuild` is set.
    pub async fn default_image(&self, rebuild: bool) -> Result<(String, PathBuf)> {
        let mirror = self.debian_mirror.as_ref();
        let link = self.folder("images")?.join(format!("default-{}", DEFAULT_IMAGE.version(mirror)));
        let _lock = files::lock(&link).await?;
        if rebuild || !link.exists() {
            let built = link.with_extension("built");
            DEFAULT_IMAGE.build(mirror, &built).await?;
            let image =
                berm_images::import(File::open(&built)?, berm_images::Limit { image_limit_mib: 16_384 })?
                    .file;
            let digest = images::digest_of(image.path())?;
            let mut copy = NamedTempFile::new_in(self.folder("images")?)?;
            io::copy(&mut image.reopen()?, copy.as_file_mut())?;
            files::publish(copy, &link.with_file_name(&digest))?;
            fs::remove_file(built)?;
            replace_symlink(&link, &digest)?;
        }
        let digest = fs::read_link(&link)?;
        Ok((digest.display().to_string(), link.with_file_name(digest)))
    }

    /// The file of an image, fetched from the store if this host lacks it.
    pub async fn image(&self, store: &Store, digest: &str) -> Result<PathBuf> {
        let path = self.folder("images")?.join(digest);
        if !path.exists() {
            let _lock = files::lock(&path).await?;
            if !path.exists() {
                let partial = path.with_extension("partial");
                images::download(store, digest, &partial).await?;
                fs::rename(partial, &path)?;
            }
        }
        files::touch(&File::open(&path)?);
        Ok(path)
    }

    /// Removes the least recently used images beyond `limit` bytes, except the newest image and images built
    /// on this host. Running guests are unaffected, because they hold their image open.
    pub(crate) fn trim_images(&self, limit: u64) -> Result<()> {
        let all = files::newest_first(&self.folder("images")?)?;
        let mut total = 0;
        let built: Vec<_> = all.iter().filter_map(|link| fs::read_link(link).ok()).collect();
        let is_fetched = |path: &&PathBuf| {
            path.file_name().is_some_and(|name| name.len() == 64 && !built.contains(&name.into()))
        };
        for (position, image) in all.iter().filter(is_fetched).enumerate() {
            total += fs::metadata(image)?.len();
            if total > limit && position > 0 {
                fs::remove_file(image)?;
            }
        }
        Ok(())
    }

    pub(crate) fn folder(&self, name: &str) -> Result<PathBuf> {
        let folder = self.cache_dir.join(name);
        files::create_private_folder(&folder)?;
        Ok(folder.canonicalize()?)
    }
}

fn replace_symlink(link: &Path, target: &str) -> io::Result<()> {
    fs::remove_file(link).ok();
    std::os::unix::fs::symlink(target, link)
}

/// Packs the agent as `/init`, with the kernel modules that the agent loads.
fn pack_initramfs(kernel: &Path, target: &Path) -> Result<()> {
    let entry = |name: &str, kind, bytes: Vec<u8>| {
        (cpio::NewcBuilder::new(name).mode(0o755).set_mode_file_type(kind), Cursor::new(bytes))
    };
    let mut entries = vec![entry("init", ModeFileType::Regular, AGENT.into())];
    for folder in ["modules", "on-demand"] {
        entries.push(entry(folder, ModeFileType::Directory, Vec::new()));
        for module in fs::read_dir(kernel.join(folder))? {
            let module = module?;
            let name = format!("{folder}/{}", module.file_name().display());
            entries.push(entry(&name, ModeFileType::Regular, fs::read(module.path())?));
        }
    }
    let mut file = NamedTempFile::new_in(kernel)?;
    let mut archive = cpio::write_cpio(entries.into_iter(), Vec::new())?;
    // QEMU loads the archive at the top of memory, where newer firmware (SeaBIOS in Debian 13) has already put
    // the ACPI tables. Given a whole number of pages, QEMU leaves the last page, with those tables, alone.
    archive.resize(archive.len().next_multiple_of(PAGE_BYTES), 0);
    file.write_all(&archive)?;
    files::publish(file, target)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_initramfs_is_a_whole_number_of_pages() {
        let kernel = tempfile::tempdir().unwrap();
        let target = kernel.path().join("initramfs");
        fs::create_dir(kernel.path().join("modules")).unwrap();
        fs::create_dir(kernel.path().join("on-demand")).unwrap();
        for module_bytes in [1, 1000, 3500] {
            fs::write(kernel.path().join("modules/a.ko"), vec![1; module_bytes]).unwrap();
            pack_initramfs(kernel.path(), &target).unwrap();
            assert_eq!(fs::read(&target).unwrap().len() % PAGE_BYTES, 0);
        }
    }
}
