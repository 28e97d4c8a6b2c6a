//! Packs a template: its files, the guide for agents, and a first commit, so that no new App has to
//! wait for its first commit.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use berm_protocol::{paths, tarballs};
use gix::objs::tree::EntryKind;
use ignore::WalkBuilder;

/// Leaves most of an App's storage free, even though Git stores the files a second time.
const BYTE_LIMIT: u64 = 200 << 20;
const ENTRY_LIMIT: usize = 50_000;
/// The content of `.git/info/exclude`: files that are not committed unless a `.gitignore` asks for them.
const DEFAULT_EXCLUDES: &str =
    ".env\n.env.*\n!.env.example\n.dev.vars\n.dev.vars.*\n.celld/\n.cache/\nnode_modules/\n";

macro_rules! template_file {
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
            (".gitignore", template_file!("web/gitignore")),
            ("package.json", template_file!("web/package.json")),
            ("public/index.html", template_file!("web/public/index.html")),
            ("server.js", template_file!("web/server.js")),
        ],
    },
];

impl BuiltIn {
    /// Always returns the same bytes. For that, the commit is dated at the Unix epoch.
    pub fn pack(&self) -> Result<Vec<u8>> {
        let folder = tempfile::tempdir()?;
        for (name, content) in self.files {
            write_file(&folder.path().join(name), content)?;
        }
        commit_and_pack(folder.path(), self.id, gix::date::Time::new(0, 0))
    }
}

/// Packs a folder or a tar archive as a template. Any `.git` in the source is left out.
pub fn pack(source: &Path, id: &str) -> Result<Vec<u8>> {
    let archive = if source.is_dir() { archive_of(source, FolderKind::Source)? } else { File::open(source)? };
    let folder = tempfile::tempdir()?;
    let mut files = 0;
    let mut bytes = 0u64;
    let has_end_marker = tarballs::each_entry(tarballs::decompress(archive)?, |path, entry| {
        files += 1;
        bytes = bytes.saturating_add(entry.size());
        check_size(files, bytes)?;
        ensure!(!path.starts_with(b"/"), "it would leave the folder");
        if !paths::segments(path).any(|name| name == b".git") {
            ensure!(entry.unpack_in(&folder)?, "it would leave the folder");
        }
        Ok(())
    })?;
    ensure!(has_end_marker, "the archive ends too soon");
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

#[derive(PartialEq)]
enum FolderKind {
    /// An operator's folder. Its `.git` is left out, and its size is checked.
    Source,
    /// A finished template, which is archived whole.
    Template,
}

/// A reproducible tar archive of `folder`: sorted by name, and with no owners or times.
fn archive_of(folder: &Path, kind: FolderKind) -> Result<File> {
    let is_source = kind == FolderKind::Source;
    let mut archive = tar::Builder::new(tempfile::tempfile()?);
    archive.mode(tar::HeaderMode::Deterministic);
    archive.follow_symlinks(false);
    archive.sparse(false);
    let mut walk = WalkBuilder::new(folder);
    walk.standard_filters(false)
        .filter_entry(move |entry| !is_source || entry.file_name() != ".git")
        .sort_by_file_name(Ord::cmp);
    let mut bytes = 0;
    // The first entry is `folder` itself.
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

fn write_file(path: &Path, content: &str) -> Result<()> {
    fs::create_dir_all(path.parent().context("a file has no folder")?)?;
    Ok(fs::write(path, content)?)
}

fn commit_and_pack(folder: &Path, id: &str, time: gix::date::Time) -> Result<Vec<u8>> {
    let guide = Path::new(paths::READ_ONLY_DIR).join("SKILL.md");
    ensure!(
        !guide.ancestors().any(|path| folder.join(path).is_symlink()),
        "{} must not be behind a link",
        guide.display()
    );
    write_file(&folder.join(guide), template_file!("guide/SKILL.md"))?;

    let mut walk = WalkBuilder::new(folder);
    let files: Vec<_> = walk.standard_filters(false).git_ignore(true).require_git(false).build().collect();
    let repository = crate::init(folder)?;
    let mut tree = repository.empty_tree().edit()?;
    for file in files {
        let file = file?;
        let metadata = file.metadata()?;
        let path = file.into_path();
        let (kind, content) = if metadata.is_symlink() {
            (EntryKind::Link, fs::read_link(&path)?.as_os_str().as_bytes().to_vec())
        } else if metadata.is_file() {
            let is_executable = metadata.permissions().mode() & 0o100 != 0;
            let kind = if is_executable { EntryKind::BlobExecutable } else { EntryKind::Blob };
            (kind, fs::read(&path)?)
        } else {
            continue;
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
    crate::set_head_and_index(&repository, commit, Some("main"))?;
    repository.reference("refs/berm/template", commit, gix::refs::transaction::PreviousValue::Any, "")?;
    write_file(&folder.join(".git/info/exclude"), DEFAULT_EXCLUDES)?;
    Ok(zstd::encode_all(archive_of(folder, FolderKind::Template)?, 3)?)
}
