//! All that a job handler can reach. It has no way to the supervisor's state machine or to other jobs.

use std::fs::File;

use anyhow::Result;
use berm_core::apps::secrets;
use berm_core::db::root_key::SecretValues;
use berm_core::engine::jobs::Job;
use berm_core::engine::sandboxes::{Profile, Sandbox};
use berm_core::workflows::finish;
use berm_core::workflows::outcome::Outcome;
use berm_storage::Object;
use berm_types::failure::{Code, Failure};

use super::kill_switch::KillSwitch;
use super::live_output::LiveOutput;
use super::servers::ServerLog;
use crate::agent::Download;
use crate::checkpoint::Checkpointer;
use crate::fenced_db::FencedDb;
use crate::guest::Guest;
use crate::host::Host;
use crate::launch::Launcher;
use crate::recorder::store_file;

pub struct JobContext<'a> {
    pub host: &'a Host,
    pub db: &'a FencedDb,
    /// The row as it was when this worker took the sandbox. Read only its ids and its spec from here.
    pub sandbox: &'a Sandbox,
    pub guest: &'a Guest,
    pub state: &'a JobState,
    /// Starts a second guest, for a job that must read an older checkpoint.
    pub launcher: &'a Launcher<'a>,
}

/// What the jobs of one sandbox keep between them. It outlives each guest.
pub struct JobState {
    pub kill_switch: KillSwitch,
    pub output: LiveOutput,
    pub server_log: ServerLog,
}

impl JobState {
    pub fn new(sandbox: &Sandbox) -> Self {
        let server_may_run = sandbox.server_host.is_some();
        Self {
            kill_switch: KillSwitch::default(),
            output: LiveOutput::default(),
            server_log: ServerLog::new(server_may_run),
        }
    }
}

impl<'a> JobContext<'a> {
    pub fn checkpointer(&self) -> Checkpointer<'a> {
        Checkpointer { host: self.host, db: self.db, guest: self.guest, account: &self.sandbox.account_id }
    }

    /// Whether the sandbox hibernates when it has to leave its worker, and does not stop.
    pub fn moves_with_memory(&self) -> bool {
        let keeps_processes = matches!(self.sandbox.spec.profile, Profile::Environment | Profile::Production);
        keeps_processes && self.host.driver.platform().is_some()
    }

    /// The Secrets of the sandbox's App, as they are now.
    pub async fn secrets(&self) -> Result<SecretValues> {
        fenced!(self.db, |db, sandbox| secrets::values(db, &self.host.key, sandbox.client_id()).await?)
    }

    pub fn download(&self, max_bytes: u64) -> Result<Download> {
        Ok(Download { file: self.host.volumes.scratch_file()?, max_bytes })
    }

    /// Logs the store's error, which can name the store's paths, and fails with what a client may see.
    pub async fn store_result(&self, object: &Object, result: File) -> Result<()> {
        store_file(&self.host.store, object, result).await.map_err(|error| {
            tracing::warn!("a job's result was not stored: {error:#}");
            Failure::new(Code::StoreUnavailable, "The result could not be written to the store.").into()
        })
    }

    /// Stores a file as the job's upload, and ends the job with that as its result.
    pub async fn succeed_with_upload(&self, job: &Job, result: File) -> Result<()> {
        self.store_result(&Object::upload(&self.sandbox.account_id, &job.id), result).await?;
        fenced!(self.db, |db, _sandbox| finish::succeed(db, job, Outcome::Upload).await?)
    }

    /// Ends a job whose result is the App, deployment or Environment as it is now.
    pub async fn succeed_with_owner(&self, job: &Job) -> Result<()> {
        fenced!(self.db, |db, sandbox| finish::succeed_with_owner(db, sandbox, job).await?)
    }
}
