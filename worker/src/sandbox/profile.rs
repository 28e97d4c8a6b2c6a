//! How the guests of Apps and Environments differ.

use std::time::SystemTime;

use berm_core::sandboxes::{Profile, Sandbox};
use berm_guest::protocol::{Prepare, User};

pub fn workdir(profile: Profile) -> &'static str {
    match profile {
        Profile::App => "/app",
        Profile::Environment => "/workspace",
    }
}

/// The clock and the entropy are of this moment, so make it anew for each guest.
pub fn prepare(sandbox: &Sandbox) -> Prepare {
    let profile = sandbox.spec.profile;
    let (id, name, home) = match profile {
        Profile::App => (1000, "editor", "/home/editor"),
        Profile::Environment => (0, "root", "/root"),
    };
    Prepare {
        now: SystemTime::now(),
        entropy: rand::random(),
        hostname: sandbox.owner_id.replace('_', "-").to_lowercase(),
        user: User { id, name: name.into(), home: home.into() },
        workdir: workdir(profile).into(),
        git: profile == Profile::App,
        volatile_tmp: profile == Profile::App,
    }
}
