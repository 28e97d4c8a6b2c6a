//! Reads a Dockerfile, and packs the folder that it copies from.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use berm_builds::dockerignore::IgnoreRules;
use sha2::{Digest, Sha256};
use walkdir::WalkDir;

use super::printing::spinner;

pub struct BuildInputs {
    pub dockerfile: String,
    /// A compressed tar archive. The same files give the same bytes, so an unchanged folder is not uploaded again.
    pub context: File,
    pub context_sha256: String,
    /// The values of the Dockerfile's `ARG`s.
    pub arguments: BTreeMap<String, String>,
}

type Archive = tar::Builder<zstd::Encoder<'static, File>>;

impl BuildInputs {
    /// `dockerfile` is relative to the current folder, as in `docker build -f`.
    pub fn of_folder(folder: &Path, dockerfile: Option<&Path>) -> Result<Self> {
        ensure!(folder.exists(), "the folder {} does not exist", folder.display());
        ensure!(folder.is_dir(), "{} is not a folder; to choose the Dockerfile, use -f", folder.display());
        let dockerfile = dockerfile.map_or_else(|| default_dockerfile(folder), PathBuf::from);
        let text =
            read_text(if dockerfile == Path::new("-") { Path::new("/dev/stdin") } else { &dockerfile })?;
        let rules = ignore_rules(folder, &dockerfile)?;
        let _spinner = spinner("Packing");
        Self::new(text, |archive| {
            pack(archive, folder, &rules).with_context(|| format!("cannot pack {}", folder.display()))
        })
    }

    /// `files` are the names and contents of the context's files.
    pub fn of_files(dockerfile: &str, files: &[(&str, &[u8])]) -> Result<Self> {
        Self::new(dockerfile.into(), |archive| {
            for (name, content) in files {
                let mut header = tar::Header::new_gnu();
                header.set_mode(0o644);
                header.set_size(content.len() as u64);
                archive.append_data(&mut header, name, *content)?;
            }
            Ok(())
        })
    }

    fn new(dockerfile: String, add_files: impl FnOnce(&mut Archive) -> Result<()>) -> Result<Self> {
        let mut archive = tar::Builder::new(zstd::Encoder::new(tempfile::tempfile()?, 1)?);
        archive.follow_symlinks(false);
        archive.sparse(false);
        add_files(&mut archive)?;
        let mut context = archive.into_inner()?.finish()?;
        Ok(Self { dockerfile, context_sha256: sha256_of(&mut context)?, context, arguments: BTreeMap::new() })
    }
}

fn default_dockerfile(folder: &Path) -> PathBuf {
    let candidates = ["Dockerfile", "dockerfile", "Containerfile"].map(|name| folder.join(name));
    candidates.iter().find(|file| file.is_file()).unwrap_or(&candidates[0]).clone()
}

/// Takes UTF-8, or UTF-16 with a byte-order mark.
fn read_text(file: &Path) -> Result<String> {
    let bytes = fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let bad_line =
        text.lines().position(|line| line.contains('\0') || (is_malformed && line.contains('\u{fffd}')));
    match bad_line {
        Some(index) => bail!("line {} of {} is not UTF-8; save the file as that", index + 1, file.display()),
        None if text.contains('\n') => Ok(text.into()),
        // Some editors end lines with a carriage return alone.
        None => Ok(text.replace('\r', "\n")),
    }
}

/// As in Docker, a file such as `app.Dockerfile.dockerignore` comes before the folder's own.
fn ignore_rules(folder: &Path, dockerfile: &Path) -> Result<IgnoreRules> {
    let candidates = [dockerfile.with_added_extension("dockerignore"), folder.join(".dockerignore")];
    let Some(file) = candidates.iter().find(|file| file.exists()) else { return Ok(IgnoreRules::default()) };
    IgnoreRules::parse(&read_text(file)?).with_context(|| file.display().to_string())
}

fn pack(archive: &mut Archive, folder: &Path, rules: &IgnoreRules) -> Result<()> {
    // The excluded folders above the current entry. Each is packed only if something in it is included.
    let mut held_back: Vec<PathBuf> = Vec::new();
    let mut entries = WalkDir::new(folder).min_depth(1).sort_by_file_name().into_iter();
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let name = entry.path().strip_prefix(folder)?;
        let kind = entry.file_type();
        held_back.retain(|above| name.starts_with(above));
        if !rules.excludes(name) {
            let is_supported = kind.is_file() || kind.is_dir() || kind.is_symlink();
            for name in held_back.drain(..).chain(is_supported.then(|| name.into())) {
                archive
                    .append_path_with_name(folder.join(&name), &name)
                    .with_context(|| format!("cannot read {}", name.display()))?;
            }
        } else if kind.is_dir() && rules.may_include_below(name) {
            held_back.push(name.into());
        } else if kind.is_dir() {
            entries.skip_current_dir();
        }
    }
    Ok(())
}

fn sha256_of(file: &mut File) -> Result<String> {
    file.rewind()?;
    let mut reader = BufReader::with_capacity(256 << 10, file);
    let mut hash = Sha256::new();
    while let piece @ [_, ..] = reader.fill_buf()? {
        hash.update(piece);
        let length = piece.len();
        reader.consume(length);
    }
    Ok(hex::encode(hash.finalize()))
}
