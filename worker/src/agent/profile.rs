//! How the guests of Apps, deployments, Environments and builds differ.

use std::time::SystemTime;

use berm_core::engine::sandboxes::Profile;
use berm_protocol::agent::{Prepare, TaskLimits, User};
use berm_types::environments::DEFAULT_WORKSPACE;
use berm_types::sandboxes::Resources;

pub fn hostname_of(owner: &str) -> String {
    owner.replace('_', "-").to_lowercase()
}

/// The `Prepare` request for a guest. It holds the current time and fresh entropy, so never reuse it for
/// another guest.
pub fn prepare(profile: Profile, resources: Resources, owner: &str) -> Prepare {
    let (id, name, home, workdir) = match profile {
        Profile::App | Profile::Production => (1000, "editor", "/home/editor", "/app"),
        Profile::Environment => (0, "root", "/root", DEFAULT_WORKSPACE),
        Profile::Build => (0, "root", "/root", "/"),
    };
    Prepare {
        now: SystemTime::now(),
        entropy: rand::random(),
        hostname: hostname_of(owner),
        user: User { id, name: name.into(), home: home.into() },
        cpus: resources.cpus as usize,
        task_limits: TaskLimits::for_memory(resources.memory_mib as usize),
        owner: owner.into(),
        workdir: workdir.into(),
        has_reserved_paths: profile == Profile::App,
        volatile_tmp: matches!(profile, Profile::App | Profile::Production),
        may_run_docker: profile == Profile::Environment,
        is_container: false,
        is_diffed: profile == Profile::Environment,
        is_checkpoint: false,
        ca_certificate: None,
    }
}
