//! A scheduler's flags and environment variables.

use std::time::Duration;

use clap::{Args, value_parser};

#[derive(Debug, Clone, Args)]
#[group(id = "scheduler")]
pub struct Settings {
    /// An App with no activity for this long is committed, backed up and stopped, and its production paused
    #[arg(long, env = "BERM_APP_IDLE_SECONDS", default_value_t = 300, value_parser = value_parser!(u32).range(1..))]
    pub app_idle_seconds: u32,

    /// An Environment with no activity for this long is paused
    #[arg(long, env = "BERM_ENV_IDLE_SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    pub env_idle_seconds: u32,

    /// A paused sandbox's memory goes to disk after this long. A container is stopped instead
    #[arg(long, env = "BERM_HIBERNATE_SECONDS", default_value_t = 30)]
    pub hibernate_seconds: u32,

    /// A sandbox whose memory has been on disk for this long is stopped, which frees the space
    #[arg(long, env = "BERM_MEMORY_IMAGE_SECONDS", default_value_t = 604_800, value_parser = value_parser!(u32).range(1..))]
    pub memory_image_seconds: u32,

    /// A job not started within this long fails with `capacity_unavailable`
    #[arg(long, env = "BERM_QUEUE_SECONDS", default_value_t = 86_400, value_parser = value_parser!(u32).range(1..))]
    pub queue_seconds: u32,

    /// A sandbox that has waited this long for a worker gets memory set aside, and one of an account
    /// with more is stopped for it between two jobs. Shorter is fairer, and restarts more sandboxes
    #[arg(long, env = "BERM_TURN_SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    pub turn_seconds: u32,

    /// Time between garbage collections, each of which lists the store and reads every checkpoint's index
    #[arg(long, env = "BERM_GARBAGE_SECONDS", default_value_t = 3600, value_parser = value_parser!(u32).range(1..))]
    pub garbage_seconds: u32,

    /// Garbage stays in the store for at least this long, so that a backup of the database that is no
    /// older can be restored. A checkpoint that takes longer fails
    #[arg(long, env = "BERM_GRACE_SECONDS", default_value_t = 86_400)]
    pub grace_seconds: u32,
}

impl Settings {
    pub(crate) fn turn_duration(&self) -> Duration {
        Duration::from_secs(self.turn_seconds.into())
    }
}
