//! What keeps one account from starving another when no limit is set.

use berm_harness::{Setup, in_parallel, wait_until};
use serde_json::json;

use super::{await_job_field, hold, release};

#[test]
fn an_account_gets_all_the_memory_only_while_it_is_the_only_account() {
    let berm = Setup::containers().set("CAPACITY_MIB", 4096).start();
    let own = [berm.environment(), berm.environment(), berm.environment()];
    for environment in &own {
        environment.sh("true");
    }
    for environment in &own[..2] {
        await_job_field(&berm, &hold(environment), "status", "running");
    }
    let third = own[2].submit(json!({ "command": "true" }));
    await_job_field(&berm, &third, "waitingFor", "worker_memory");
    for environment in &own[..2] {
        release(environment);
        environment.sh("rm go");
    }
    own[2].settled(&third);
    own.iter().for_each(|environment| environment.stop());

    let other = berm.stranger();
    await_job_field(&berm, &hold(&own[0]), "status", "running");
    let second = own[1].submit(json!({ "command": "true" }));
    await_job_field(&berm, &second, "waitingFor", "fair_share");
    assert_eq!(other.environment().sh("echo served"), "served");
    assert_eq!(berm.job(berm_harness::text(&second["jobId"]))["status"], "queued");
    release(&own[0]);
    assert_eq!(own[1].settled(&second)["status"], "completed");
}

#[test]
fn an_account_whose_requests_pile_up_leaves_database_connections_to_others() {
    let berm = Setup::containers().workers(0).start();
    let other = berm.stranger();
    other.get("/api/me").expect(200);
    // Each new Project then holds its connection for 50 ms, and notes how many others do.
    berm.database.sql(
        "CREATE TABLE crowds (size bigint);
        CREATE FUNCTION linger() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM pg_advisory_xact_lock_shared(7);
            INSERT INTO crowds SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND objid = 7;
            PERFORM pg_sleep(0.05);
            RETURN NEW;
        END $$;
        CREATE TRIGGER linger BEFORE INSERT ON projects FOR EACH ROW EXECUTE FUNCTION linger()",
    );
    in_parallel(40, |_| berm.post("/v1/projects", json!({ "name": "x" })).send().expect(201));
    let largest_crowd: u32 = berm.database.sql("SELECT max(size) FROM crowds")[0].parse().unwrap();
    // The pool has 12 connections. A request that holds its slot for over a second lets one more in.
    assert!(largest_crowd <= 6, "{largest_crowd}");
}

#[test]
fn a_job_with_no_worker_says_so() {
    let mut berm = Setup::containers().workers(0).start();
    let job = berm.app().command("true").queue();
    assert_eq!(berm.job(&job)["waitingFor"], "worker");
    berm.start_worker(1);
    wait_until("the job to end", || berm.job(&job)["status"] == "succeeded");
    assert_eq!(berm.job(&job).get("waitingFor"), None);
}
