//! A scheduler's flags and environment variables.

use std::time::Duration;

use clap::{Args, value_parser};

#[derive(Debug, Clone, Args)]
#[group(id = "scheduler")]
pub struct Settings {
    /// Commit, back up and stop an App that has been idle for this long. An App's production is paused after
    /// the same idle time
    #[arg(long, env = "BERM_APP_IDLE_SECONDS", default_value_t = 300, value_parser = value_parser!(u32).range(1..))]
    pub app_idle_seconds: u32,

    /// Pause an Environment that has been idle for this long
    #[arg(long, env = "BERM_ENV_IDLE_SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    pub env_idle_seconds: u32,

    /// Hibernate a sandbox that has been paused for this long, by storing its memory. A container is
    /// stopped instead, unless it is an Environment that has processes
    #[arg(long, env = "BERM_HIBERNATE_SECONDS", default_value_t = 30)]
    pub hibernate_seconds: u32,

    /// Stop a sandbox that has hibernated for this long, to free the space that its memory takes. A
    /// container that has paused with processes is stopped after the same time
    #[arg(long, env = "BERM_MEMORY_IMAGE_SECONDS", default_value_t = 604_800, value_parser = value_parser!(u32).range(1..))]
    pub memory_image_seconds: u32,

    /// A job that has not started within this time fails with `capacity_unavailable`
    #[arg(long, env = "BERM_QUEUE_SECONDS", default_value_t = 86_400, value_parser = value_parser!(u32).range(1..))]
    pub queue_seconds: u32,

    /// How long a sandbox waits for a worker before berm sets memory aside for the sandbox. To make room,
    /// berm stops a sandbox of an account that holds more memory, between two of that sandbox's jobs. A
    /// shorter wait is fairer, but restarts more sandboxes
    #[arg(long, env = "BERM_TURN_SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    pub turn_seconds: u32,

    /// The time between garbage collections. Each collection lists the store and reads every checkpoint's
    /// index
    #[arg(long, env = "BERM_GARBAGE_SECONDS", default_value_t = 3600, value_parser = value_parser!(u32).range(1..))]
    pub garbage_seconds: u32,

    /// The minimum time that unneeded data stays in the store. A database backup can be restored until the
    /// backup is this old. A checkpoint that takes longer than this to save fails
    #[arg(long, env = "BERM_GRACE_SECONDS", default_value_t = 86_400)]
    pub grace_seconds: u32,

    /// Delete each Run, with its output and its patch, this many days after it has ended [default: a Run is
    /// kept for as long as its Environment]
    #[arg(long, env = "BERM_RUN_RETENTION_DAYS", value_parser = value_parser!(u32).range(1..=36_500))]
    pub run_retention_days: Option<u32>,

    /// How long the entries of the audit log are kept
    #[arg(long, env = "BERM_AUDIT_RETENTION_DAYS", default_value_t = 400, value_parser = value_parser!(u32).range(1..=36_500))]
    pub audit_retention_days: u32,
}

impl Settings {
    pub(crate) fn turn_duration(&self) -> Duration {
        Duration::from_secs(self.turn_seconds.into())
    }
}
