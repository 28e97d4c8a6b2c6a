//! The commands in the manual's page on backups, as they stand there.

use std::process::Command;

use berm_harness::{App, Bucket, Cluster, Dev, Environment, Setup, binary, refusal_of, run_examples, text};
use rustix::process::Signal;
use serde_json::json;

/// Runs one section's commands, with a fleet's variables.
fn follow(heading: &str, berm: &Cluster, variables: &[(&str, &str)]) {
    let section = include_str!("../../../docs/operators/backups.md")
        .split("\n## ")
        .find(|section| section.starts_with(heading));
    let path = format!("{}:{}", binary().with_file_name("").display(), std::env::var("PATH").unwrap());
    let (fleet, mut bash) = (berm.berm(&[]), Command::new("bash"));
    bash.envs(fleet.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .envs(variables.iter().copied());
    run_examples(section.unwrap(), "", bash.env("PATH", path).current_dir(berm.folder()));
}

/// Processes that start from now on use a new, empty database.
fn use_new_database(berm: &mut Cluster) {
    berm.database.sql("CREATE DATABASE fresh");
    berm.set("DATABASE_URL", format!("{}fresh", berm.database.url().strip_suffix("postgres").unwrap()));
}

#[test]
fn a_dev_install_moves_to_a_fleet_with_all_its_data() {
    let (bucket, folder) = (Bucket::start(), tempfile::tempdir().unwrap());
    let dev = Dev::start(Dev::command(folder.path(), "container"), folder.path());
    let (app, environment) = (dev.app(), dev.environment());
    app.request("PUT", "/secrets/KEY").json(&json!({ "value": "hush-hush" })).send().expect(200);
    app.sh("echo first >f");
    let commit = app.commit("First");
    app.sh("echo unsaved >f");
    let run = environment.run("echo old >/etc/f");
    environment.sh("echo new >/etc/f");
    dev.end(Signal::INT);
    let mut idle = Dev::command(folder.path(), "container");
    idle.args(["--workers", "0"]);
    let dev = Dev::start(idle, folder.path());

    let setup = bucket
        .variables()
        .iter()
        .fold(Setup::containers(), |setup, (name, value)| setup.variable(name, value));
    let mut berm = setup.workers(0).start();
    use_new_database(&mut berm);
    berm.set("STORE_URL", Bucket::URL);
    berm.set("MASTER_KEY_FILE", berm.folder().join("moved.key").display());
    follow("Moving", &berm, &[("DEV", folder.path().to_str().unwrap())]);
    let token = dev.token.clone();
    dev.end(Signal::INT);
    drop(folder);

    let client = berm.start_api("moved-api").with_token(&token);
    berm.start_scheduler("moved-scheduler");
    berm.start_worker(1);
    let (app, environment) = (App { client: client.clone(), ..app }, Environment { client, ..environment });
    assert_eq!(app.sh("cat f; echo hush-hush"), "unsaved\n[secret:KEY]");
    app.restore(&commit);
    let child = environment.fork_with(json!({ "name": "x", "snapshotId": run["checkpoint"]["snapshotId"] }));
    assert_eq!(
        [app.sh("cat f"), environment.sh("cat /etc/f"), child.sh("cat /etc/f")],
        ["first", "new", "old"]
    );
}

#[test]
fn a_restored_backup_has_what_was_saved_then_and_runs_no_command_again() {
    let mut berm = Setup::containers().expecting(&["is lost"]).start();
    let (environment, copy) = (berm.environment(), format!("file://{}/copy", berm.folder().display()));
    environment.sh("echo before >f");
    let [running, queued] =
        ["exec sleep 100", "echo after >>f"].map(|script| environment.submit(json!({ "command": script })));
    super::await_sleep(&berm);
    follow("Backing up", &berm, &[("BACKUP_URL", &copy)]);
    berm.post(&format!("/v1/runs/{}/cancel", text(&running["id"])), json!({})).send().expect(200);
    assert_eq!(environment.settled(&queued)["status"], "completed");
    for (mistake, cause) in [
        (&["after-restore"][..], "are using this database"),
        (&["adopt-store", "--store-url", &copy], "are using this database"),
        (&["scheduler", "--store-url", &copy], "another copy of the store"),
        (&["copy-store", &copy.replace("/copy", "/store")], "is to be copied"),
    ] {
        assert!(refusal_of(&mut berm.berm(mistake)).contains(cause), "{mistake:?}");
    }
    berm.kill_worker(1);

    berm.database.sql("CREATE DATABASE other");
    let (other, key) = (
        berm.database.url().strip_suffix("postgres").unwrap().to_owned() + "other",
        berm.folder().join("other.key"),
    );
    let mut stranger = berm.berm(&["migrate", "--database-url", &other]);
    assert!(refusal_of(stranger.env("BERM_MASTER_KEY_FILE", key)).contains("of another database"));

    use_new_database(&mut berm);
    berm.set("STORE_URL", copy);
    follow("Restoring", &berm, &[]);
    let environment = Environment { client: berm.start_api("restored-api"), ..environment };
    berm.start_scheduler("restored-scheduler");
    berm.start_worker(1);
    assert_eq!([running, queued].map(|run| environment.settled(&run)["status"].take()), ["interrupted"; 2]);
    assert!(environment.events().contains(&"state_lost:database_restored".into()));
    assert_eq!(environment.sh("cat f"), "before");
}
