//! Memory images: the saved guests of hibernating sandboxes, each in a folder named like its volume.
//!
//! Beside the driver's files is `seal.json`, which names the platform that made them. A digest covers all the
//! files and the volume's modification time, and only the sandbox's row holds the digest. So an image can be
//! loaded only once, and only with the unchanged volume that it was saved with.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokio::task::block_in_place;

use crate::sys::{files, sparse};

const VERSION: u32 = 1;
const SEAL: &str = "seal.json";

pub struct MemoryImage {
    pub folder: PathBuf,
    pub(super) volume: PathBuf,
}

impl MemoryImage {
    /// Creates an empty folder for the image, in place of any earlier image.
    pub fn begin(&self) -> Result<()> {
        self.remove();
        files::create_private_folder(&self.folder)
    }

    /// Makes the image and its volume durable, once the guest has ended. Returns the digest.
    pub fn seal(&self, platform: &str) -> Result<String> {
        block_in_place(|| {
            fs::write(
                self.folder.join(SEAL),
                json!({ "version": VERSION, "platform": platform }).to_string(),
            )?;
            let volume_and_folders =
                [self.volume.clone(), self.folder.clone(), self.folder.with_file_name("")];
            for path in self.files()?.iter().chain(&volume_and_folders) {
                File::open(path)?.sync_all()?;
            }
            self.digest()
        })
    }

    /// Checks that the image can be loaded. The error may be shown to a client.
    pub fn verify(&self, platform: &str, digest: &str) -> Result<()> {
        let seal = fs::read(self.folder.join(SEAL)).ok().context("it is missing")?;
        let seal: Value = serde_json::from_slice(&seal).ok().context("it is damaged")?;
        ensure!(seal["version"] == VERSION, "it is from another version of berm");
        let made_on = seal["platform"].as_str().unwrap_or_default();
        ensure!(
            made_on == platform,
            "it is from another version of the VMM or the guest: {made_on}, not {platform}"
        );
        ensure!(
            block_in_place(|| self.digest()).is_ok_and(|found| found == digest),
            "it is damaged, or its volume has changed"
        );
        Ok(())
    }

    pub fn remove(&self) {
        block_in_place(|| fs::remove_dir_all(&self.folder).ok());
    }

    fn files(&self) -> Result<Vec<PathBuf>> {
        let mut files = files::newest_first(&self.folder)?;
        files.sort();
        Ok(files)
    }

    fn digest(&self) -> Result<String> {
        let mut hasher = blake3::Hasher::new();
        let volume = fs::metadata(&self.volume)?;
        let name = |path: &Path| path.file_name().unwrap_or_default().display().to_string();
        hasher.update(
            format!("{} {} {}\n", name(&self.volume), volume.mtime(), volume.mtime_nsec()).as_bytes(),
        );
        for path in self.files()? {
            let file = File::open(&path)?;
            hasher.update(format!("{} {}\n", name(&path), file.metadata()?.len()).as_bytes());
            sparse::for_each_nonzero_run(&file, |offset, bytes| {
                hasher.update(&offset.to_le_bytes()).update(bytes);
                Ok(())
            })?;
        }
        Ok(hasher.finalize().to_string())
    }
}
