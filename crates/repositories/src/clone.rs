//! Clones a public repository. Its files go from Git's objects straight into an archive, so
//! nothing is checked out on the host.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, bail, ensure};
use berm_net::address_guard::AddressGuard;
use berm_types::environments::Repository as Source;
use gix::index::entry::Mode;
use gix::protocol::handshake::Ref;
use gix::remote::Direction;
use gix::{ObjectId, Repository};
use gix_transport::client::blocking_io::http::connect_http;
use tar::{EntryType, Header};

use crate::https::Https;

const ENTRY_LIMIT: usize = 500_000;
const BRANCHES_REFSPEC: &str = "+refs/heads/*:refs/remotes/origin/*";

pub struct Limits {
    pub address_guard: AddressGuard,
    /// The size limit in MiB, which applies to the download and, separately, to the files.
    pub mib: u64,
    /// The folder for temporary files.
    pub folder: std::path::PathBuf,
}

/// Returns a tar archive of the working folder, with its `.git`. Blocks until the clone is done, or
/// until `interrupt` is set.
pub fn clone(source: &Source, limits: &Limits, interrupt: &AtomicBool) -> Result<File> {
    let folder = tempfile::tempdir_in(&limits.folder)?;
    let repository = crate::init(folder.path())?;
    let url = url::Url::parse(&source.url)?;
    let https = Https::new(limits.address_guard.clone(), limits.mib)?;
    let fetched = fetch(&repository, url.as_str(), https.clone(), interrupt);
    // The HTTPS client's own error is clearer, because gix wraps the cause in several layers.
    let default_branch = fetched.map_err(|error| https.first_error().map_or(error, anyhow::Error::msg))?;

    let mut config = format!("[remote \"origin\"]\n\turl = \"{url}\"\n\tfetch = {BRANCHES_REFSPEC}\n");
    let mut archive = tar::Builder::new(BufWriter::new(tempfile::tempfile_in(&limits.folder)?));
    let checkout = choose_checkout(&repository, source.reference.as_deref(), default_branch.as_deref())?;
    if let Some(Checkout { commit, branch }) = checkout {
        let root_tree = repository.find_commit(commit)?.tree_id()?.detach();
        check_tree_size(&repository, root_tree)?;
        let index = crate::set_head_and_index(&repository, commit, branch)?;
        pack_files(&repository, &index, limits.mib, &mut archive)?;
        if let Some(branch) = branch.map(|branch| branch.replace('"', "\\\"")) {
            config +=
                &format!("[branch \"{branch}\"]\n\tremote = origin\n\tmerge = \"refs/heads/{branch}\"\n");
        }
    }
    File::options().append(true).open(repository.git_dir().join("config"))?.write_all(config.as_bytes())?;
    archive.sparse(false);
    archive.append_dir_all(".git", repository.git_dir())?;
    let mut file = archive.into_inner()?.into_inner()?;
    file.rewind()?;
    Ok(file)
}

/// Fetches all branches and tags, and returns the name of the default branch.
fn fetch(repository: &Repository, url: &str, https: Https, interrupt: &AtomicBool) -> Result<Option<String>> {
    let remote = repository.remote_at(url)?.with_refspecs([BRANCHES_REFSPEC], Direction::Fetch)?;
    let remote = remote.with_fetch_tags(gix::remote::fetch::Tags::All);
    let transport = connect_http(https, gix::url::parse(url)?, gix_transport::Protocol::V2, false);
    let options =
        gix::remote::ref_map::Options { prefix_from_spec_as_filter_on_remote: false, ..Default::default() };
    let fetch =
        remote.to_connection_with_transport(transport).prepare_fetch(gix::progress::Discard, options)?;
    let default_branch = fetch.ref_map().remote_refs.iter().find_map(|found| match found {
        Ref::Symbolic { full_ref_name, target, .. } if full_ref_name == "HEAD" => Some(target.to_string()),
        _ => None,
    });
    if !fetch.ref_map().mappings.is_empty() {
        fetch.receive(gix::progress::Discard, interrupt)?;
    }
    Ok(default_branch)
}

struct Checkout<'a> {
    commit: ObjectId,
    /// `None` for a tag, which is checked out with a detached HEAD.
    branch: Option<&'a str>,
}

/// Finds the branch or tag `wanted`, or else the `default` branch. Returns `None` for an empty repository.
fn choose_checkout<'a>(
    repository: &Repository,
    wanted: Option<&'a str>,
    default: Option<&'a str>,
) -> Result<Option<Checkout<'a>>> {
    let Some(name) = wanted.or(default) else {
        ensure!(
            repository.references()?.all()?.next().is_none(),
            "the repository has no default branch; name a `ref`"
        );
        return Ok(None);
    };
    let find = |full: String| Some(repository.find_reference(&*full).ok()?.peel_to_commit().ok()?.id);
    let branch = name.strip_prefix("refs/heads/").unwrap_or(name);
    let tag = name.strip_prefix("refs/tags/").unwrap_or(name);
    match (find(format!("refs/remotes/origin/{branch}")), find(format!("refs/tags/{tag}"))) {
        (Some(commit), _) => Ok(Some(Checkout { commit, branch: Some(branch) })),
        (_, Some(commit)) => Ok(Some(Checkout { commit, branch: None })),
        _ => bail!("the repository has no branch or tag `{name}`"),
    }
}

/// Refuses a tree with too many entries, or one that is too deep. A few small trees that refer to each other
/// many times can expand to billions of files.
fn check_tree_size(repository: &Repository, root: ObjectId) -> Result<()> {
    let mut trees = vec![(root, 0)];
    let mut count = 0;
    while let Some((tree, depth)) = trees.pop() {
        for entry in repository.find_tree(tree)?.iter() {
            let entry = entry?;
            count += 1;
            ensure!(
                count <= ENTRY_LIMIT && depth < 256,
                "the repository has over {ENTRY_LIMIT} files, or folders over 256 deep"
            );
            if entry.mode().is_tree() {
                trees.push((entry.object_id(), depth + 1));
            }
        }
    }
    Ok(())
}

/// Appends the files of `index` to `archive`. A submodule becomes an empty folder, as after `git clone`.
fn pack_files(
    repository: &Repository,
    index: &gix::index::File,
    mib: u64,
    archive: &mut tar::Builder<impl Write>,
) -> Result<()> {
    let now = UNIX_EPOCH.elapsed()?.as_secs();
    let mut bytes = 0;
    for entry in index.entries() {
        let path = Path::new(OsStr::from_bytes(entry.path(index)));
        let content = match entry.mode {
            Mode::COMMIT => Vec::new(),
            _ => repository
                .find_blob(entry.id)
                .with_context(|| format!("read {}", path.display()))?
                .take_data(),
        };
        bytes += content.len() as u64;
        ensure!(bytes <= mib << 20, "the repository's files are over the limit of {mib} MiB");
        let mut header = Header::new_gnu();
        header.set_mtime(now);
        header.set_mode(if entry.mode == Mode::FILE { 0o644 } else { 0o755 });
        header.set_size(0);
        if entry.mode == Mode::SYMLINK {
            header.set_entry_type(EntryType::Symlink);
            archive.append_link(&mut header, path, OsStr::from_bytes(&content))?;
        } else {
            let is_submodule = entry.mode == Mode::COMMIT;
            header.set_entry_type(if is_submodule { EntryType::Directory } else { EntryType::Regular });
            header.set_size(content.len() as u64);
            archive.append_data(&mut header, path, &content[..])?;
        }
    }
    Ok(())
}
