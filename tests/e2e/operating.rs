//! The operating commands, logs and metrics.

use berm_harness::{Client, Setup, berm, output_of, refusal_of, text, wait_until};

#[test]
fn each_role_has_its_own_metrics_and_a_request_is_logged_by_its_id() {
    let berm = Setup::containers().set("METRICS_LISTEN", "127.0.0.1:0").start();
    let reply = berm.app().command("true").send();
    berm.environment().sh("touch file");
    for (role, metric) in [
        ("api", r#"berm_http_request_seconds_count{route="/api/apps/{id}/commands",status="200"} 1"#),
        ("worker-1", r#"berm_jobs_total{kind="command",status="succeeded"} 1"#),
        ("worker-1", "berm_checkpoint_bytes_total"),
        ("scheduler", r#"berm_scheduler_passes_total{duty="idle",outcome="done"}"#),
    ] {
        let address = berm.process(role).await_entry("serving metrics")["address"].take();
        let metrics = Client::new(&format!("http://{}", text(&address)), "").get("/metrics").bytes;
        assert!(String::from_utf8_lossy(&metrics).contains(metric), "{role} lacks {metric}");
    }
    berm.get("/metrics").error(404, "not_found");
    let log = berm.process("api").log();
    let request_id = reply.header("request-id");
    assert!(log.lines().any(|line| line.contains(request_id) && line.contains(r#""status":200"#)));
    assert!(!log.contains(&berm.token));
}

#[test]
fn the_api_reuses_its_connections_to_a_worker_and_replaces_them_after_a_restart() {
    let mut berm = Setup::containers().set("METRICS_LISTEN", "127.0.0.1:0").start();
    let app = berm.app();
    app.sh("echo kept >file");
    for _ in 0..2 {
        for _ in 0..50 {
            assert_eq!(app.bytes("file"), b"kept\n");
        }
        let address = berm.worker(1).await_entry("serving metrics")["address"].take();
        let metrics = Client::new(&format!("http://{}", text(&address)), "").get("/metrics").bytes;
        let metrics = String::from_utf8(metrics).unwrap();
        let accepted = metrics.lines().find_map(|line| line.strip_prefix("berm_rpc_connections_total "));
        let accepted: u32 = accepted.unwrap().parse().unwrap();
        // A read can begin before the previous read's connection is back in the pool.
        assert!(accepted <= 10, "{accepted:?}");
        berm.stop_worker(1);
        berm.start_worker(1);
    }
}

#[test]
fn a_revoked_token_is_refused_at_once() {
    let berm = Setup::containers().workers(0).start();
    let stranger = berm.stranger();
    let me = stranger.get("/api/me").expect(200);
    let token_id = text(&me["token_id"]);
    assert!(output_of(&mut berm.berm(&["token", "list"])).contains(token_id));
    output_of(&mut berm.berm(&["token", "revoke", token_id]));
    stranger.get("/api/me").error(401, "unauthenticated");
    let message = refusal_of(&mut berm.berm(&["token", "create", "--account", "nobody"]));
    assert!(message.contains("no account nobody"));
}

#[test]
fn a_role_with_no_postgres_says_so() {
    // The listener is dropped at once, so nothing listens at this address.
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    for role in ["api", "worker", "scheduler", "migrate"] {
        let mut command = berm();
        command.args([role, "--database-url", &format!("postgres://u:hunter2@{closed}/d")]);
        let message = refusal_of(command.env("BERM_LISTEN", "127.0.0.1:0"));
        assert!(message.contains(&format!("cannot connect to Postgres at {closed}")));
        assert!(!message.contains("hunter2"));
    }
}

#[test]
fn a_role_refuses_another_store_a_taken_folder_and_an_old_database() {
    let berm = Setup::containers().start();
    let other = format!("file://{}/other", berm.folder().display());
    assert!(refusal_of(&mut berm.berm(&["worker", "--store-url", &other])).contains("is not the store"));
    let message = refusal_of(berm.berm(&["worker", "--worker-dir"]).arg(berm.worker_folder(1)));
    assert!(message.contains("already using"));
    berm.database.sql("DELETE FROM _sqlx_migrations");
    assert!(refusal_of(&mut berm.berm(&["api"])).contains("run `berm migrate`"));
}

#[test]
fn with_no_image_a_new_sandbox_is_refused_with_the_cure() {
    let berm = Setup::containers().workers(0).start();
    berm.database.sql("DELETE FROM image_names");
    let create = || berm.post("/api/apps", serde_json::json!({ "name": "x" })).send();
    assert!(create().error(503, "execution_unavailable").contains("berm image build"));
    output_of(&mut berm.berm(&["image", "build"]));
    create().expect(200);
}

#[test]
fn the_doctor_reports_each_part_and_the_cure_for_each_fault() {
    let berm = Setup::containers().workers(0).start();
    let report = output_of(&mut berm.berm(&["doctor"]));
    // A finding's line is not indented, and its second word is the topic.
    let findings = report.lines().filter(|line| !line.starts_with(' '));
    let topics: Vec<_> = findings.filter_map(|line| line.split_whitespace().nth(1)).collect();
    assert_eq!(
        topics.join(" "),
        "KVM Landlock cloud-hypervisor QEMU containers cgroups driver cloning master Postgres store"
    );

    berm.database.sql("ALTER DATABASE postgres SET synchronous_commit = off");
    let other = format!("file://{}/other", berm.folder().display());
    let arguments =
        ["doctor", "--store-url", &other, "--driver", "cloud-hypervisor", "--cloud-hypervisor", "/bin/true"];
    let output = berm.berm(&arguments).output().unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(1));
    let faults =
        [("cloud-hypervisor", "is no version"), ("Postgres", "fsync"), ("store", "is not the store")];
    for (topic, cause) in faults {
        let mut lines = report.lines().skip_while(|line| !line.starts_with(&format!("fault  {topic}")));
        let fault_line = lines.next().unwrap_or_default();
        let cure_line = lines.next().unwrap_or_default();
        assert!(fault_line.contains(cause), "{report}");
        assert!(cure_line.contains("Cure: "), "{report}");
    }
}

#[test]
fn each_test_that_the_page_of_guarantees_names_exists() {
    let sources = berm_harness::bash(
        concat!(env!("CARGO_MANIFEST_DIR"), "/.."),
        r"grep -rhoE --include='*.rs' 'fn \w+\(' crates guest tests/e2e worker",
    );
    // A test's name is any text between backticks that has more than three underscores.
    let quoted = include_str!("../../docs/guarantees.md").split('`').skip(1).step_by(2);
    let named: Vec<_> = quoted.filter(|text| text.matches('_').count() > 3).collect();
    assert!(named.len() > 20);
    let missing = named.iter().find(|name| !sources.contains(&format!("fn {name}(")));
    assert_eq!(missing, None);
}

/// Counts the statements that update apalis's tables: one for each heartbeat of a queue, and one for each poll.
const COUNT_QUEUE_STATEMENTS: &str = "
    CREATE TABLE statements (table_name text);
    CREATE FUNCTION count_statement() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO public.statements VALUES (TG_TABLE_NAME); RETURN NULL; END';
    CREATE TRIGGER counted AFTER UPDATE ON apalis.jobs EXECUTE FUNCTION count_statement();
    CREATE TRIGGER counted AFTER UPDATE ON apalis.workers EXECUTE FUNCTION count_statement()";

#[test]
fn neither_requests_nor_other_queues_make_an_empty_queue_poll() {
    let berm = Setup::containers().start();
    let app = berm.app();
    berm.database.sql(COUNT_QUEUE_STATEMENTS);
    let count = |table: &str| -> usize {
        berm.database.sql(&format!("SELECT count(*) FROM statements WHERE table_name = '{table}'"))[0]
            .parse()
            .unwrap()
    };
    wait_until("a few heartbeats", || app.sh("echo busy") == "busy" && count("workers") >= 6);
    let (polls, heartbeats) = (count("jobs"), count("workers"));
    assert!(polls < 10 * heartbeats, "{polls} polls beside {heartbeats} heartbeats");
}
