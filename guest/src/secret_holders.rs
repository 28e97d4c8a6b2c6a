//! The commands and processes that were given secrets. While any of them has a process left, the guest's memory
//! must not go to a fork.

use std::fs;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::cgroup::Cgroup;

static HOLDERS: Mutex<Holders> = Mutex::new(Holders { cgroups: Vec::new(), file: None });

struct Holders {
    cgroups: Vec<Cgroup>,
    /// The file that was last written for a command, if that command was given secrets.
    file: Option<String>,
}

pub fn add(cgroup: &Cgroup) {
    remaining().cgroups.push(cgroup.clone());
}

pub fn note_file(path: &str, has_secrets: bool) {
    remaining().file = has_secrets.then(|| path.into());
}

/// Returns whether any holder is left. If none is, this deletes the file that one of them was given.
pub fn any_left() -> bool {
    let mut holders = remaining();
    if holders.cgroups.is_empty()
        && let Some(path) = holders.file.take()
    {
        fs::remove_file(path).ok();
    }
    !holders.cgroups.is_empty()
}

fn remaining() -> MutexGuard<'static, Holders> {
    let mut holders = HOLDERS.lock().unwrap_or_else(PoisonError::into_inner);
    holders.cgroups.retain(Cgroup::is_populated);
    holders
}
