//! The commands in the manual's page on backups, as they stand there.

use std::process::Command;

use berm_harness::{
    App, Bucket, Client, Cluster, Dev, Environment, Setup, binary, microvm_driver, refusal_of, run_examples,
    text,
};
use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;

/// Runs one section's commands, with a fleet's variables.
pub fn follow(heading: &str, berm: &Cluster, variables: &[(&str, &str)]) {
    let page = include_str!("../../../docs/operators/backups.md");
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let path = format!("{}:{}", binary().with_file_name("").display(), std::env::var("PATH").unwrap());
    let fleet_command = berm.berm(&[]);
    let fleet_variables = fleet_command.get_envs().filter_map(|(name, value)| Some((name, value?)));
    let mut bash = Command::new("bash");
    bash.envs(fleet_variables).envs(variables.iter().copied());
    bash.env("PATH", path).current_dir(berm.folder());
    run_examples(section, "", &mut bash);
}

/// Processes that start from now on use a new, empty database.
pub fn use_new_database(berm: &mut Cluster) {
    berm.database.sql("CREATE DATABASE fresh");
    berm.set("DATABASE_URL", format!("{}fresh", berm.database.url().strip_suffix("postgres").unwrap()));
}

/// Moves `dev`, whose data is in `folder`, to a new fleet, and deletes the folder. Returns the fleet, and a
/// client of it that has the token of `dev`.
fn move_to_a_fleet(dev: Dev, folder: TempDir, driver: &str, bucket: &Bucket) -> (Cluster, Client) {
    dev.end(Signal::INT);
    // With no workers, the dev install's data stays as it is during the move.
    let mut idle = Dev::command(folder.path(), driver);
    idle.args(["--workers", "0"]);
    let dev = Dev::start(idle, folder.path());

    let mut setup = Setup::new(driver);
    for (name, value) in bucket.variables() {
        setup = setup.variable(name, value);
    }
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
    (berm, client)
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn a_microvm_moves_from_a_dev_install_to_a_fleet_with_its_processes() {
    let bucket = Bucket::start();
    let folder = tempfile::tempdir().unwrap();
    let driver = microvm_driver();
    let dev = Dev::start(Dev::command(folder.path(), &driver), folder.path());
    let environment = dev.environment_with(json!({ "name": "x", "resources": { "memoryMiB": 512 } }));
    let pid = environment.sh("sleep 10000 & echo $!");

    let (_berm, client) = move_to_a_fleet(dev, folder, &driver, &bucket);
    assert_eq!(Environment { client, ..environment }.sh("pgrep -x sleep"), pid);
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn a_dev_install_moves_to_a_fleet_with_all_its_data() {
    let bucket = Bucket::start();
    let folder = tempfile::tempdir().unwrap();
    let dev = Dev::start(Dev::command(folder.path(), "container"), folder.path());
    let app = dev.app();
    let environment = dev.environment();
    app.request("PUT", "/secrets/KEY").json(&json!({ "value": "hush-hush" })).send().expect(200);
    app.sh("echo first >f");
    let commit = app.commit("First");
    app.sh("echo unsaved >f");
    let run = environment.run("echo old >/etc/f");
    environment.sh("echo new >/etc/f");

    let (_berm, client) = move_to_a_fleet(dev, folder, "container", &bucket);
    let app = App { client: client.clone(), ..app };
    let environment = Environment { client, ..environment };
    assert_eq!(app.sh("cat f; echo hush-hush"), "unsaved\n[secret:KEY]");
    app.restore(&commit);
    let child = environment.fork_with(json!({ "name": "x", "snapshotId": run["checkpoint"]["snapshotId"] }));
    let contents = [app.sh("cat f"), environment.sh("cat /etc/f"), child.sh("cat /etc/f")];
    assert_eq!(contents, ["first", "new", "old"]);
}

#[test]
fn a_restored_backup_has_what_was_saved_then_and_runs_no_command_again() {
    let mut berm = Setup::containers().expecting(&["is lost"]).start();
    let environment = berm.environment();
    let copy = format!("file://{}/copy", berm.folder().display());
    environment.sh("echo before >f");
    let running = environment.submit(json!({ "command": "exec sleep 100" }));
    let queued = environment.submit(json!({ "command": "echo after >>f" }));
    berm.await_sleep();
    environment.request("PATCH", "").json(&json!({ "ttlSeconds": 3600 })).send().data(200);
    follow("Backing up", &berm, &[("BACKUP_URL", &copy)]);
    berm.post(&format!("/v1/runs/{}/cancel", text(&running["id"])), json!({})).send().expect(200);
    assert_eq!(environment.settled(&queued)["status"], "completed");
    // Commands that would harm the running fleet are refused.
    for (mistake, cause) in [
        (&["after-restore"][..], "are using this database"),
        (&["adopt-store", "--store-url", &copy], "are using this database"),
        (&["scheduler", "--store-url", &copy], "another copy of the store"),
        (&["copy-store", &copy.replace("/copy", "/store")], "is to be copied"),
    ] {
        assert!(refusal_of(&mut berm.berm(mistake)).contains(cause), "{mistake:?}");
    }
    berm.kill_worker(1);

    // The store cannot be used with an unrelated database.
    berm.database.sql("CREATE DATABASE other");
    let other = berm.database.url().strip_suffix("postgres").unwrap().to_owned() + "other";
    let key = berm.folder().join("other.key");
    let mut stranger = berm.berm(&["migrate", "--database-url", &other]);
    assert!(refusal_of(stranger.env("BERM_MASTER_KEY_FILE", key)).contains("of another database"));

    use_new_database(&mut berm);
    berm.set("STORE_URL", copy);
    let restore_began = chrono::Utc::now();
    follow("Restoring", &berm, &[]);
    let environment = Environment { client: berm.start_api("restored-api"), ..environment };
    let expires_at: chrono::DateTime<chrono::Utc> = text(&environment.read()["expiresAt"]).parse().unwrap();
    assert!(expires_at > restore_began + chrono::TimeDelta::hours(1), "the lifetime did not restart");
    berm.start_scheduler("restored-scheduler");
    berm.start_worker(1);
    // Neither Run had ended at the time of the backup.
    let running = environment.settled(&running);
    let queued = environment.settled(&queued);
    assert_eq!(running["status"], "interrupted");
    assert_eq!(queued["status"], "interrupted");
    assert!(environment.events().contains(&"state_lost:database_restored".into()));
    assert_eq!(environment.sh("cat f"), "before");
}
