//! The cache folder: kernels, images and boot snapshots, shared by all workers of a host. All of
//! it can be made again.

use std::fs::{self, File};
use std::io::{self, Cursor, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use berm_core::images;
use berm_core::store::Store;
use clap::Args;
use cpio::newc::ModeFileType;
use rustix::process::Signal;
use tempfile::NamedTempFile;

use crate::sys::{files, programs};

pub(crate) const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/berm-agent"));

/// Runs the script `$0`, and passes SIGTERM on to all that it has started.
const END_WITH_PARENT: &str = r#"trap 'trap - TERM; kill 0' TERM; bash -c "$0" "$@" & wait $!"#;

struct Recipe {
    what: &'static str,
    script: &'static str,
    /// Programs that the script calls, each with the package that has it.
    needs: &'static [(&'static str, &'static str)],
}

const KERNEL: Recipe = Recipe {
    what: "kernel",
    script: include_str!("../../ops/images/kernel.sh"),
    needs: &[("apt-get", "apt"), ("depmod", "kmod"), ("zstd", "zstd")],
};
const DEFAULT_IMAGE: Recipe = Recipe {
    what: "default image",
    script: include_str!("../../ops/images/default.sh"),
    needs: &[("mmdebstrap", "mmdebstrap")],
};

#[derive(Debug, Clone, Args)]
pub struct Cache {
    /// Where built kernels, images and boot snapshots are kept
    #[arg(long, env = "BERM_CACHE_DIR", default_value_os_t = files::default_folder("/var/cache", "XDG_CACHE_HOME", ".cache"))]
    pub cache_dir: PathBuf,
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
    pub async fn kernel(&self) -> Result<Kernel> {
        let folder = self.folder("kernels")?.join(KERNEL.version());
        let _lock = files::lock(&folder).await?;
        if !folder.exists() {
            KERNEL.build(&folder).await?;
        }
        let initramfs = folder.join(format!("initramfs-{}", short_hash(AGENT)));
        if !initramfs.exists() {
            eprintln!("Building the initramfs.");
            pack_initramfs(&folder, &initramfs).context("build the initramfs")?;
        }
        let vmlinux = folder.join("vmlinux");
        let version = format!("{} {} {}", KERNEL.version(), fs::metadata(&vmlinux)?.len(), short_hash(AGENT));
        Ok(Kernel { version, vmlinux, initramfs })
    }

    /// The default image's digest and file. It is built if there is none, or if `rebuild` is set.
    pub async fn default_image(&self, rebuild: bool) -> Result<(String, PathBuf)> {
        let link = self.folder("images")?.join(format!("default-{}", DEFAULT_IMAGE.version()));
        let _lock = files::lock(&link).await?;
        if rebuild || !link.exists() {
            let built = link.with_extension("built");
            DEFAULT_IMAGE.build(&built).await?;
            let image =
                berm_images::import(File::open(&built)?, berm_images::Limit { image_limit_mib: 16_384 })?;
            let (digest, mut kept) =
                (images::digest_of(image.path())?, NamedTempFile::new_in(self.folder("images")?)?);
            io::copy(&mut image.reopen()?, kept.as_file_mut())?;
            files::publish(kept, &link.with_file_name(&digest))?;
            fs::remove_file(built)?;
            fs::remove_file(&link).ok();
            std::os::unix::fs::symlink(digest, &link)?;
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

    /// Removes the least recently used past `limit` bytes. A guest keeps its image open, and the
    /// newest and those that were built here stay.
    pub(crate) fn trim_images(&self, limit: u64) -> Result<()> {
        let (all, mut total) = (files::newest_first(&self.folder("images")?)?, 0);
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

pub(crate) fn short_hash(bytes: impl AsRef<[u8]>) -> String {
    blake3::hash(bytes.as_ref()).to_hex()[..24].to_owned()
}

impl Recipe {
    fn version(&self) -> String {
        short_hash(self.script)
    }

    /// Makes `target` whole or not at all. Progress goes to standard error.
    async fn build(&self, target: &Path) -> Result<()> {
        for (program, package) in self.needs {
            programs::find(program, package).with_context(|| format!("cannot build the {}", self.what))?;
        }
        eprintln!("Building the {} from the distribution's packages. This is done once.", self.what);
        let work = target.with_extension("work");
        fs::remove_dir_all(&work).ok();
        fs::create_dir(&work)?;
        let mut script = Command::new("bash");
        script.args(["-c", END_WITH_PARENT, self.script, self.what]).arg(work.join("out")).arg(&work);
        script.stdin(Stdio::null()).stdout(io::stderr());
        let mut script = programs::spawn_tied(script, Signal::TERM)?;
        let status = tokio::task::spawn_blocking(move || script.wait()).await??;
        ensure!(status.success(), "the {} could not be built; the cause is above", self.what);
        rustix::fs::syncfs(File::open(&work)?)?;
        fs::rename(work.join("out"), target)?;
        Ok(fs::remove_dir_all(work)?)
    }
}

/// The agent as `/init`, and the modules that it loads.
fn pack_initramfs(kernel: &Path, target: &Path) -> Result<()> {
    let entry = |name: &str, kind, bytes: Vec<u8>| {
        (cpio::NewcBuilder::new(name).mode(0o755).set_mode_file_type(kind), Cursor::new(bytes))
    };
    let mut entries = vec![
        entry("init", ModeFileType::Regular, AGENT.into()),
        entry("modules", ModeFileType::Directory, Vec::new()),
    ];
    for module in fs::read_dir(kernel.join("modules"))? {
        let module = module?;
        let name = format!("modules/{}", module.file_name().display());
        entries.push(entry(&name, ModeFileType::Regular, fs::read(module.path())?));
    }
    let mut file = NamedTempFile::new_in(kernel)?;
    file.write_all(&cpio::write_cpio(entries.into_iter(), Vec::new())?)?;
    files::publish(file, target)
}
