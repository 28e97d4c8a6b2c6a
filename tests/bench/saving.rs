//! Runs and checkpoints of the workspace, beside restic and as an Environment grows old.

use std::fs;

use berm_harness::{Environment, bash};
use serde_json::json;

use crate::figures::{in_turns, milliseconds, print_as_long, print_sooner};
use crate::runc::Runc;
use crate::workspace::{CHANGE, Workspace, change_one_file};

const EARLIER_CHECKPOINTS: usize = 1000;
/// How each of eight files, anywhere in the workspace, is changed before each of those.
const EDITS: [(&str, &str); 2] = [("overwrite", "echo $RANDOM 1<>"), ("replace", "sed -i 1i$RANDOM ")];

fn random_mib() -> Vec<u8> {
    rand::random_iter().take(1 << 20).collect()
}

/// Of 1 MiB that does not compress. The write is not timed.
pub fn checkpoint(workspace: &Workspace, environment: &Environment) -> f64 {
    environment
        .request("PUT", "/files/data")
        .body("application/octet-stream", random_mib())
        .send()
        .expect(200);
    let time = milliseconds(|| environment.post("/checkpoints", json!({})).send().data(201));
    workspace.settle();
    time
}

pub fn runs(workspace: &mut Workspace) {
    let (environment, runc) = (workspace.source.fork(), Runc::start(&workspace.tree()));
    let ours = || {
        let time = milliseconds(|| change_one_file(&environment));
        environment.await_state("paused");
        workspace.settle();
        time
    };
    let theirs = || milliseconds(|| (runc.sh(CHANGE), workspace.restic_backup()));
    print_sooner("a Run on a paused Environment", "runc exec and restic", &in_turns(9, [&ours, &theirs]));
    workspace.delete(&[environment]);
}

pub fn checkpoints(workspace: &mut Workspace) {
    let (environment, most) = (workspace.source.fork(), std::cell::Cell::new(0));
    let stored = || bash(workspace.berm.folder(), "du -sb store | cut -f1").parse::<u64>().unwrap();
    let ours = || {
        let (before, time) = (stored(), checkpoint(workspace, &environment));
        most.set(most.get().max(stored() - before));
        time
    };
    let theirs = || {
        fs::write(workspace.tree().join("data"), random_mib()).unwrap();
        milliseconds(|| workspace.restic_backup())
    };
    print_sooner("a checkpoint of 1 MiB", "restic", &in_turns(9, [&ours, &theirs]));
    println!("  it stores at most {:.1} MiB", most.get() as f64 / f64::from(1 << 20));
    workspace.delete(&[environment]);
}

pub fn aging(workspace: &mut Workspace) {
    for (verb, edit) in EDITS {
        let script =
            format!("for n in {{1..8}}; do {edit}$((RANDOM % 30))/$((RANDOM % 100))/$((RANDOM % 10)); done");
        let old = workspace.source.fork();
        let time = milliseconds(|| (0..EARLIER_CHECKPOINTS).for_each(|_| drop(old.sh(&script))));
        println!(
            "  {EARLIER_CHECKPOINTS} Runs that {verb} scattered files took {:.0} ms each",
            time / EARLIER_CHECKPOINTS as f64
        );
        let new = workspace.source.fork();
        print_as_long(
            "a checkpoint after those",
            "when new",
            &in_turns(49, [&|| checkpoint(workspace, &old), &|| checkpoint(workspace, &new)]),
        );
        workspace.delete(&[old, new]);
    }
}
