//! Runs: the command, then its diff, then a checkpoint, however the first two went.

use anyhow::Result;
use berm_core::checkpoints::{CheckpointKind, Label};
use berm_core::commands::{ExecStatus, Execution};
use berm_core::failure::{Code, Failure};
use berm_core::id::RunId;
use berm_core::jobs::{Job, Script};
use berm_core::runs::{self, Diff, RECORD_LIMIT, Record, RecordKind, Traces};
use berm_core::store::Object;
use berm_core::{connections, sandboxes};
use berm_guest::masking::Masker;
use berm_guest::protocol::{Exec, MCP_CONFIG, SESSIONS_DIR};

use super::activity::Busy;
use super::commands::exec_of;
use super::guest::Guest;
use super::{Tenancy, as_failure};
use crate::agent::{Content, content_from};
use crate::recorder::Recorder;

type Secrets = Vec<(String, String)>;

impl Tenancy<'_> {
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

        let base = as_failure(Code::DiffFailed, guest.agent.rebase(guest.machine.filesystem()).await)?;
        let ended = self.execute(guest, job, exec, prompt, |piece| output.push(piece)).await?;
        let mut execution = Execution { output: output.finish(), ..ended };
        let diff = match base {
            Ok(()) => as_failure(Code::DiffFailed, self.diff(guest, id, &secrets).await)?,
            Err(failure) => Err(failure),
        };
        drop(busy);
        let output = as_failure(Code::DiffFailed, self.keep(output, id, RecordKind::Output).await)?;
        execution.error = execution.error.or(diff.as_ref().err().or(output.as_ref().err()).cloned());
        let (diff, patch) = diff.ok().unzip();
        let output_bytes = output.map_or(execution.output.bytes.len() as i64, |record| record.bytes);
        let traces = Traces { output_bytes, diff, patch: patch.unwrap_or_default() };

        let saved = as_failure(Code::CheckpointFailed, self.save(guest).await)?;
        if let Err(failure) = &saved {
            (execution.status, execution.exit_code) = (ExecStatus::Failed, None);
            execution.error = Some(failure.clone());
        }
        let label = Label { run_id: Some(id.clone()), ..Label::new(CheckpointKind::Run) };
        fenced!(self.ledger, |db, sandbox| {
            let checkpoint = match &saved {
                Ok(saved) => Some(saved.record(db, sandbox, &label).await?),
                Err(_) => sandboxes::raise_revision(db, sandbox).await.map(|()| None)?,
            };
            runs::settle(db, job, id, &execution, &traces, checkpoint.as_ref()).await?
        })?;
        saved.map(|saved| saved.committed()).ok();
        Ok(())
    }

    async fn prepare_run(&self, id: &RunId, script: &Script) -> Result<(Exec, Option<Content>, Secrets)> {
        let (key, owner) = (&self.host.key, &self.sandbox.owner_id);
        let (inputs, (mcp, mut secrets)) = fenced!(self.ledger, |db, _sandbox| (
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

    /// A patch that is too long is dropped whole, because a part of one would not apply.
    async fn diff(&self, guest: &Guest, id: &RunId, secrets: &Secrets) -> Result<(Diff, Record)> {
        let mut patch = self.recorder(&Secrets::new())?;
        let diff =
            guest.agent.diff(guest.machine.filesystem(), secrets.clone(), |piece| patch.push(piece)).await?;
        patch.finish();
        match patch.bytes() < RECORD_LIMIT as u64 {
            true => Ok((diff, self.keep(patch, id, RecordKind::Patch).await?)),
            false => Ok((Diff { truncated: true, ..diff }, Record::default())),
        }
    }

    async fn keep(&self, recorder: Recorder, id: &RunId, kind: RecordKind) -> Result<Record> {
        recorder.keep(&self.host.store, &Object::of_run(&self.sandbox.id, id, kind.into())).await.map_err(
            |error| {
                tracing::warn!("a Run's {kind} was not stored: {error:#}");
                Failure::new(Code::DiffFailed, format!("The whole {kind} could not be stored.")).into()
            },
        )
    }
}
