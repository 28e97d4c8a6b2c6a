//! How the guests of Apps, deployments and Environments differ.

use std::time::SystemTime;

use berm_core::sandboxes::Profile;
use berm_guest::protocol::{Prepare, User};

use super::Tenancy;

impl Tenancy<'_> {
    /// The clock and the entropy are of this moment, so make it anew for each guest.
    pub(super) fn prepare(&self) -> Prepare {
        let (sandbox, profile) = (&self.sandbox, self.sandbox.spec.profile);
        let (id, name, home, workdir) = match profile {
            Profile::App | Profile::Production => (1000, "editor", "/home/editor", "/app"),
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
            volatile_tmp: profile != Profile::Environment,
            authority: self.authority.clone(),
        }
    }
}
