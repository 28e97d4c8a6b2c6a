//! The Environment object, its labels, its policy and its files.

use berm_harness::{Setup, column, text, wait_until};
use serde_json::{Value, json};

use super::start;

fn keys(object: &Value) -> Vec<&str> {
    object.as_object().unwrap().keys().map(String::as_str).collect()
}

/// Whether `object` is null, or has only keys from the space-separated list `allowed`.
fn has_only(object: &Value, allowed: &str) -> bool {
    object.is_null() || keys(object).iter().all(|key| allowed.split(' ').any(|name| name == *key))
}

/// Whether `value` is a word of the space-separated list `choices`.
fn is_one_of(value: &Value, choices: &str) -> bool {
    choices.split(' ').any(|choice| value == choice)
}

fn is_text_or_absent(object: &Value, field: &str) -> bool {
    object.get(field).is_none_or(Value::is_string)
}

/// Requires the fields that clients of the documented object rely on. `platform`, `forkedFrom`,
/// `repository` and `networkPolicy` may have no other fields.
#[track_caller]
pub fn require_shape(environment: &Value) {
    assert!(environment["id"].is_string(), "{environment}");
    assert!(environment["name"].is_string(), "{environment}");
    assert!(is_one_of(&environment["status"], "ready updating error"), "{environment}");

    let platform = &environment["platform"];
    let platform_fields = "initialCheckpointStatus initialCheckpointSnapshotId initialCheckpointError workspaceRevision forkedFrom repository";
    assert!(has_only(platform, platform_fields), "{environment}");
    assert!(is_one_of(&platform["initialCheckpointStatus"], "pending ready failed"), "{environment}");
    assert!(platform["workspaceRevision"].is_i64(), "{environment}");
    assert!(is_text_or_absent(platform, "initialCheckpointSnapshotId"), "{environment}");
    assert!(is_text_or_absent(platform, "initialCheckpointError"), "{environment}");

    if let Some(origin) = platform.get("forkedFrom") {
        assert!(has_only(origin, "environmentId mode snapshotId revision"), "{environment}");
        assert!(is_text_or_absent(origin, "snapshotId"), "{environment}");
        assert!(origin["environmentId"].is_string(), "{environment}");
        assert!(is_one_of(&origin["mode"], "current checkpoint"), "{environment}");
        assert!(origin["revision"].is_i64(), "{environment}");
    }

    if let Some(repository) = platform.get("repository") {
        assert!(has_only(repository, "url ref initialized"), "{environment}");
        assert!(is_text_or_absent(repository, "ref"), "{environment}");
        assert!(repository["url"].is_string(), "{environment}");
        assert!(repository["initialized"].is_boolean(), "{environment}");
    }

    let labels = environment["labels"].as_object().unwrap();
    assert!(labels.values().all(Value::is_string), "{environment}");
    assert!(environment["labelsRevision"].is_u64(), "{environment}");

    let policy = &environment["networkPolicy"];
    assert_eq!(keys(policy), ["mode", "domainExceptions"], "{environment}");
    assert!(is_one_of(&policy["mode"], "allow-all block-all"), "{environment}");
    assert!(policy["domainExceptions"].is_array(), "{environment}");
}

#[test]
fn a_new_environment_is_updating_until_its_initial_checkpoint_is_ready() {
    let mut berm = Setup::containers().workers(0).start();
    let environment = berm.environment();
    let new = environment.read();
    require_shape(&new);
    assert_eq!(new["platform"], json!({ "initialCheckpointStatus": "pending", "workspaceRevision": 0 }));
    assert_eq!(new["networkPolicy"], json!({ "mode": "allow-all", "domainExceptions": [] }));
    assert_eq!(text(&new["status"]), "updating");
    assert_eq!(new["resources"], json!({ "cpus": 1, "memoryMiB": 2048, "diskMiB": 10_240 }));
    environment.post("/forks", json!({ "name": "x" })).fresh_key().send().error(409, "environment_busy");

    berm.start_worker(1);
    wait_until("the checkpoint", || environment.read()["status"] == "ready");
    let ready = environment.read();
    require_shape(&ready);
    assert_eq!(
        ready["platform"]["initialCheckpointSnapshotId"],
        environment.get("/checkpoints").data(200)[0]["id"]
    );
}

#[test]
fn labels_have_limits_a_revision_of_their_own_and_a_filter() {
    let (berm, environment) = start();
    let put = |labels: Value, revision: i64| {
        environment
            .request("PUT", "/labels")
            .json(&json!({ "labels": labels, "labelsRevision": revision }))
            .send()
    };
    let many = |count: i32| {
        let labels = (0..count).map(|number| (format!("k{number}"), json!("")));
        Value::Object(labels.collect())
    };
    let bad = [
        many(33),
        json!({ "-a": "" }),
        json!({ "k".repeat(65): "" }),
        json!({ "prototype": "" }),
        json!({ "a": "é".repeat(257) }),
        json!({ "a": 1 }),
    ];
    for labels in bad {
        put(labels, 0).error(400, "invalid_request");
    }
    put(json!({}), -1).error(400, "invalid_request");
    put(many(32), 0).expect(200);
    put(json!({}), 0).error(409, "revision_conflict");
    let labelled = put(json!({ "team/a.b_c-d": "X=1", "empty": "" }), 1).data(200);
    assert_eq!(labelled["labelsRevision"], 2);
    assert_eq!(labelled["platform"]["workspaceRevision"], 0);

    berm.environment_with(json!({ "name": "other", "labels": { "empty": "" } }));
    let names = |query: &str| column(&berm.get(&format!("/v1/environments?{query}")).data(200), "name");
    assert_eq!(names("label=empty="), ["other", "test"]);
    assert_eq!(names("label=empty=&label=team/a.b_c-d=X=1"), ["test"]);
    assert!(names("label=team/a.b_c-d=x=1").is_empty());
    assert!(names("label=empty=&label=empty=a").is_empty());
    berm.get("/v1/environments?label=empty").error(400, "invalid_request");
}

#[test]
fn a_policy_is_validated_and_normalized_and_never_waits_for_a_run() {
    let (berm, environment) = start();
    let run = environment.submit(json!({ "command": "sleep 100" }));
    let put = |policy: Value| environment.request("PUT", "/network-policy").json(&policy).send();
    let put_exceptions = |domains: Value| put(json!({ "mode": "block-all", "domainExceptions": domains }));
    let stored = put_exceptions(json!(["Example.COM", "example.com", "*.example.org"])).data(200);
    assert_eq!(
        stored["networkPolicy"],
        json!({ "mode": "block-all", "domainExceptions": ["example.com", "*.example.org"] })
    );
    for domain in [
        "",
        "https://example.com",
        "example.com/a",
        "example.com:443",
        "10.0.0.1",
        "::1",
        "*",
        &"a.".repeat(128),
    ] {
        let message = put_exceptions(json!(["ok.example", domain])).error(400, "invalid_request");
        assert!(message.contains("domainExceptions[1]"));
    }
    let numbered = |count: i32| -> Value { (0..count).map(|number| format!("h{number}.example")).collect() };
    put_exceptions(numbered(500)).expect(200);
    put_exceptions(numbered(501)).error(400, "invalid_request");
    put(json!({ "mode": "some", "domainExceptions": [] })).error(400, "invalid_request");
    put(json!({ "mode": "block-all", "domainExceptions": [], "ports": [] })).error(400, "invalid_request");
    berm.post(&format!("/v1/runs/{}/cancel", text(&run["id"])), json!({})).send().expect(200);
}

#[test]
fn files_are_served_as_for_apps_with_no_reserved_names_and_up_to_the_quota() {
    let berm = Setup::containers().start();
    let environment = berm.environment_with(json!({ "name": "x", "resources": { "diskMiB": 64 } }));
    let write = |path: &str, bytes: Vec<u8>| {
        environment.request("PUT", &format!("/files/{path}")).body("application/octet-stream", bytes).send()
    };
    assert_eq!(write(".env", b"A=1\n".into()).data(200), json!({ "path": ".env", "size": 4 }));
    write("dist/large", vec![7; 40 << 20]).expect(200);
    write("more", vec![7; 60 << 20]).error(507, "storage_full");
    assert_eq!(
        environment.get("/files/.env").data(200),
        json!({ "path": ".env", "size": 4, "binary": false, "content": "A=1\n", "lineCount": 1 })
    );
    assert_eq!(
        environment.get("/files?content=a").expect(200),
        json!({ "data": [{ "path": ".env", "size": 4, "matchCount": 1, "matches": [{ "line": 1, "text": "A=1" }] }], "nextCursor": null })
    );
    environment.get("/files/..%2Fetc").error(400, "invalid_path");

    let archive = environment.get("/archive").bytes;
    let other = berm.environment();
    let imported = other.request("PUT", "/archive").body("application/zstd", archive).send().data(200);
    assert_eq!(imported, json!({ "files": 2 }));
    assert_eq!(other.sh("stat -c '%U %s' .env dist/large"), "root 4\nroot 41943040");
    environment.request("DELETE", "/files/.env").send().data(200);
    assert_eq!(environment.read()["platform"]["workspaceRevision"], 3);
}

#[test]
fn a_read_wakes_a_paused_environment_and_a_download_outlasts_the_idle_time() {
    let berm = Setup::containers().set("ENV_IDLE_SECONDS", 1).start();
    let environment = berm.environment();
    environment.sh("head -c 100M /dev/urandom >large");
    environment.await_state("paused");
    let mut download =
        environment.request("GET", "/files/large").header("Accept", "application/octet-stream").stream();
    environment.sh("true");
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert_eq!(environment.read()["runtime"]["state"], "running");
    assert_eq!(std::io::copy(&mut download, &mut std::io::sink()).unwrap(), 100 << 20);
    environment.await_state("paused");
}
