//! A Run: its command, then its diff, then a checkpoint. Each step happens however the earlier ones went.

mod active;
mod tasks;

use anyhow::{Context, Result, ensure};
use berm_core::engine::checkpoints::NewCheckpoint;
use berm_core::engine::executions::{Execution, Output};
use berm_core::engine::jobs::Job;
use berm_core::engine::sandboxes;
use berm_core::environments::connections::{self, McpConfig};
use berm_core::environments::runs::results::TaskResults;
use berm_core::environments::runs::{self, Changes, Handover, Record, RecordAddress, RecordKind};
use berm_core::workflows::finish;
use berm_core::workflows::work::{Script, TaskRun};
use berm_protocol::agent::{DiffFilter, Exec, MCP_CONFIG, SESSIONS_DIR};
use berm_types::checkpoints::CheckpointKind;
use berm_types::failure::{Code, Failure};
use berm_types::id::RunId;
use berm_types::processes::OutputStream;
use berm_types::runs::{Diff, ExecStatus};

use self::active::ActiveRun;
use super::context::JobContext;
use super::{Handled, exec};
use crate::agent::{Content, DiffReport, content_from};
use crate::errors::catch_failure;
use crate::guest::save_state::Writer;
use crate::recorder::{Recorder, Uploader};

/// The names and values that are masked in a Run's output and patch.
type Secrets = Vec<(String, String)>;

struct Inputs {
    exec: Exec,
    stdin: Option<Content>,
    secrets: Secrets,
    handover: Option<Handover>,
}

/// All of a Run's output that could be kept.
struct FinalOutput {
    record: Record,
    is_complete: bool,
    /// Set if output is missing because of the disk or the store, and not because of the size limit.
    failure: Option<Failure>,
}

struct Results {
    output: FinalOutput,
    changes: Changes,
    of_task: Option<TaskResults>,
}

pub async fn run(
    cx: &JobContext<'_>,
    job: &Job,
    id: &RunId,
    script: &Script,
    task: Option<&TaskRun>,
    writer: Option<Writer>,
) -> Result<Handled> {
    let Inputs { exec, stdin, secrets, handover } = load_inputs(cx, id, script).await?;
    let mut run = match &handover {
        None => ActiveRun::begin(cx, id, secrets).await?,
        Some(handover) => ActiveRun::take_over(cx, id, handover).await?,
    };
    let _published = cx.host.rpc.publish_output(&cx.sandbox.id, id, run.recorder.reader()?);

    let live = &cx.state.output;
    let execute_and_diff = async {
        let Some(ended) = run.execute(job, exec, stdin).await.transpose() else { return Ok(None) };
        let execution = exec::describe_end(cx, job, ended)?;
        let head = run.recorder.finish();
        let changes = match &run.diff_failure {
            _ if task.is_some_and(|task| task.is_check) => Ok(Changes::default()),
            None => {
                let excluded = task.map(|task| task.exclude.clone()).unwrap_or_default();
                let filter = DiffFilter { secrets: run.secrets.clone(), excluded };
                catch_failure(Code::DiffFailed, diff(cx, id, filter).await)?
            }
            Some(failure) => Err(failure.clone()),
        };
        anyhow::Ok(Some((execution, head, changes)))
    };
    let Some((mut execution, head, changes)) =
        live.save_run_during(&cx.host.store, cx.db, execute_and_diff).await?
    else {
        live.run.lock().await.take();
        return Ok(Handled::Parked);
    };
    // The Run has stopped writing, so the checkpoint below can count as complete.
    drop(writer);

    let output = store_output(cx, &run.recorder, head).await?;
    let diff_failure = match &changes {
        Ok(changes) => changes.patch_error.as_ref().map(|cause| Failure::new(Code::DiffFailed, cause)),
        Err(failure) => Some(failure.clone()),
    };
    let loss = diff_failure.or(output.failure.clone());
    let of_task = match task {
        Some(task) => Some(tasks::results_of(cx, id, task, loss.as_ref()).await?),
        None => None,
    };
    execution.error = execution.error.or(loss);
    let results = Results { output, changes: changes.unwrap_or_default(), of_task };
    checkpoint_and_finish(cx, job, id, execution, &results).await?;
    live.run.lock().await.take();
    Ok(Handled::Done)
}

/// The checkpoint and the Run's end are one transaction, so a Run that has ended is saved or says why not.
async fn checkpoint_and_finish(
    cx: &JobContext<'_>,
    job: &Job,
    id: &RunId,
    mut execution: Execution,
    Results { output, changes, of_task }: &Results,
) -> Result<()> {
    let mut pending = None;
    if !of_task.as_ref().is_some_and(|task| task.skips_checkpoint) {
        match catch_failure(Code::CheckpointFailed, cx.checkpointer().store_volume().await)? {
            Ok(stored) => pending = Some(stored),
            Err(failure) => {
                execution.status = ExecStatus::Failed;
                execution.exit_code = None;
                execution.error = Some(failure);
            }
        }
    }
    let new_checkpoint =
        NewCheckpoint { run_id: Some(id.clone()), ..NewCheckpoint::new(CheckpointKind::Run) };
    fenced!(cx.db, |db, sandbox| {
        let checkpoint = match &pending {
            Some(pending) => Some(pending.record(db, sandbox, &new_checkpoint).await?),
            None => {
                sandboxes::raise_revision(db, sandbox).await?;
                None
            }
        };
        runs::save_output(db, id, &output.record, output.is_complete).await?;
        if let Some(of_task) = of_task {
            runs::results::save(db, id, of_task).await?;
        }
        finish::end_run(db, job, id, &execution, changes, checkpoint.as_ref()).await?
    })?;
    if let Some(pending) = pending {
        pending.committed();
    }
    Ok(())
}

async fn load_inputs(cx: &JobContext<'_>, id: &RunId, script: &Script) -> Result<Inputs> {
    let key = &cx.host.key;
    let environment = &cx.sandbox.owner_id;
    let (stored, McpConfig { json: mcp_config, mut secrets }) = fenced!(cx.db, |db, _sandbox| {
        let stored = runs::inputs(db, key, id).await?;
        (stored, connections::mcp_config(db, key, environment).await?)
    })?;

    let mut exec = exec::from_script(script, Recorder::INPUT_LIMIT);
    exec.has_separate_streams = stored.separate_streams;
    exec.env.extend(stored.secret_env.clone());
    secrets.extend(stored.secret_env);
    exec.has_secrets = !secrets.is_empty();
    if let Some(session) = stored.session {
        let folder = format!("{SESSIONS_DIR}/{environment}/{session}");
        exec.env.push(("BERM_SESSION_DIR".into(), folder.clone()));
        exec.folder = Some(folder);
    }
    exec.env.push(("BERM_MCP_CONFIG".into(), MCP_CONFIG.into()));
    exec.file = Some((MCP_CONFIG.into(), mcp_config.to_string()));
    Ok(Inputs { exec, stdin: stored.stdin.map(content_from), secrets, handover: stored.handover })
}

fn new_recorder(cx: &JobContext<'_>, secrets: &Secrets) -> Result<Recorder> {
    Ok(Recorder::new(secrets, cx.host.volumes.scratch_file()?))
}

/// `head` is the start of the output, which fits in the Run's row.
async fn store_output(cx: &JobContext<'_>, recorder: &Recorder, head: Output) -> Result<FinalOutput> {
    if !head.truncated {
        let record = Record { stream_switches: recorder.stream_switches(), ..Record::in_row(head.bytes) };
        return Ok(FinalOutput { record, is_complete: true, failure: None });
    }
    let mut uploader = cx.state.output.run.lock().await;
    let uploader = uploader.as_mut().context("no Run is running")?;
    if let Err(error) = uploader.catch_up(&cx.host.store).await {
        tracing::warn!("a Run's output was not stored: {error:#}");
    }
    let is_complete = uploader.is_complete() && !recorder.is_truncated();
    let is_at_limit = uploader.has_caught_up() && recorder.is_past_limit();
    // `diff_failed` is the documented code for a Run whose output or patch was not stored.
    let failure = Failure::new(Code::DiffFailed, "The whole output could not be stored.");
    let bytes = uploader.record.bytes.max(head.bytes.len() as i64);
    Ok(FinalOutput {
        record: Record { head: head.bytes, bytes, ..uploader.record.clone() },
        is_complete,
        failure: (!is_complete && !is_at_limit).then_some(failure),
    })
}

/// A patch that is not whole is dropped, because part of a patch would look like all of it.
async fn diff(cx: &JobContext<'_>, id: &RunId, filter: DiffFilter) -> Result<Changes> {
    // The agent masks the patch, because it must do that before it encodes binary files.
    let mut patch = new_recorder(cx, &Secrets::new())?;
    let filesystem = cx.guest.machine.filesystem();
    let DiffReport { diff, patch_error } =
        cx.guest.agent.diff(filesystem, filter, |piece| patch.push(OutputStream::Stdout, piece)).await?;

    let stored = match patch_error {
        Some(cause) => Err(format!("The Run has no patch, because {cause}.")),
        None => store_patch(cx, patch, id).await.map_err(|error| {
            tracing::warn!("a Run's patch was not stored: {error:#}");
            "The whole patch could not be stored.".into()
        }),
    };
    Ok(match stored {
        Ok(patch) => Changes { diff: Some(diff), patch, patch_error: None },
        Err(cause) => Changes {
            diff: Some(Diff { truncated: true, ..diff }),
            patch: Record::default(),
            // The cause comes from the guest. `Failure` bounds it and makes it fit for Postgres.
            patch_error: Some(Failure::new(Code::DiffFailed, cause).message),
        },
    })
}

async fn store_patch(cx: &JobContext<'_>, mut patch: Recorder, id: &RunId) -> Result<Record> {
    let head = patch.finish();
    if !head.truncated {
        return Ok(Record::in_row(head.bytes));
    }
    ensure!(!patch.is_truncated(), "the worker's disk is full, or the guest sent too much");
    let mut uploader = Uploader::new(RecordAddress::new(cx.sandbox, id, RecordKind::Patch), patch.reader()?);
    uploader.catch_up(&cx.host.store).await?;
    Ok(uploader.record)
}
