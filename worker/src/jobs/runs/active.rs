//! A Run whose command is under way. At a drain's deadline, the command is parked in its guest, and the worker
//! that resumes the guest takes the Run over.

use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context, Result, ensure};
use berm_core::engine::jobs::Job;
use berm_core::environments::runs::{self, Handover, Record, RecordAddress, RecordKind};
use berm_protocol::agent::{Exec, Exit};
use berm_types::failure::{Code, Failure};
use berm_types::id::RunId;

use super::{Secrets, new_recorder};
use crate::agent::{Content, Interruption};
use crate::errors::{catch_failure, is_fatal};
use crate::jobs::context::JobContext;
use crate::recorder::{Recorder, Uploader};

pub struct ActiveRun<'a> {
    cx: &'a JobContext<'a>,
    id: &'a RunId,
    pub secrets: Secrets,
    pub recorder: Recorder,
    /// Set if the diff base could not be brought up to date before the command.
    pub diff_failure: Option<Failure>,
    is_parked: bool,
    may_move: bool,
}

impl<'a> ActiveRun<'a> {
    pub async fn begin(cx: &'a JobContext<'a>, id: &'a RunId, secrets: Secrets) -> Result<Self> {
        let recorder = new_recorder(cx, &secrets)?;
        start_uploading(cx, id, &recorder, Record::default()).await?;
        let diff_base = cx.guest.agent.update_diff_base(cx.guest.machine.filesystem()).await;
        let diff_failure = catch_failure(Code::DiffFailed, diff_base)?.err();
        Ok(Self {
            cx,
            id,
            secrets,
            recorder,
            diff_failure,
            is_parked: false,
            may_move: cx.moves_with_memory(),
        })
    }

    /// If the Run's output so far cannot be read, this kills the command and fails.
    pub async fn take_over(cx: &'a JobContext<'a>, id: &'a RunId, handover: &Handover) -> Result<Self> {
        let recorder = match restore_recorder(cx, id, handover).await {
            Err(error) if !is_fatal(&error) => {
                // A command is killed when its channel closes.
                drop(cx.guest.agent.continue_command(Default::default(), 0).await?);
                let message = format!("The Run was moved, and its output could not be taken along: {error}.");
                return Err(Failure::new(Code::Interrupted, message).into());
            }
            restored => restored?,
        };
        Ok(Self {
            cx,
            id,
            secrets: handover.secrets.clone(),
            recorder,
            diff_failure: handover.diff_failure.clone(),
            is_parked: true,
            may_move: cx.moves_with_memory() && handover.epoch != cx.db.epoch,
        })
    }

    /// Starts or continues the command. Returns its exit, or `None` once it is parked and its handover is saved.
    pub async fn execute(&mut self, job: &Job, exec: Exec, stdin: Option<Content>) -> Result<Option<Exit>> {
        let JobContext { host, guest, state, .. } = self.cx;
        let Exec { timeout, output_limit, .. } = exec;
        let is_in_session = exec.folder.is_some();
        guest.was_sent_secrets.fetch_or(!self.secrets.is_empty() || is_in_session, SeqCst);
        let mut command = match self.is_parked {
            true => guest.agent.continue_command(timeout, output_limit).await?,
            false => guest.agent.start_command(exec, stdin).await?,
        };
        loop {
            let may_move = self.may_move;
            let interruption = async {
                state.kill_switch.triggered(host, job).await;
                let is_cancelled = state.kill_switch.cause(job).code == Code::Cancelled;
                if may_move && !is_cancelled { Interruption::Park } else { Interruption::Kill }
            };
            let record = |stream, piece: &[u8]| self.recorder.push(stream, piece);
            if let Some(exit) = guest.agent.follow_command(command, interruption, record).await? {
                return Ok(Some(exit));
            }
            match self.save_handover().await {
                Err(error) if !is_fatal(&error) => tracing::warn!("the Run cannot be moved: {error:#}"),
                saved => return saved.map(|()| None),
            }
            self.may_move = false;
            command = guest.agent.continue_command(timeout, output_limit).await?;
        }
    }

    async fn save_handover(&self) -> Result<()> {
        let JobContext { host, db: fenced_db, state, .. } = self.cx;
        let mut uploader = state.output.run.lock().await;
        let uploader = uploader.as_mut().context("no Run is running")?;
        uploader.catch_up(&host.store).await?;
        ensure!(uploader.has_caught_up(), "the output is not all saved");
        let handover = Handover {
            epoch: fenced_db.epoch,
            secrets: self.secrets.clone(),
            recorder: self.recorder.state(),
            diff_failure: self.diff_failure.clone(),
        };
        let is_complete = false;
        fenced!(fenced_db, |db, _sandbox| {
            runs::save_output(db, self.id, &uploader.record, is_complete).await?;
            handover.save(db, &host.key, self.id).await?
        })
    }
}

async fn restore_recorder(cx: &JobContext<'_>, id: &RunId, handover: &Handover) -> Result<Recorder> {
    let record = fenced!(cx.db, |db, _sandbox| runs::output(db, id).await?)?;
    let address = RecordAddress::new(cx.sandbox, id, RecordKind::Output);
    let saved_output = record.clone().read(&cx.host.store, &address, 0).await?;
    let mut recorder = new_recorder(cx, &handover.secrets)?;
    recorder.take_over(&handover.recorder, saved_output, record.stream_switches.clone()).await?;
    start_uploading(cx, id, &recorder, record).await?;
    Ok(recorder)
}

/// `saved` is the part of the output that needs no upload.
async fn start_uploading(cx: &JobContext<'_>, id: &RunId, recorder: &Recorder, saved: Record) -> Result<()> {
    let mut uploader =
        Uploader::new(RecordAddress::new(cx.sandbox, id, RecordKind::Output), recorder.reader()?);
    uploader.record = saved;
    *cx.state.output.run.lock().await = Some(uploader);
    Ok(())
}
