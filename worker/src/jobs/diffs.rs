//! The patch from a checkpoint to the current files, across any number of Runs.

use std::fs::File;

use anyhow::Result;
use berm_core::engine::checkpoints;
use berm_core::engine::jobs::Job;
use berm_protocol::agent::{Comparison, PATCH_LIMIT};
use berm_types::failure::{Code, Failure};

use super::context::JobContext;
use super::earlier_guest::EarlierGuest;
use crate::errors::catch_failure;

/// The most that one guest may send to the other.
const TRANSFER_LIMIT: u64 = 1 << 30;

pub async fn diff_from(cx: &JobContext<'_>, job: &Job, checkpoint: &str) -> Result<()> {
    let source = fenced!(cx.db, |db, sandbox| checkpoints::source(db, &sandbox.id, checkpoint).await?)?;
    let patch = catch_failure(Code::DiffFailed, make_patch(cx, source.manifest).await)?;
    let patch =
        patch.map_err(|cause| Failure::new(cause.code, format!("There is no patch, because {cause}.")))?;
    cx.succeed_with_upload(job, patch).await
}

async fn make_patch(cx: &JobContext<'_>, manifest: String) -> Result<File> {
    let agent = &cx.guest.agent;
    agent.update_diff_base(cx.guest.machine.filesystem()).await?;
    let listing = agent.compare(Comparison::ListFiles, None, cx.download(TRANSFER_LIMIT)?).await?;
    let earlier_files = read_differing_files(cx, manifest, listing).await.map_err(|error| {
        Failure::new(Code::DiffFailed, format!("the checkpoint could not be read: {error:#}"))
    })?;
    agent.compare(Comparison::WritePatch, Some(earlier_files), cx.download(PATCH_LIMIT as u64)?).await
}

async fn read_differing_files(cx: &JobContext<'_>, manifest: String, listing: File) -> Result<File> {
    let earlier = EarlierGuest::start(cx, manifest).await?;
    let agent = &earlier.guest.agent;
    agent.update_diff_base(earlier.guest.machine.filesystem()).await?;
    agent.compare(Comparison::ReadDifferingFiles, Some(listing), cx.download(TRANSFER_LIMIT)?).await
}
