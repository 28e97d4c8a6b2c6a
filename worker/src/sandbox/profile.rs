//! How the guests of Apps and Environments differ.

use std::time::SystemTime;

use berm_core::sandboxes::{Profile, Sandbox};
use berm_guest::protocol::{Prepare, User};

/// The clock and the entropy are of this moment, so make it anew for each guest.
pub fn prepare(sandbox: &Sandbox) -> Prepare {
    let profile = sandbox.spec.profile;
    let (id, name, home, workdir) = match profile {
        Profile::App => (1000, "editor", "/home/editor", "/app"),
        Profile::Environment => (0, "root", "/root", "/workspace"),
    };
    Prepare {
        now: SystemTime::now(),
        entropy: rand::random(),
        hostname: sandbox.owner_id.replace('_', "-").to_lowercase(),
        user: User { id, name: name.into(), home: home.into() },
        owner: sandbox.owner_id.clone(),
        workdir: workdir.into(),
        guarded: profile == Profile::App,
        volatile_tmp: profile == Profile::App,
    }
}
