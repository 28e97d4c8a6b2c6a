//! schemathesis, on every route of the OpenAPI document.

use berm_harness::{Setup, is_alone, output_of, text, tool};
use serde_json::json;

const CHECKS: &str = "not_a_server_error,status_code_conformance,content_type_conformance,response_headers_conformance,response_schema_conformance";

/// It makes up registries and repositories, so it runs where there is only loopback.
#[test]
fn schemathesis_finds_no_server_error_and_no_reply_that_differs_from_the_document() {
    if !is_alone("--net", "ip link set lo up") {
        return;
    }
    let mut berm =
        Setup::containers().set("CAPACITY_MIB", 1 << 30).set("SERVER_SECONDS", 5).workers(2).start();
    berm.stop_worker(2);
    let (app, environment) = (berm.app(), berm.environment());
    app.install_mirror("1");
    let (run, project) = (
        environment.run("echo x >version"),
        berm.post("/v1/projects", json!({ "name": "x" })).send().data(201),
    );
    let token = berm.post("/v1/tokens", json!({ "name": "x" })).send().data(201);
    let credential = environment.post(
        "/egress-credentials",
        json!({ "name": "x", "domains": ["a.example"], "headers": { "A": "b" } }),
    );
    let server = environment.post("/mcp-servers", json!({ "name": "x", "command": "x" }));

    // Made-up ids would never get past a 404.
    let mut config = format!(
        "[parameters]\n'path.path' = 'version'\n'path.snapshotId' = {}\n'path.credentialId' = {}\n'path.serverId' = {}\n",
        run["checkpoint"]["snapshotId"],
        credential.send().data(201)["id"],
        server.send().data(201)["id"],
    );
    for (resource, id) in [
        ("apps", &*app.id),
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
    // What ends a resource comes last.
    for filter in ["--exclude-method", "--include-method"] {
        let mut schemathesis = tool("schemathesis");
        schemathesis.args([
            "run",
            &format!("{}/openapi.json", berm.url),
            "-H",
            &format!("Authorization: Bearer {}", berm.token),
        ]);
        schemathesis.args([
            filter,
            "DELETE",
            "--checks",
            CHECKS,
            "--max-examples",
            &examples,
            "--seed",
            &seed,
        ]);
        schemathesis.args([
            "--phases=coverage,fuzzing",
            "--suppress-health-check=all",
            "--warnings=off",
            "--request-timeout=150",
        ]);
        output_of(schemathesis.current_dir(berm.folder()));
    }
    assert!(berm.process("api").log().matches(r#""status":20"#).count() > 300);
    app.get("").error(404, "not_found");
}
