use berm_harness::{text, wait_until};
use rustix::process::Signal;
use serde_json::json;

use super::setup;

#[test]
fn a_command_is_not_repeated_after_its_worker_is_killed() {
    let mut berm = setup().set("CHECKPOINT_SECONDS", 1).start();
    let app = berm.app();
    let request = || app.command("echo x >> n; head -c 4M /dev/urandom >sign; sleep 100").key("once");
    let job = request().queue();
    // The data in the store shows that the command has written.
    wait_until("a checkpoint", || {
        !berm.database.sql("SELECT 1 FROM objects HAVING sum(bytes) > 4e6").is_empty()
    });
    let guests = berm.guests(1);
    berm.kill_worker(1);
    berm.start_worker(1);

    let retry = request().send();
    assert_eq!(retry.header("job-id"), job);
    let command = retry.expect(200);
    assert_eq!(command["status"], "interrupted");
    assert_eq!(command["exit_code"], json!(null));
    assert_eq!(berm.job(&job)["status"], "interrupted");
    assert_eq!(berm.job(&job)["attempts"], 1);
    assert_eq!(app.sh("cat n; pgrep -x sleep; true"), "x");
    assert_eq!(guests.len(), 1);
    assert!(!guests[0].is_alive());
}

#[test]
fn a_guest_that_dies_is_restarted_and_says_so() {
    let berm = setup().expecting(&["restarting the sandbox"]).start();
    let environment = berm.environment();
    environment.sh("echo saved >file");
    let doomed = environment.submit(json!({ "command": "sleep 100" }));
    let behind = environment.submit(json!({ "command": "touch ran" }));
    wait_until("the Run to start", || berm.job(text(&doomed["jobId"]))["status"] == "running");
    berm.guests(1)[0].signal(Signal::KILL);

    assert_eq!(environment.settled(&doomed)["status"], "interrupted");
    assert_eq!(environment.settled(&behind)["error"]["code"], "state_lost");
    let after = environment.read();
    assert_eq!(after["runtime"]["coldRestarts"], 1);
    assert_eq!(after["platform"]["workspaceRevision"], 2);
    assert!(environment.events().contains(&"state_lost:guest_lost".into()));
    assert_eq!(environment.sh("cat *"), "saved");
}

#[test]
fn guests_carry_on_after_postgres_was_away_for_longer_than_the_lease() {
    let complaints = ["lease has lapsed", "Postgres is away"];
    let mut berm = setup().lease(4).expecting(&complaints).start();
    let app = berm.app();
    let process = app.sh("echo volatile >/tmp/x; sleep 900 & echo $!");
    let job = app.command("sleep 2; echo done").queue();
    wait_until("the command to start", || berm.job(&job)["status"] != "queued");

    berm.database.stop();
    berm.worker(1).await_entry("the lease has lapsed");
    std::thread::sleep(std::time::Duration::from_secs(2));
    berm.database.start();

    assert_eq!(berm.job_ended(&job)["result"]["output"], "done\n");
    assert_eq!(app.sh("cat /tmp/x; pgrep -x sleep"), format!("volatile\n{process}"));
    assert_eq!(app.events(), ["created:request", "starting:request", "running:request"]);
}

#[test]
fn all_output_is_kept_when_the_guest_dies() {
    let berm = setup().expecting(&["restarting the sandbox"]).start();
    let run = berm.environment().submit(json!({ "command": "seq 20000; echo important; sleep 600" }));
    let output = || berm.get(&format!("/v1/runs/{}/output", text(&run["id"]))).bytes;
    wait_until("the output", || output().ends_with(b"important\n"));
    let streamed = output();
    berm.guests(1)[0].signal(Signal::KILL);

    let ended = berm.ended(&format!("/v1/runs/{}", text(&run["id"])));
    assert_eq!(ended["status"], "interrupted");
    assert_eq!(ended["truncated"], true);
    assert_eq!(ended["outputIncomplete"], false);
    assert_eq!(streamed.len(), 108_904);
    assert!(output() == streamed);
    assert!(text(&ended["output"]).as_bytes() == &streamed[..64 << 10]);
}

#[test]
fn a_patch_holds_only_its_own_runs_changes_after_the_worker_has_crashed() {
    let mut berm = setup().start();
    let environment = berm.environment();
    environment.sh("seq 3 | tee edited later other");
    let doomed = environment.submit(
        json!({ "command": "echo 4 | tee -a edited later new; rm other; sync; echo synced; sleep 600" }),
    );
    let output_path = format!("/v1/runs/{}/output", text(&doomed["id"]));
    wait_until("the writes", || berm.get(&output_path).bytes.ends_with(b"synced\n"));
    berm.kill_worker(1);
    berm.start_worker(1);
    environment.settled(&doomed);

    let next = environment.run("echo 5 >>later");
    let reply = berm.get(&format!("/v1/runs/{}/diff", text(&next["id"])));
    let patch = String::from_utf8(reply.bytes).unwrap();
    assert_eq!(next["diff"]["files"], json!([{ "path": "later", "change": "modified" }]));
    assert!(patch.ends_with("@@ -2,3 +2,4 @@\n 2\n 3\n 4\n+5\n"), "{patch}");
}
