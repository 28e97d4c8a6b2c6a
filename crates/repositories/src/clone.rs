//! Clones a repository and its submodules into an archive. Nothing is checked out on the host.

use std::fs::File;
use std::io::Write;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, ensure};
use berm_net::address_guard::AddressGuard;
use berm_types::environments::{Checkout, GitCredentials};
use gix::ObjectId;
use url::Url;

use crate::fetch::{BRANCHES_REFSPEC, Fetcher, Head, Revision};
use crate::files::Archive;
use crate::https::{Downloads, Https};
use crate::submodules::{self, Submodule};

const SUBMODULE_LIMIT: usize = 200;
const SUBMODULE_NESTING_LIMIT: usize = 8;

pub struct Limits {
    pub address_guard: AddressGuard,
    /// The size limit in MiB, which applies to the download and, separately, to the files.
    pub mib: u64,
    /// The folder for temporary files.
    pub folder: PathBuf,
}

pub struct Cloned {
    /// A tar archive of the working folder, with its `.git`. It holds no credentials.
    pub archive: File,
    /// `None` for an empty repository.
    pub commit: Option<String>,
    /// Tells the user what the clone lacks.
    pub notice: Option<String>,
}

/// Blocks until the clone is done, or until `interrupt` is set.
pub fn clone(
    source: &Checkout,
    credentials: Option<GitCredentials>,
    limits: &Limits,
    interrupt: &AtomicBool,
) -> Result<Cloned> {
    let url = Url::parse(&source.url)?;
    let login = credentials.map(|credentials| (url.origin(), credentials));
    let mut cloner = Cloner {
        source,
        limits,
        interrupt,
        downloads: Downloads::new(limits.address_guard.clone(), login, limits.mib)?,
        archive: Archive::new(tempfile::tempfile_in(&limits.folder)?, limits.mib),
        submodule_count: 0,
    };
    let revision = match (&source.commit, &source.reference) {
        (Some(commit), _) => Revision::Commit(commit),
        (None, Some(name)) => Revision::BranchOrTag(name),
        (None, None) => Revision::DefaultBranch,
    };
    let commit = cloner.add_repository(&url, revision, Path::new(""), 0)?;
    let notice = lfs_notice(&cloner.archive.lfs_pointers);
    Ok(Cloned { archive: cloner.archive.finish()?, commit: commit.map(|commit| commit.to_string()), notice })
}

fn lfs_notice(pointers: &[PathBuf]) -> Option<String> {
    let example = pointers.first()?.to_string_lossy();
    Some(format!(
        "The repository uses Git LFS, whose content berm does not fetch. Files that hold only a pointer: {}, such as \
         {example:.200}. To get their content, install Git LFS in the Environment and run `git lfs pull`.",
        pointers.len()
    ))
}

struct Cloner<'a> {
    source: &'a Checkout,
    limits: &'a Limits,
    interrupt: &'a AtomicBool,
    downloads: Arc<Downloads>,
    archive: Archive,
    submodule_count: usize,
}

impl Cloner<'_> {
    /// Adds the repository to the archive at `folder`, and returns the commit that is checked out.
    fn add_repository(
        &mut self,
        url: &Url,
        revision: Revision,
        folder: &Path,
        nesting: usize,
    ) -> Result<Option<ObjectId>> {
        let temporary = tempfile::tempdir_in(&self.limits.folder)?;
        let repository = crate::init(temporary.path())?;
        let fetcher = Fetcher {
            repository: &repository,
            url: url.as_str(),
            https: Https::new(self.downloads.clone()),
            depth: self.source.depth.and_then(NonZeroU32::new),
            interrupt: self.interrupt,
        };
        let checkout = fetcher.fetch(revision)?;

        let mut config =
            format!("[remote \"origin\"]\n\turl = {}\n\tfetch = {BRANCHES_REFSPEC}\n", quote(url.as_str()));
        if let Some(Head { commit, branch }) = &checkout {
            self.archive.count_entries(&repository, *commit)?;
            let index = crate::set_head_and_index(&repository, *commit, branch.as_deref())?;
            self.archive.add_files(folder, &repository, &index)?;
            if let Some(branch) = branch {
                let upstream = quote(&format!("refs/heads/{branch}"));
                config += &format!("[branch {}]\n\tremote = origin\n\tmerge = {upstream}\n", quote(branch));
            }
            if self.source.submodules {
                for submodule in submodules::list(&repository, &index, url)? {
                    self.add_submodule(&submodule, folder, nesting + 1)?;
                    let Submodule { name, url, .. } = submodule;
                    config += &format!(
                        "[submodule {}]\n\tactive = true\n\turl = {}\n",
                        quote(&name),
                        quote(url.as_str())
                    );
                }
            }
        }
        File::options()
            .append(true)
            .open(repository.git_dir().join("config"))?
            .write_all(config.as_bytes())?;
        self.archive.add_git_dir(folder, &repository)?;
        Ok(checkout.map(|checkout| checkout.commit))
    }

    fn add_submodule(&mut self, submodule: &Submodule, parent_folder: &Path, nesting: usize) -> Result<()> {
        self.submodule_count += 1;
        ensure!(
            self.submodule_count <= SUBMODULE_LIMIT && nesting <= SUBMODULE_NESTING_LIMIT,
            "the repository has over {SUBMODULE_LIMIT} submodules, or submodules over {SUBMODULE_NESTING_LIMIT} deep"
        );
        let commit = submodule.commit.to_string();
        let added = self.add_repository(
            &submodule.url,
            Revision::Commit(&commit),
            &parent_folder.join(&submodule.path),
            nesting,
        );
        added.map(drop).with_context(|| format!("the submodule {}", submodule.path.display()))
    }
}

/// Quotes a value or a section's name for Git's configuration.
fn quote(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace(['\n', '\0'], ""))
}
