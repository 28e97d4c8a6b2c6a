//! Runs: the command, then its diff, then a checkpoint, however the first two went.

use anyhow::{Context, Result};
use berm_core::apps::commands::{ExecStatus, Execution, Output};
use berm_core::engine::checkpoints::{CheckpointKind, Label};
use berm_core::engine::jobs::{Job, Script};
use berm_core::engine::sandboxes;
use berm_core::environments::connections;
use berm_core::environments::runs::{self, Changes, Diff, Record, RecordKind};
use berm_core::failure::{Code, Failure};
use berm_core::id::RunId;
use berm_protocol::agent::{Exec, MCP_CONFIG, SESSIONS_DIR};
use berm_protocol::masking::Masker;

use super::activity::Busy;
use super::commands::exec_of;
use super::guest::Guest;
use super::{Supervisor, as_failure};
use crate::agent::{Content, Report, content_from};
use crate::recorder::{Recorder, Uploader};

type Secrets = Vec<(String, String)>;

/// All of a Run's output that could be kept.
struct FinalOutput {
    record: Record,
    is_complete: bool,
    /// Set if the disk or the store is to blame for what is missing, and not the limit.
    failure: Option<Failure>,
}

impl Supervisor<'_> {
    pub(super) async fn run_and_save(
        &self,
        guest: &Guest,
        job: &Job,
        id: &RunId,
        script: &Script,
        busy: Option<Busy<'_>>,
    ) -> Result<()> {
        let (exec, prompt, secrets) = self.prepare_run(id, script).await?;
        let mut output = self.recorder(&secrets)?;
        let _live = self.host.visits.publish_output(&self.sandbox.id, id, output.tail()?);

        *self.output.run.lock().await =
            Some(Uploader::new(&self.sandbox.id, id, RecordKind::Output, output.tail()?));

        let base = as_failure(Code::DiffFailed, guest.agent.rebase(guest.machine.filesystem()).await)?;
        let (ended, head, changes) = self
            .saving_output(async {
                let ended = self.execute(guest, job, exec, prompt, |piece| output.push(piece)).await?;
                let head = output.finish();
                let changes = match base {
                    Ok(()) => as_failure(Code::DiffFailed, self.diff(guest, id, &secrets).await)?,
                    Err(failure) => Err(failure),
                };
                Ok((ended, head, changes))
            })
            .await?;
        drop(busy);
        let output = self.final_output(&output, head).await?;
        let diff_failure = match &changes {
            Ok(changes) => changes.patch_error.as_ref().map(|cause| Failure::new(Code::DiffFailed, cause)),
            Err(failure) => Some(failure.clone()),
        };
        let mut execution = Execution { error: ended.error.or(diff_failure).or(output.failure), ..ended };
        let changes = changes.unwrap_or_default();

        let saved = as_failure(Code::CheckpointFailed, self.save(guest).await)?;
        if let Err(failure) = &saved {
            (execution.status, execution.exit_code) = (ExecStatus::Failed, None);
            execution.error = Some(failure.clone());
        }
        let label = Label { run_id: Some(id.clone()), ..Label::new(CheckpointKind::Run) };
        fenced!(self.fenced_db, |db, sandbox| {
            let checkpoint = match &saved {
                Ok(saved) => Some(saved.record(db, sandbox, &label).await?),
                Err(_) => sandboxes::raise_revision(db, sandbox).await.map(|()| None)?,
            };
            runs::save_output(db, id, &output.record, output.is_complete).await?;
            runs::settle(db, job, id, &execution, &changes, checkpoint.as_ref()).await?
        })?;
        self.output.run.lock().await.take();
        saved.map(|saved| saved.committed()).ok();
        Ok(())
    }

    async fn prepare_run(&self, id: &RunId, script: &Script) -> Result<(Exec, Option<Content>, Secrets)> {
        let (key, owner) = (&self.host.key, &self.sandbox.owner_id);
        let (inputs, (mcp, mut secrets)) = fenced!(self.fenced_db, |db, _sandbox| (
            runs::inputs(db, key, id).await?,
            connections::mcp_config(db, key, owner).await?
        ))?;
        let mut exec = exec_of(script, Recorder::INPUT_LIMIT);
        exec.folder = inputs.session.map(|session| format!("{SESSIONS_DIR}/{owner}/{session}"));
        exec.file = Some((MCP_CONFIG.into(), mcp.to_string()));
        exec.env.extend(inputs.secret_env.clone());
        exec.env.extend(exec.folder.clone().map(|folder| ("BERM_SESSION_DIR".into(), folder)));
        exec.env.push(("BERM_MCP_CONFIG".into(), MCP_CONFIG.into()));
        secrets.extend(inputs.secret_env);
        Ok((exec, inputs.prompt.map(content_from), secrets))
    }

    fn recorder(&self, secrets: &Secrets) -> Result<Recorder> {
        Ok(Recorder::new(
            Masker::new(secrets.iter().map(|(name, value)| (name, value))),
            self.host.volumes.scratch_file()?,
        ))
    }

    async fn final_output(&self, recorder: &Recorder, head: Output) -> Result<FinalOutput> {
        if !head.truncated {
            return Ok(FinalOutput { record: Record::in_row(head.bytes), is_complete: true, failure: None });
        }
        let mut uploader = self.output.run.lock().await;
        let uploader = uploader.as_mut().context("no Run is running")?;
        if let Err(error) = uploader.catch_up(&self.host.store).await {
            tracing::warn!("a Run's output was not stored: {error:#}");
        }
        let is_complete = uploader.is_complete() && !recorder.is_cut();
        let is_at_limit = uploader.has_caught_up() && recorder.is_past_limit();
        let failure = Failure::new(Code::DiffFailed, "The whole output could not be stored.");
        let bytes = uploader.record.bytes.max(head.bytes.len() as i64);
        Ok(FinalOutput {
            record: Record { head: head.bytes, bytes, ..uploader.record.clone() },
            is_complete,
            failure: (!is_complete && !is_at_limit).then_some(failure),
        })
    }

    /// A patch that is not whole is dropped, because a part of one would look like all of it.
    async fn diff(&self, guest: &Guest, id: &RunId, secrets: &Secrets) -> Result<Changes> {
        let mut patch = self.recorder(&Secrets::new())?;
        let Report { diff, patch_error } =
            guest.agent.diff(guest.machine.filesystem(), secrets.clone(), |piece| patch.push(piece)).await?;
        let stored = match patch_error {
            Some(cause) => Err(format!("The Run has no patch, because {cause}.")),
            None => self.store_patch(patch, id).await.map_err(|error| {
                tracing::warn!("a Run's patch was not stored: {error:#}");
                "The whole patch could not be stored.".into()
            }),
        };
        Ok(match stored {
            Ok(patch) => Changes { diff: Some(diff), patch, patch_error: None },
            Err(cause) => Changes {
                diff: Some(Diff { truncated: true, ..diff }),
                patch: Record::default(),
                patch_error: Some(Failure::new(Code::DiffFailed, cause).message),
            },
        })
    }

    async fn store_patch(&self, mut patch: Recorder, id: &RunId) -> Result<Record> {
        let head = patch.finish();
        if !head.truncated {
            return Ok(Record::in_row(head.bytes));
        }
        anyhow::ensure!(!patch.is_cut(), "the worker's disk is full, or the guest sent too much");
        let mut uploader = Uploader::new(&self.sandbox.id, id, RecordKind::Patch, patch.tail()?);
        uploader.catch_up(&self.host.store).await?;
        Ok(uploader.record)
    }
}
