//! Projects and tokens, and that no token reaches past its scope.

use berm_harness::{Client, Setup, column, text};
use serde_json::{Value, json};

fn token(berm: &Client, scope: Value) -> (Client, String) {
    let mut body = scope;
    body["name"] = "scoped".into();
    let created = berm.post("/v1/tokens", body).send().data(201);
    (berm.with_token(text(&created["token"])), text(&created["id"]).into())
}

fn project(berm: &Client) -> String {
    text(&berm.post("/v1/projects", json!({ "name": "p" })).send().data(201)["id"]).into()
}

#[test]
fn a_projects_token_makes_and_sees_its_own_environments_and_has_its_own_keys() {
    let berm = Setup::containers().start();
    let id = project(&berm);
    let (scoped, token_id) = token(&berm, json!({ "projectId": id }));
    let create =
        |client: &Client| client.post("/v1/environments", json!({ "name": "x" })).key("k").send().data(201);
    let (inside, outside) = (create(&scoped), create(&berm));
    assert_eq!((&inside["projectId"], &outside["projectId"]), (&json!(id), &json!(null)));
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
    let (first, again) = (create(), create());
    assert!(again["id"] == first["id"] && again.get("token").is_none());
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
    let berm = Setup::containers().start();
    let project_id = project(&berm);
    let (app, environment) =
        (berm.app(), berm.environment_with(json!({ "name": "x", "projectId": project_id })));
    let (run, commit) = (environment.run("touch f"), app.commit("x"));
    app.write("f", b"").send().expect(200);
    app.request("PUT", "/secrets/A").json(&json!({ "value": "hush" })).send().expect(200);
    let credential = json!({ "name": "c", "domains": ["a.example"], "headers": { "A": "b" } });
    let id_of = |request: berm_harness::Request| text(&request.send().data(201)["id"]).to_owned();
    let parameters = [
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
        ("/files/{path}", "f".into()),
        ("/secrets/{name}", "A".into()),
        ("/images/{name}", "default".into()),
        ("/workers/{id}", column(&berm.get("/v1/workers").data(200), "id").remove(0)),
    ];
    let body_of = |operation: &str| match operation {
        "run_command" | "create_run" => json!({ "command": "true" }),
        "create_commit" => json!({ "message": "x" }),
        "restore_commit" => json!({ "commit_id": commit["id"] }),
        "roll_back" => json!({ "snapshotId": run["checkpoint"]["snapshotId"] }),
        "put_secret" => json!({ "value": "x" }),
        "write_app_file" | "write_environment_file" => json!({ "content": "" }),
        "replace_labels" => json!({ "labels": {}, "labelsRevision": 0 }),
        "replace_network_policy" => json!({ "mode": "block-all" }),
        "create_environment" => json!({ "name": "x", "projectId": project_id }),
        "create_token" => json!({ "name": "x", "appId": app.id }),
        "pull_image" => json!({ "name": "x", "reference": "127.0.0.1:1/x" }),
        "fork_environment" | "rename_project" | "create_app" | "create_project" => json!({ "name": "x" }),
        _ => json!({}),
    };

    let narrow = [
        token(&berm, json!({ "projectId": project(&berm) })).0,
        token(&berm, json!({ "appId": berm.app().id })).0,
    ];
    let outsiders = [(&berm.stranger(), false), (&narrow[0], true), (&narrow[1], true)];
    let (document, mut tried) = (berm.get("/openapi.json").expect(200), 0);
    let jobs = berm.database.sql("SELECT count(*) FROM jobs");
    for (route, item) in document["paths"]
        .as_object()
        .unwrap()
        .iter()
        .filter(|(route, _)| route.starts_with("/api") || route.starts_with("/v1"))
    {
        let fill = |path: String, (slot, value): &(&str, String)| {
            path.replace(slot, &format!("{}{value}", slot.split('{').next().unwrap()))
        };
        let path = parameters.iter().fold(route.clone(), fill);
        assert!(!path.contains('{'), "{route} has a parameter that this test does not know");
        for (method, operation) in item.as_object().unwrap() {
            let name = text(&operation["operationId"]);
            for (outsider, is_narrow) in outsiders {
                let reply =
                    outsider.request(&method.to_uppercase(), &path).fresh_key().json(&body_of(name)).send();
                let shown = String::from_utf8_lossy(&reply.bytes);
                let is_own = !is_narrow && ["create_app", "create_project"].contains(&name);
                let is_list = method == "get" && (!route.contains('{') || name == "get_image");
                assert!(
                    reply.status == 404 || is_own || (is_list && reply.status == 200),
                    "{name}: {} {shown}",
                    reply.status
                );
                assert!(parameters[..9].iter().all(|(_, id)| !shown.contains(id)), "{name}: {shown}");
                tried += 1;
            }
            if method == "get" {
                assert_eq!(berm.get(&path).status, if name == "open_terminal" { 400 } else { 200 }, "{name}");
            }
        }
    }
    assert!(tried > 200, "{tried}");
    assert_eq!(berm.database.sql("SELECT count(*) FROM jobs WHERE kind <> 'start'"), jobs);
}
