//! Handles Ctrl-C while the client submits a job or waits for it.

use std::time::Duration;

use anyhow::{Result, bail};
use berm_types::id::JobId;
use tokio_util::sync::CancellationToken;

use super::api::Api;
use super::jobs;
use super::printing::note;
use super::waiting::{self, Subject};
use crate::signals::{on_interrupt, on_signal};

/// How long a submission may still take after Ctrl-C.
const SUBMIT_GRACE: Duration = Duration::from_secs(5);

/// Install this before submitting a job, so that Ctrl-C never leaves a job running unnoticed.
pub struct InterruptHandler {
    interrupted: CancellationToken,
}

impl InterruptHandler {
    pub fn install() -> Result<Self> {
        Ok(Self { interrupted: on_signal()? })
    }

    /// For a job that should go on when the user's terminal hangs up.
    pub fn install_without_hangup() -> Result<Self> {
        Ok(Self { interrupted: on_interrupt()? })
    }

    /// Awaits `submission`, even for a short time after Ctrl-C, because cancelling the job takes its id.
    pub async fn submit<T>(&self, submission: impl Future<Output = Result<T>>) -> Result<T> {
        let grace_expired = async {
            self.interrupted.cancelled().await;
            tokio::time::sleep(SUBMIT_GRACE).await;
        };
        tokio::select! {
            reply = submission => reply,
            () = grace_expired => bail!("interrupted before berm answered; `berm job list` shows whether it took the request"),
        }
    }

    /// Awaits `completion`, and says why if the job has to wait. The first signal cancels the job and keeps
    /// waiting for the job to finish. A second signal stops the wait.
    pub async fn wait_or_cancel<T>(
        &self,
        api: &Api,
        job: &JobId,
        completion: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let handle_signals = async {
            self.interrupted.cancelled().await;
            let second_signal = on_signal()?;
            note("berm: cancelling; press Ctrl-C again to leave without waiting");
            second_signal.run_until_cancelled(jobs::cancel(api, job)).await.transpose()?;
            second_signal.cancelled().await;
            bail!("left before the end of {job}; see `berm job show {job}`")
        };
        tokio::select! {
            result = completion => result,
            result = handle_signals => result,
            never = waiting::explain(api, Subject::Job(job.clone())) => never,
        }
    }
}
