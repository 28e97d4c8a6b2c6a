//! Fetches what one checkout needs from a repository.

use std::num::NonZeroU32;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, bail, ensure};
use gix::protocol::handshake::Ref;
use gix::remote::Direction;
use gix::remote::fetch::{Shallow, Tags};
use gix::{ObjectId, Repository};
use gix_transport::client::blocking_io::http::connect_http;

use crate::https::Https;

pub const BRANCHES_REFSPEC: &str = "+refs/heads/*:refs/remotes/origin/*";

/// What to check out.
#[derive(Clone, Copy)]
pub enum Revision<'a> {
    DefaultBranch,
    BranchOrTag(&'a str),
    /// A commit's id, or the start of it.
    Commit(&'a str),
}

pub struct Head {
    pub commit: ObjectId,
    /// `None` if HEAD is detached.
    pub branch: Option<String>,
}

pub struct Fetcher<'a> {
    pub repository: &'a Repository,
    pub url: &'a str,
    pub https: Https,
    /// With a depth, only the wanted revision is fetched. Otherwise all branches and tags are.
    pub depth: Option<NonZeroU32>,
    pub interrupt: &'a AtomicBool,
}

/// What the server has said about its branches.
struct Listing {
    default_branch: Option<String>,
    is_empty: bool,
}

impl Fetcher<'_> {
    /// Returns `None` for an empty repository.
    pub fn fetch(&self, revision: Revision) -> Result<Option<Head>> {
        // The HTTPS client's own error is clearer, because gix wraps the cause in several layers.
        self.fetch_revision(revision)
            .map_err(|error| self.https.first_error().map_or(error, anyhow::Error::msg))
    }

    fn fetch_revision(&self, revision: Revision) -> Result<Option<Head>> {
        let listing = match self.depth {
            None => self.fetch_refspecs(&[BRANCHES_REFSPEC.into()], Tags::All)?,
            Some(_) => self.fetch_refspecs(&[], Tags::None)?,
        };
        let name = match (revision, &listing.default_branch) {
            (Revision::Commit(id), _) => {
                return Ok(Some(Head { commit: self.fetch_commit(id)?, branch: None }));
            }
            (Revision::BranchOrTag(name), _) => name,
            (Revision::DefaultBranch, Some(name)) => name,
            (Revision::DefaultBranch, None) if listing.is_empty => return Ok(None),
            (Revision::DefaultBranch, None) => bail!("the repository has no default branch; name a `ref`"),
        };
        self.fetch_branch_or_tag(name).map(Some)
    }

    fn fetch_branch_or_tag(&self, name: &str) -> Result<Head> {
        let looks_like_commit = name.len() >= 7 && name.chars().all(|c| c.is_ascii_hexdigit());
        let advice = if looks_like_commit { "; give a commit's id as `commit`, not as `ref`" } else { "" };
        let missing = || format!("the repository has no branch or tag `{name}`{advice}");
        let branch = name.strip_prefix("refs/heads/").unwrap_or(name);
        let local_branch = format!("refs/remotes/origin/{branch}");
        let tag = format!("refs/tags/{}", name.strip_prefix("refs/tags/").unwrap_or(name));
        ensure!(gix::refs::FullName::try_from(tag.as_str()).is_ok(), missing());
        if self.depth.is_some() {
            self.fetch_refspecs(
                &[format!("+refs/heads/{branch}:{local_branch}"), format!("+{tag}:{tag}")],
                Tags::None,
            )?;
        }
        let find = |name: &str| Some(self.repository.find_reference(name).ok()?.peel_to_commit().ok()?.id);
        match (find(&local_branch), find(&tag)) {
            (Some(commit), _) => Ok(Head { commit, branch: Some(branch.into()) }),
            (_, Some(commit)) => Ok(Head { commit, branch: None }),
            _ => bail!(missing()),
        }
    }

    /// A commit that no branch or tag leads to, such as that of a pull request, is asked for by its full id.
    fn fetch_commit(&self, id: &str) -> Result<ObjectId> {
        let missing = || format!("the repository has no commit {id}");
        let commit = match ObjectId::from_hex(id.as_bytes()) {
            Ok(commit) => commit,
            Err(_) => match self.repository.objects.lookup_prefix(gix::hash::Prefix::from_hex(id)?, None)? {
                Some(Ok(commit)) => commit,
                Some(Err(())) => bail!("several ids begin with {id}; give more digits"),
                None => bail!("{} on a branch or tag; give all 40 digits", missing()),
            },
        };
        if !self.repository.has_object(commit) {
            let fetched = self.fetch_refspecs(&[commit.to_string()], Tags::None);
            fetched
                .ok()
                .with_context(|| format!("{}, or its server does not give out commits by id", missing()))?;
        }
        Ok(self.repository.find_commit(commit).ok().with_context(missing)?.id)
    }

    /// Without refspecs, this only lists the server's references.
    fn fetch_refspecs(&self, refspecs: &[String], tags: Tags) -> Result<Listing> {
        let only_lists = refspecs.is_empty();
        let refspecs =
            if only_lists { vec![BRANCHES_REFSPEC] } else { refspecs.iter().map(String::as_str).collect() };
        let remote = self
            .repository
            .remote_at(self.url)?
            .with_refspecs(refspecs, Direction::Fetch)?
            .with_fetch_tags(tags);
        let transport =
            connect_http(self.https.clone(), gix::url::parse(self.url)?, gix_transport::Protocol::V2, false);
        let options = gix::remote::ref_map::Options {
            prefix_from_spec_as_filter_on_remote: false,
            ..Default::default()
        };
        let fetch =
            remote.to_connection_with_transport(transport).prepare_fetch(gix::progress::Discard, options)?;
        let default_branch = fetch.ref_map().remote_refs.iter().find_map(|found| match found {
            Ref::Symbolic { full_ref_name, target, .. } if full_ref_name == "HEAD" => {
                Some(target.to_string())
            }
            _ => None,
        });
        let is_empty = fetch.ref_map().mappings.is_empty();
        if !is_empty && !only_lists {
            let shallow = self.depth.map_or(Shallow::NoChange, Shallow::DepthAtRemote);
            fetch.with_shallow(shallow).receive(gix::progress::Discard, self.interrupt)?;
        }
        Ok(Listing { default_branch, is_empty })
    }
}
