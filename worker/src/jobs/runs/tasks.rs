//! What follows the command of a batch's task or check: collecting files, and deciding on a checkpoint.

use anyhow::Result;
use berm_core::environments::runs::results::TaskResults;
use berm_core::environments::runs::{RecordAddress, RecordKind};
use berm_core::workflows::work::TaskRun;
use berm_types::failure::{Code, Failure};
use berm_types::id::RunId;

use crate::errors::catch_failure;
use crate::jobs::context::JobContext;

/// The agent collects up to 1 GiB, and an archive adds its headers.
const ARCHIVE_LIMIT: u64 = 1100 << 20;

/// `loss` says why the Run's patch or output could not be stored.
pub async fn results_of(
    cx: &JobContext<'_>,
    id: &RunId,
    task: &TaskRun,
    loss: Option<&Failure>,
) -> Result<TaskResults> {
    let mut results = TaskResults::default();
    if !task.collect.is_empty() {
        match catch_failure(Code::DiffFailed, collect(cx, id, task).await)? {
            Ok(collected) => results = collected,
            Err(cause) => {
                let cause = cause.message.trim_end_matches('.');
                results.loss = Some(format!("The files were not collected: {cause}."));
            }
        }
    }
    results.loss = loss.map(|failure| failure.message.clone()).or(results.loss);
    results.skips_checkpoint = !task.keeps_fork && results.loss.is_none();
    Ok(results)
}

async fn collect(cx: &JobContext<'_>, id: &RunId, task: &TaskRun) -> Result<TaskResults> {
    let target = cx.download(ARCHIVE_LIMIT)?;
    let (archive, files) = cx.guest.agent.collect(task.collect.clone(), task.exclude.clone(), target).await?;
    let collected_bytes = archive.metadata()?.len().try_into()?;
    let object = RecordAddress::new(cx.sandbox, id, RecordKind::Files).part(0);
    cx.store_result(&object, archive).await?;
    Ok(TaskResults { collected_files: Some(files), collected_bytes, ..TaskResults::default() })
}
