//! Projects and tokens, and that no token reaches past its scope.

use berm_harness::{Client, Setup, column, text};
use serde_json::{Value, json};

/// Creates a token with the fields in `scope`. Returns a client with the token, and the token's id.
fn token(berm: &Client, scope: Value) -> (Client, String) {
    let mut body = scope;
    body["name"] = "scoped".into();
    let created = berm.post("/v1/tokens", body).send().data(201);
    (berm.with_token(text(&created["token"])), text(&created["id"]).into())
}

/// Creates a project, and returns its id.
fn project(berm: &Client) -> String {
    let created = berm.post("/v1/projects", json!({ "name": "p" })).send().data(201);
    text(&created["id"]).into()
}

/// Replaces each known parameter in `route` with its value. A slot is a parameter together with the
/// segment before it, such as `/apps/{id}`.
fn fill_in(route: &str, parameters: &[(&str, String)]) -> String {
    let mut path = route.to_owned();
    for (slot, value) in parameters {
        let prefix = slot.split('{').next().unwrap();
        path = path.replace(*slot, &format!("{}{value}", prefix));
    }
    path
}

/// A client whose token must not reach the resources under test.
struct Outsider {
    client: Client,
    /// Whether the token is limited to a project or an App, and so may create neither.
    is_narrow: bool,
}

#[test]
fn a_projects_token_makes_and_sees_its_own_environments_and_has_its_own_keys() {
    let berm = Setup::containers().start();
    let id = project(&berm);
    let (scoped, token_id) = token(&berm, json!({ "projectId": id }));
    let create =
        |client: &Client| client.post("/v1/environments", json!({ "name": "x" })).key("k").send().data(201);
    let inside = create(&scoped);
    let outside = create(&berm);
    assert_eq!(inside["projectId"], json!(id));
    assert_eq!(outside["projectId"], json!(null));
    for list in [scoped.get("/v1/environments"), berm.get(&format!("/v1/environments?projectId={id}"))] {
        assert_eq!(column(&list.data(200), "id"), [text(&inside["id"])]);
    }
    assert_eq!(scoped.get("/api/me").expect(200)["project_id"], id);

    let path = format!("/v1/projects/{id}");
    assert_eq!(berm.request("PATCH", &path).json(&json!({ "name": "q" })).send().data(200)["name"], "q");
    berm.request("DELETE", &path).send().error(409, "in_use");
    scoped.request("DELETE", &format!("/v1/environments/{}", text(&inside["id"]))).send().expect(200);
    berm.request("DELETE", &path).send().expect(200);
    scoped.get("/api/me").error(401, "unauthenticated");
    berm.get(&format!("/v1/tokens/{token_id}")).error(404, "not_found");
}

#[test]
fn a_tokens_value_is_shown_once_and_an_apps_token_works_until_it_is_revoked() {
    let berm = Setup::containers().start();
    let app = berm.app();
    let create =
        || berm.post("/v1/tokens", json!({ "name": "agent", "appId": app.id })).key("k").send().data(201);
    let first = create();
    let again = create();
    assert_eq!(again["id"], first["id"]);
    assert!(again.get("token").is_none());
    berm.require_nowhere_in_rows(text(&first["token"]));

    let own = berm_harness::App { client: berm.with_token(text(&first["token"])), ..app };
    let command = own.command("true").send();
    assert_eq!(own.client.job(command.header("job-id"))["status"], "succeeded");
    assert_eq!(column(&own.client.get("/api/apps").expect(200)["results"], "id"), [&*own.id]);
    berm.request("DELETE", &format!("/v1/tokens/{}", text(&first["id"]))).send().expect(200);
    own.get("").error(401, "unauthenticated");
}

/// Every route in the OpenAPI document is tried on another's resources, with a request that their
/// owner's token gets through with. A new route fails this test until it is given what it needs.
#[test]
fn no_token_reaches_anything_of_another_account_project_or_app() {
    let berm = Setup::containers().set("EGRESS_ALLOW_PRIVATE", "127.0.0.1").start();
    let project_id = project(&berm);
    let webhook = json!({ "url": "http://127.0.0.1:1/", "eventTypes": ["deployment.failed"] });
    let app = berm.app();
    let environment = berm.environment_with(json!({ "name": "x", "projectId": project_id }));
    let run = environment.run("touch f");
    let commit = app.commit("x");
    app.write("f", b"").send().expect(200);
    app.request("PUT", "/secrets/A").json(&json!({ "value": "hush" })).send().expect(200);
    let credential = json!({ "name": "c", "domains": ["a.example"], "headers": { "A": "b" } });
    let id_of = |request: berm_harness::Request| text(&request.send().data(201)["id"]).to_owned();
    let build =
        berm.post("/v1/builds", json!({ "name": "built", "dockerfile": "FROM default" })).send().data(201);
    berm.job_ended(text(&build["jobId"]));
    let context = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";
    berm.request("PUT", &format!("/v1/build-contexts/{context}")).send().expect(201);
    let batch =
        json!({ "base": environment.id, "recipe": { "collect": ["f"] }, "tasks": [{ "command": "true" }] });
    let batch_id = id_of(berm.post("/v1/batches", batch.clone()).fresh_key());
    assert_eq!(berm.get(&format!("/v1/batches/{batch_id}?wait=60")).data(200)["status"], "finished");
    let parameters = [
        ("/batches/{id}", batch_id),
        ("/builds/{id}", text(&build["id"]).into()),
        ("/webhooks/{id}", id_of(berm.post("/v1/webhooks", webhook.clone()))),
        ("/apps/{id}", app.id.clone()),
        ("/environments/{id}", environment.id.clone()),
        ("/projects/{id}", project_id.clone()),
        ("/runs/{id}", text(&run["id"]).into()),
        ("/jobs/{id}", text(&run["jobId"]).into()),
        ("/tokens/{id}", token(&berm, json!({})).1),
        ("/checkpoints/{snapshotId}", text(&run["checkpoint"]["snapshotId"]).into()),
        ("/egress-credentials/{credentialId}", id_of(environment.post("/egress-credentials", credential))),
        (
            "/mcp-servers/{serverId}",
            id_of(environment.post("/mcp-servers", json!({ "name": "m", "command": "a" }))),
        ),
        ("/processes/{processId}", environment.spawn(json!({ "command": "sleep 1000", "pty": true })).id),
        ("/ports/{port}", "80".into()),
        ("/tasks/{number}", "1".into()),
        ("/files/{path}", "f".into()),
        ("/secrets/{name}", "A".into()),
        ("/images/{name}", "built".into()),
        ("/build-contexts/{sha256}", context.into()),
        ("/workers/{id}", column(&berm.get("/v1/workers").data(200), "id").remove(0)),
    ];
    // The first 13 values are ids, which no reply to an outsider may show.
    let private_ids = &parameters[..13];
    // An account's token may do these, to resources of its own.
    let own_operations = [
        "create_app",
        "create_project",
        "create_build",
        "create_webhook",
        "pull_image",
        "import_image",
        "upload_build_context",
    ];
    let body_of = |operation: &str| match operation {
        "resize_process" => json!({ "cols": 1, "rows": 1 }),
        "run_command" | "create_run" | "spawn_process" => json!({ "command": "true" }),
        "create_commit" => json!({ "message": "x" }),
        "restore_commit" => json!({ "commit_id": commit["id"] }),
        "roll_back" => json!({ "snapshotId": run["checkpoint"]["snapshotId"] }),
        "create_webhook" => webhook.clone(),
        "create_batch" => batch.clone(),
        "add_tasks" => json!({ "tasks": batch["tasks"] }),
        "edit_app_file" | "edit_environment_file" => json!({ "old": "a", "new": "b" }),
        "put_secret" => json!({ "value": "x" }),
        "write_app_file" | "write_environment_file" => json!({ "content": "" }),
        "replace_labels" => json!({ "labels": {}, "labelsRevision": 0 }),
        "replace_network_policy" => json!({ "mode": "block-all" }),
        "create_environment" => json!({ "name": "x", "projectId": project_id }),
        "create_token" => json!({ "name": "x", "appId": app.id }),
        "pull_image" => json!({ "name": "x", "reference": "127.0.0.1:1/x" }),
        "create_build" => json!({ "name": "x", "dockerfile": "FROM default" }),
        "fork_environment" | "rename_project" | "create_app" | "create_project" => json!({ "name": "x" }),
        _ => json!({}),
    };

    let (other_project, _) = token(&berm, json!({ "projectId": project(&berm) }));
    let (other_app, _) = token(&berm, json!({ "appId": berm.app().id }));
    let outsiders = [
        Outsider { client: berm.stranger(), is_narrow: false },
        Outsider { client: other_project, is_narrow: true },
        Outsider { client: other_app, is_narrow: true },
    ];
    let document = berm.get("/openapi.json").expect(200);
    let mut tried = 0;
    let jobs_before = berm.database.sql("SELECT count(*) FROM jobs");
    for (route, item) in document["paths"].as_object().unwrap() {
        let is_api_route = route.starts_with("/api") || route.starts_with("/v1");
        if !is_api_route {
            continue;
        }
        let mut path = fill_in(route, &parameters);
        if route == "/v1/environments/{id}/diff" {
            path += &format!("?from={}", text(&run["checkpoint"]["snapshotId"]));
        }
        assert!(!path.contains('{'), "{route} has a parameter that this test does not know");
        for (method, operation) in item.as_object().unwrap() {
            let name = text(&operation["operationId"]);
            for outsider in &outsiders {
                // A token for a Project or an App sees the images of its own account.
                let sees_images = outsider.is_narrow && ["list_images", "get_image"].contains(&name);
                if sees_images || (!outsider.is_narrow && own_operations.contains(&name)) {
                    continue;
                }
                let request = outsider.client.request(&method.to_uppercase(), &path);
                let reply = request.fresh_key().json(&body_of(name)).send();
                let shown = String::from_utf8_lossy(&reply.bytes);
                let is_list = method == "get" && !route.contains('{');
                let is_harmless = reply.status == 404 || (is_list && reply.status == 200);
                assert!(is_harmless, "{name}: {} {shown}", reply.status);
                assert!(private_ids.iter().all(|(_, id)| !shown.contains(id)), "{name}: {shown}");
                tried += 1;
            }
            if method == "get" {
                // The owner reaches the same path. A WebSocket's route gets 400, as the request is no upgrade.
                let owners_status = if ["open_terminal", "open_tunnel"].contains(&name) { 400 } else { 200 };
                assert_eq!(berm.get(&path).status, owners_status, "{name}");
            }
        }
    }
    assert!(tried > 200, "{tried}");
    assert_eq!(
        berm.database.sql("SELECT count(*) FROM jobs WHERE kind NOT IN ('start', 'diff')"),
        jobs_before
    );
}
