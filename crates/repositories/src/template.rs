//! Packs a template: its files, the guide for agents, and a first commit, so that no App has to
//! wait for one.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use berm_protocol::{paths, tarballs};
use gix::objs::tree::EntryKind;
use ignore::WalkBuilder;

/// Leaves most of an App's storage free, with the files stored a second time by Git.
const BYTE_LIMIT: u64 = 200 << 20;
const ENTRY_LIMIT: usize = 50_000;
/// Unless a `.gitignore` asks for them.
const NEVER_COMMITTED: &str =
    ".env\n.env.*\n!.env.example\n.dev.vars\n.dev.vars.*\n.celld/\n.cache/\nnode_modules/\n";

macro_rules! file {
    ($name:literal) => {
        include_str!(concat!("../../../ops/templates/", $name))
    };
}

pub struct BuiltIn {
    pub id: &'static str,
    pub description: &'static str,
    files: &'static [(&'static str, &'static str)],
}

pub const BUILT_IN: [BuiltIn; 2] = [
    BuiltIn { id: "blank", description: "Only the guide for agents", files: &[] },
    BuiltIn {
        id: "web",
        description: "A small Node web app that needs no download",
        files: &[
            (".gitignore", file!("web/gitignore")),
            ("package.json", file!("web/package.json")),
            ("public/index.html", file!("web/public/index.html")),
            ("server.js", file!("web/server.js")),
        ],
    },
];

impl BuiltIn {
    /// Always the same bytes, so the commit has no date.
    pub fn pack(&self) -> Result<Vec<u8>> {
        let folder = tempfile::tempdir()?;
        self.files.iter().try_for_each(|(name, content)| put(&folder.path().join(name), content))?;
        commit_and_pack(folder.path(), self.id, gix::date::Time::new(0, 0))
    }
}

/// Takes a folder or a tar archive. Any history in it is left out.
pub fn pack(source: &Path, id: &str) -> Result<Vec<u8>> {
    let archive = if source.is_dir() { archive_of(source, true)? } else { File::open(source)? };
    let (folder, mut files, mut bytes) = (tempfile::tempdir()?, 0, 0u64);
    let is_whole = tarballs::each_entry(tarballs::decompress(archive)?, |path, entry| {
        (files, bytes) = (files + 1, bytes.saturating_add(entry.size()));
        check_size(files, bytes)?;
        ensure!(!path.starts_with(b"/"), "it would leave the folder");
        if !paths::segments(path).any(|name| name == b".git") {
            ensure!(entry.unpack_in(&folder)?, "it would leave the folder");
        }
        Ok(())
    })?;
    ensure!(is_whole, "the archive ends too soon");
    commit_and_pack(folder.path(), id, gix::date::Time::now_utc())
}

fn check_size(files: usize, bytes: u64) -> Result<()> {
    ensure!(
        files <= ENTRY_LIMIT && bytes <= BYTE_LIMIT,
        "a template has at most {ENTRY_LIMIT} files and {} MiB",
        BYTE_LIMIT >> 20
    );
    Ok(())
}

/// In one order, and with no owner or time. A source's history is left out, and its size checked.
fn archive_of(folder: &Path, is_source: bool) -> Result<File> {
    let (mut archive, mut bytes) = (tar::Builder::new(tempfile::tempfile()?), 0);
    archive.mode(tar::HeaderMode::Deterministic);
    archive.follow_symlinks(false);
    archive.sparse(false);
    let mut walk = WalkBuilder::new(folder);
    walk.standard_filters(false)
        .filter_entry(move |entry| !is_source || entry.file_name() != ".git")
        .sort_by_file_name(Ord::cmp);
    for (files, entry) in walk.build().enumerate().skip(1) {
        let entry = entry?;
        bytes += entry.metadata()?.len();
        if is_source {
            check_size(files, bytes)?;
        }
        archive.append_path_with_name(entry.path(), entry.path().strip_prefix(folder)?)?;
    }
    let mut file = archive.into_inner()?;
    std::io::Seek::rewind(&mut file)?;
    Ok(file)
}

fn put(path: &Path, content: &str) -> Result<()> {
    fs::create_dir_all(path.parent().context("a file has no folder")?)?;
    Ok(fs::write(path, content)?)
}

fn commit_and_pack(folder: &Path, id: &str, time: gix::date::Time) -> Result<Vec<u8>> {
    let guide = Path::new(paths::READ_ONLY).join("SKILL.md");
    ensure!(
        !guide.ancestors().any(|path| folder.join(path).is_symlink()),
        "{} must not be behind a link",
        guide.display()
    );
    put(&folder.join(guide), file!("guide/SKILL.md"))?;

    let mut walk = WalkBuilder::new(folder);
    let files: Vec<_> = walk.standard_filters(false).git_ignore(true).require_git(false).build().collect();
    let repository = crate::init(folder)?;
    let mut tree = repository.empty_tree().edit()?;
    for file in files {
        let (file, path) = file.map(|file| (file.metadata(), file.into_path()))?;
        let (kind, content) = match file? {
            link if link.is_symlink() => {
                (EntryKind::Link, fs::read_link(&path)?.as_os_str().as_bytes().to_vec())
            }
            other if !other.is_file() => continue,
            plain if plain.permissions().mode() & 0o100 == 0 => (EntryKind::Blob, fs::read(&path)?),
            _ => (EntryKind::BlobExecutable, fs::read(&path)?),
        };
        let name = gix::bstr::BStr::new(path.strip_prefix(folder)?.as_os_str().as_bytes());
        tree.upsert(name, kind, repository.write_blob(content)?)?;
    }
    let author = gix::actor::Signature { name: "berm".into(), email: "berm@localhost".into(), time };
    let commit = gix::objs::Commit {
        tree: tree.write()?.detach(),
        parents: Default::default(),
        committer: author.clone(),
        author,
        encoding: None,
        message: format!("Start from the template {id}\n").into(),
        extra_headers: Vec::new(),
    };
    let commit = repository.write_object(commit)?.detach();
    crate::point_at(&repository, commit, Some("main"))?;
    repository.reference("refs/berm/template", commit, gix::refs::transaction::PreviousValue::Any, "")?;
    put(&folder.join(".git/info/exclude"), NEVER_COMMITTED)?;
    Ok(zstd::encode_all(archive_of(folder, false)?, 3)?)
}
