//! Garbage collection, and `berm verify`.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use berm_harness::{Cluster, Environment, Setup, bash, in_parallel, output_of, text, wait_for, wait_until};
use rustix::process::Signal;
use serde_json::json;

use super::{clear_cache, collect, verify};

/// Lists the store's files that are neither an image, a template nor the store's marker.
fn sandbox_data(berm: &Cluster) -> String {
    bash(
        berm.folder().join("store"),
        "find . -type f ! -path './images/*' ! -path './templates/*' ! -name store.json || true",
    )
}

fn delete(environment: &Environment) {
    environment.request("DELETE", "").send().expect(200);
}

/// With no grace, the collector also takes the packs of checkpoints that are under way. Those
/// checkpoints must fail, and all others must stay whole.
#[test]
#[ignore = "slow: ops/test slow runs it"]
fn collection_that_races_with_checkpoints_forks_and_deletes_loses_nothing() {
    let mut berm = Setup::containers().set("GRACE_SECONDS", 0).start();
    let extra_schedulers = ["second", "third"];
    for name in extra_schedulers {
        berm.start_scheduler(name);
    }
    // With no grace period, a collection can refuse any checkpoint, including an Environment's first.
    let initialized_environment = || {
        let environment = berm.environment();
        if environment.run("true")["error"]["code"] == "environment_failed" {
            delete(&environment);
            return None;
        }
        Some(environment)
    };
    // Each round checks the inherited files, rewrites a file, forks and deletes the parent.
    let lineage = || {
        let mut environment = wait_for("an Environment", initialized_environment);
        for round in 0..12 {
            let script = format!(
                "[ ! -e sums ] || sha1sum --quiet -c sums; head -c 1M /dev/urandom >f{}; sha1sum f* >sums",
                round % 3
            );
            let run = wait_for("a checkpoint", || {
                Some(environment.run(&script)).filter(|run| run["error"]["code"] != "checkpoint_failed")
            });
            assert_eq!((text(&run["status"]), text(&run["output"])), ("completed", ""), "{run}");
            let child = environment.fork();
            delete(&environment);
            environment = child;
            clear_cache(&berm, 1);
        }
        environment
    };
    let finished = AtomicUsize::new(0);
    // Thread 0 keeps making a collection due, until the other three threads have each ended a lineage.
    let survivors = in_parallel(4, |number| {
        if number > 0 {
            // A lineage that panics must also count as finished, or thread 0 would never end.
            let survivor = std::panic::catch_unwind(std::panic::AssertUnwindSafe(lineage));
            finished.fetch_add(1, SeqCst);
            return Some(survivor.unwrap());
        }
        while finished.load(SeqCst) < 3 {
            berm.database.sql("UPDATE installation SET collected_at = 'epoch'");
            std::thread::sleep(std::time::Duration::from_millis(200));
        }
        None
    });
    // The lineages wrote 36 files of 1 MiB: three lineages of twelve rounds.
    let large_objects = berm.database.sql("SELECT 1 FROM objects WHERE bytes > 1e6").len();
    assert!(large_objects < 36, "nothing was collected meanwhile");

    for name in extra_schedulers {
        let ended_well = berm.end(name, Signal::TERM);
        assert!(ended_well);
    }
    collect(&berm);
    verify(&berm);
    clear_cache(&berm, 1);
    for environment in survivors.iter().flatten() {
        environment.sh("sha1sum -c sums; seq 100000");
        delete(environment);
    }
    let app = berm.app();
    app.write("f", b"").send().expect(200);
    app.commit("x");
    app.request("DELETE", "").send().expect(200);
    // One collection condemns an object, and a later collection deletes the object.
    wait_until("the store to be empty", || {
        collect(&berm);
        sandbox_data(&berm).is_empty()
    });
}

#[test]
fn garbage_stays_for_the_grace_and_records_for_thirty_days() {
    let berm = Setup::containers().start();
    bash(berm.folder(), "mkdir -p root/bin; cp /bin/busybox root/bin/sh; tar -C root -cf root.tar .");
    output_of(berm.berm(&["image", "import", "small", "root.tar"]).current_dir(berm.folder()));
    let doomed = berm.environment_with(json!({ "name": "x", "image": "small" }));
    let kept = berm.app();
    doomed.sh("echo x >f");
    // Prints how often the command has run. While the key is remembered, a repeat gets the first answer.
    let command = || kept.command("echo x >>n; wc -l <n").key("old").send().expect(200)["output"].take();
    assert_eq!(command(), "1\n");
    berm.request("DELETE", "/v1/images/small").send().expect(200);
    // The other image is the default one.
    let has_image = || berm.folder().join("store/images").read_dir().unwrap().count() == 2;
    // Moves the records' timestamps into the past, and collects.
    let age = |time: &str| {
        let columns = "images.needed_at objects.condemned_at jobs.finished_at idempotency_keys.created_at sandboxes.deleted_at";
        for (table, column) in columns.split(' ').filter_map(|name| name.split_once('.')) {
            berm.database.sql(&format!("UPDATE {table} SET {column} = {column} - interval '{time}'"));
        }
        collect(&berm);
    };
    age("2 days");
    delete(&doomed);
    collect(&berm);
    assert!(has_image() && !sandbox_data(&berm).is_empty());
    age("2 days");
    assert!(!has_image() && sandbox_data(&berm).is_empty());
    assert_eq!(command(), "1\n");

    wait_until("the Environment to be purged", || {
        berm.database.sql("SELECT 1 FROM sandboxes WHERE purging").is_empty()
    });
    age("29 days");
    let counts = "SELECT concat_ws(' ', (SELECT count(*) FROM jobs), (SELECT count(*) FROM idempotency_keys), (SELECT count(*) FROM sandboxes))";
    assert_eq!(berm.database.sql(counts), ["0 0 1"]);
    wait_until("the queue to be cleared", || berm.database.sql("SELECT 1 FROM apalis.jobs").is_empty());
    assert_eq!(command(), "2\n");
}

#[test]
fn verify_names_each_checkpoint_that_cannot_be_restored() {
    let berm = Setup::containers().start();
    let sound = berm.environment();
    let harmed = berm.environment();
    sound.sh("echo x >f");
    let run = harmed.run("head -c 2M /dev/urandom >data");
    let child = harmed.fork();
    verify(&berm);
    // The largest object is the pack that holds `data`.
    let pack = berm.database.sql("SELECT path FROM objects ORDER BY bytes DESC").remove(0);
    for (harm, cause) in [
        ("printf xyz | dd of=$pack bs=1M seek=1 conv=notrunc 2>&1", "is damaged"),
        ("rm $pack", "cannot be read"),
    ] {
        bash(berm.folder().join("store"), &format!("pack={pack}; {harm}"));
        let output = berm.berm(&["verify"]).output().unwrap();
        let report = String::from_utf8(output.stdout).unwrap();
        // Each line has an Environment, a checkpoint and a cause.
        let lines: Vec<Vec<_>> = report.lines().map(|line| line.split('\t').collect()).collect();
        let named_environments: Vec<_> = lines.iter().map(|line| line[0]).collect();
        assert_eq!(named_environments, [&harmed.id, &child.id], "{report}");
        let named_checkpoint = lines[0][1];
        let named_cause = lines[0][2];
        assert!(named_checkpoint == run["checkpoint"]["snapshotId"], "{report}");
        assert!(named_cause.contains(cause), "{report}");
        assert!(!output.status.success());
        assert!(String::from_utf8_lossy(&output.stderr).contains("2 of 5 checkpoints"));
    }
}

#[test]
fn a_collection_covers_the_accounts_with_recent_jobs_and_the_others_take_turns() {
    let berm = Setup::containers().with_small_image().start();
    berm.database.sql(
        "INSERT INTO accounts (id, name) SELECT 'acc_' || lpad(n::text, 24, '0'), n FROM generate_series(1, 120) n",
    );
    berm.database.sql("UPDATE accounts SET collected_at = now() WHERE id NOT LIKE 'acc_0000%'");
    let environment = berm.environment();
    environment.sh("true");
    delete(&environment);
    let never_visited = || berm.database.sql("SELECT 1 FROM accounts WHERE collected_at = 'epoch'").len();

    collect(&berm);
    assert!(berm.database.sql("SELECT 1 FROM objects WHERE condemned_at IS NULL").is_empty());
    // The second of the two collections may still be under way.
    assert!((20..=70).contains(&never_visited()));
    collect(&berm);
    assert_eq!(never_visited(), 0);
}

#[test]
fn a_sandboxs_old_events_are_deleted_except_for_its_newest_hundred() {
    let berm = Setup::containers().with_small_image().start();
    let environment = berm.environment();
    environment.sh("true");
    environment.stop();
    berm.database.sql("DELETE FROM events");
    let add_events = |name: &str, count: u32, days_old: u32| {
        berm.database.sql(&format!(
            "INSERT INTO events (id, sandbox_id, kind, reason, message, created_at)
            SELECT '{name}' || n, id, 'stopped', 'idle', '{name}', now() - interval '{days_old} days'
            FROM sandboxes, generate_series(1, {count}) n"
        ));
    };
    let counts = || berm.database.sql("SELECT message || count(*) FROM events GROUP BY message ORDER BY 1");

    add_events("first", 150, 40);
    collect(&berm);
    assert_eq!(counts(), ["first100"]);
    add_events("second", 30, 35);
    add_events("third", 20, 1);
    collect(&berm);
    assert_eq!(counts(), ["first50", "second30", "third20"]);
}
