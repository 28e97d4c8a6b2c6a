//! schemathesis, on every route of the OpenAPI document.

use berm_harness::{Setup, is_alone, output_of, text, tool};
use serde_json::json;

const CHECKS: &str = "not_a_server_error,status_code_conformance,content_type_conformance,response_headers_conformance,response_schema_conformance";

/// schemathesis makes up registries and repositories, so the test runs where there is only loopback.
#[test]
fn schemathesis_finds_no_server_error_and_no_reply_that_differs_from_the_document() {
    if !is_alone("--net", "ip link set lo up") {
        return;
    }
    let mut berm =
        Setup::containers().set("CAPACITY_MIB", 1 << 30).set("SERVER_SECONDS", 5).workers(2).start();
    berm.stop_worker(2);
    let app = berm.app();
    let environment = berm.environment();
    app.install_mirror("1");
    let run = environment.run("echo x >version");
    let project = berm.post("/v1/projects", json!({ "name": "x" })).send().data(201);
    let token = berm.post("/v1/tokens", json!({ "name": "x" })).send().data(201);
    let credential_body = json!({ "name": "x", "domains": ["a.example"], "headers": { "A": "b" } });
    let credential = environment.post("/egress-credentials", credential_body).send().data(201);
    let server = environment.post("/mcp-servers", json!({ "name": "x", "command": "x" })).send().data(201);

    let process = environment.spawn(json!({ "command": "exit 0" }));
    let batch_body = json!({ "base": environment.id, "tasks": [{ "command": "true" }] });
    let batch = berm.post("/v1/batches", batch_body).fresh_key().send().data(201);

    // Made-up ids would never get past a 404.
    let mut config = format!(
        "[parameters]\n'path.path' = 'version'\n'path.snapshotId' = {}\n'path.credentialId' = {}\n'path.serverId' = {}\n",
        run["checkpoint"]["snapshotId"], credential["id"], server["id"],
    );
    config += &format!("'path.processId' = '{}'\n'path.port' = '80'\n'path.number' = '1'\n", process.id);
    // A short lifetime would delete the Environment under the other routes.
    config += "'body.ttlSeconds' = 86400\n";
    for (resource, id) in [
        ("apps", &*app.id),
        ("batches", text(&batch["id"])),
        ("environments", &environment.id),
        ("runs", text(&run["id"])),
        ("jobs", text(&run["jobId"])),
        ("projects", text(&project["id"])),
        ("tokens", text(&token["id"])),
        ("workers", &berm.worker_id(2)),
    ] {
        config += &format!(
            "[[operations]]\ninclude-path-regex = '^/\\w+/{resource}/'\nparameters = {{ 'path.id' = '{id}' }}\n"
        );
    }
    std::fs::write(berm.folder().join("schemathesis.toml"), config).unwrap();

    let examples = std::env::var("BERM_FUZZ_CASES").unwrap_or("5".into());
    let seed = std::env::var("BERM_FUZZ_SEED").unwrap_or("1".into());
    let document_url = format!("{}/openapi.json", berm.url);
    let authorization = format!("Authorization: Bearer {}", berm.token);
    // The `DELETE` routes come last, because the other routes need the resources.
    for filter in ["--exclude-method", "--include-method"] {
        let mut schemathesis = tool("schemathesis");
        schemathesis.args(["run", &document_url, "-H", &authorization]);
        schemathesis.args([filter, "DELETE", "--checks", CHECKS]);
        schemathesis.args(["--max-examples", &examples, "--seed", &seed]);
        schemathesis.args([
            "--phases=coverage,fuzzing",
            "--suppress-health-check=all",
            "--warnings=off",
            "--request-timeout=150",
        ]);
        output_of(schemathesis.current_dir(berm.folder()));
    }
    // The requests reached real resources: many succeeded, and the App was deleted.
    let successes = berm.process("api").log().matches(r#""status":20"#).count();
    assert!(successes > 300);
    app.get("").error(404, "not_found");
}
