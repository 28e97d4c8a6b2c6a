//! The store stays small: repacking, compression and the retention of Runs.

use berm_harness::{Cluster, Environment, Setup, bash, output_of, text, wait_until};
use serde_json::json;

use super::backups::{follow, use_new_database};
use super::{clear_cache, collect, verify};

fn folder_bytes(berm: &Cluster, folder: &str) -> f64 {
    let sizes = bash(berm.folder().join("store"), &format!("find {folder} -type f -printf '%s\\n'"));
    sizes.lines().map(|size| size.parse::<f64>().unwrap()).sum()
}

fn end_grace_period(berm: &Cluster) {
    berm.database.sql("UPDATE objects SET condemned_at = condemned_at - interval '2 days'");
    collect(berm);
}

fn churn(environment: &Environment, number: usize) -> serde_json::Value {
    let run = environment.run(&format!(
        "head -c 1M /dev/urandom >/srv/rewritten; head -c 128K /dev/urandom >/srv/added-{number}"
    ));
    assert_eq!(run["exitCode"], 0, "{run}");
    run["checkpoint"]["snapshotId"].clone()
}

const CHECKSUM: &str = "cat /srv/* | sha1sum";

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn after_300_runs_packs_take_at_most_1_3_times_the_live_data() {
    let berm = Setup::containers().start();
    let environment = berm.environment();
    for number in 0..300 {
        churn(&environment, number);
    }
    collect(&berm);
    end_grace_period(&berm);
    // The last 100 checkpoints are kept, each with its own version of the rewritten file. Random bytes do not
    // compress. The filesystem's own blocks are live too, but are not counted here.
    let live_bytes = f64::from((100 << 20) + 300 * (128 << 10));
    let ratio = folder_bytes(&berm, "accounts") / live_bytes;
    println!("Packs take {ratio:.2} times the live data.");
    assert!((1.0..=1.3).contains(&ratio), "{ratio}");
    verify(&berm);
}

#[test]
fn a_repack_frees_space_changes_no_checkpoint_and_keeps_an_earlier_backup_whole() {
    let mut berm = Setup::containers().with_small_image().start();
    let environment = berm.environment();
    environment.sh("mkdir -p /srv");
    let checkpoints: Vec<_> = (0..6).map(|number| churn(&environment, number)).collect();
    let expected = environment.sh(CHECKSUM);
    environment.stop();
    follow("Backing up", &berm, &[("BACKUP_URL", &format!("file://{}/copy", berm.folder().display()))]);

    // Each of these checkpoints has a pack of which only the added file is still needed.
    for id in &checkpoints[..5] {
        environment.request("DELETE", &format!("/checkpoints/{}", text(id))).send().expect(200);
    }
    let counted = || berm.database.sql("SELECT stored_bytes FROM sandboxes")[0].parse::<f64>().unwrap();
    let counted_before = counted();
    collect(&berm);
    assert!(counted() < counted_before / 2.0, "{} of {counted_before}", counted());

    // The backup still has all its checkpoints in the live store.
    berm.database.sql("CREATE DATABASE earlier");
    let earlier = format!("{}earlier", berm.database.url().strip_suffix("postgres").unwrap());
    bash(berm.folder(), &format!("pg_restore --no-owner --dbname='{earlier}' berm.dump"));
    let verify_backup = || berm.berm(&["verify", "--database-url", &earlier]);
    output_of(&mut verify_backup());

    end_grace_period(&berm);
    assert!(!verify_backup().output().unwrap().status.success());
    assert!(folder_bytes(&berm, "accounts") < counted() + 10_000.0);
    verify(&berm);
    clear_cache(&berm, 1);
    assert_eq!(environment.sh(CHECKSUM), expected);
    assert_eq!(environment.fork().sh(CHECKSUM), expected);

    // A backup of the repacked state restores too.
    environment.stop();
    follow("Backing up", &berm, &[("BACKUP_URL", &format!("file://{}/later", berm.folder().display()))]);
    berm.stop_worker(1);
    use_new_database(&mut berm);
    berm.set("STORE_URL", format!("file://{}/later", berm.folder().display()));
    follow("Restoring", &berm, &[]);
}

#[test]
fn the_records_of_runs_are_compressed_counted_and_deleted_after_their_retention() {
    let berm = Setup::containers().set("RUN_RETENTION_DAYS", 7).start();
    let environment = berm.environment();
    let old = environment.run("yes line | head -c 4M | tee file");
    let kept = environment.run("head -c 200K /dev/urandom");
    let path_of = |run: &serde_json::Value| format!("/v1/runs/{}", text(&run["id"]));
    assert_eq!(
        berm.get(&format!("{}/output?offset=3000000", path_of(&old))).bytes.len(),
        (4 << 20) - 3_000_000
    );
    let counted = || berm.database.sql("SELECT run_bytes FROM sandboxes")[0].parse::<f64>().unwrap();
    let counted_before = counted();
    assert_eq!(counted_before, folder_bytes(&berm, "runs"));
    assert!(counted_before < 300_000.0, "{counted_before}");

    berm.database.sql(&format!(
        "UPDATE runs SET finished_at = now() - interval '8 days' WHERE id = '{}'",
        text(&old["id"])
    ));
    wait_until("the Run to be deleted", || berm.get(&path_of(&old)).status == 404);
    assert!(counted() < counted_before);
    assert_eq!(counted(), folder_bytes(&berm, "runs"));
    assert_eq!(berm.get(&format!("{}/output", path_of(&kept))).bytes.len(), 200 << 10);
    let child = environment.fork_with(json!({ "name": "x", "snapshotId": old["checkpoint"]["snapshotId"] }));
    assert_eq!(child.sh("head -1 file"), "line");
}
