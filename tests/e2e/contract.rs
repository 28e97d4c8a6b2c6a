//! What all routes share: tokens, envelopes, refusals and the OpenAPI document.

use berm_harness::{Setup, column, text};
use serde_json::{Value, json};

#[test]
fn every_error_has_its_surfaces_envelope_and_the_requests_id() {
    let berm = Setup::containers().workers(0).start();
    for (root, id_field) in [("/api/apps", "request_id"), ("/v1/environments", "requestId")] {
        let post = |media_type, body: String| berm.request("POST", root).body(media_type, body).send();
        for (reply, status, code) in [
            (berm.with_token("").get(root), 401, "unauthenticated"),
            (berm.with_token("berm_wrong").get(&format!("{root}/x")), 401, "unauthenticated"),
            (berm.get(&format!("{root}/x")), 404, "not_found"),
            (berm.get(&format!("{root}/%ff")), 404, "not_found"),
            (berm.get(&format!("{root}/x/y/z")), 404, "not_found"),
            (berm.request("PUT", root).send(), 405, "method_not_allowed"),
            (berm.get(&format!("{root}?limit=0")), 400, "invalid_request"),
            (post("application/json", "{".into()), 400, "invalid_request"),
            (post("application/json", "[".repeat(100_000)), 400, "invalid_request"),
            (post("text/plain", "{}".into()), 415, "unsupported_media_type"),
            (post("application/json", " ".repeat((2 << 20) + 1)), 413, "payload_too_large"),
        ] {
            reply.error(status, code);
            let fields: Vec<_> = reply.body["error"].as_object().unwrap().keys().collect();
            assert_eq!(fields, ["code", "message", id_field]);
            assert_eq!(reply.body["error"][id_field], reply.header("request-id"));
        }
    }
}

#[test]
fn a_bad_or_unknown_field_is_named() {
    let berm = Setup::containers().workers(0).start();
    let commands = format!("{}/commands", berm.app().path);
    for (path, body, field) in [
        ("/api/apps", json!({}), "name"),
        ("/api/apps", json!({ "name": " \t" }), "name"),
        ("/api/apps", json!({ "name": "é".repeat(101) }), "name"),
        ("/api/apps", json!({ "name": "a\0" }), "name"),
        ("/api/apps", json!({ "name": "a", "colour": 1 }), "colour"),
        ("/api/apps", json!({ "name": "a", "slug": "Not a slug" }), "slug"),
        (&commands, json!({ "command": "x".repeat(8193) }), "command"),
        (&commands, json!({ "command": "x", "timeout_seconds": 121 }), "timeout_seconds"),
        (&commands, json!({ "command": "x", "timeout_seconds": "5" }), "timeout_seconds"),
        ("/v1/environments", json!({ "name": "a", "resources": { "cpus": 0 } }), "resources.cpus"),
        ("/v1/environments", json!({ "name": "a", "image": "nothing" }), "image"),
    ] {
        let message = berm.post(path, body).send().error(400, "invalid_request");
        assert!(message.contains(&format!("`{field}`")), "{message}");
    }
    let name = "😀".repeat(100);
    assert_eq!(berm.post("/api/apps", json!({ "name": name })).send().expect(200)["name"], name);
}

#[test]
fn an_account_sees_nothing_of_another_and_no_token_is_stored() {
    let berm = Setup::containers().start();
    let (app, environment, stranger) = (berm.app(), berm.environment(), berm.stranger());
    let run = environment.run("true");
    let (job, run) = (format!("/v1/jobs/{}", text(&run["jobId"])), format!("/v1/runs/{}", text(&run["id"])));
    for path in [&app.path, &environment.path, &job, &run, "/v1/workers"] {
        berm.get(path).expect(200);
        stranger.get(path).error(404, "not_found");
    }
    stranger
        .post(&format!("{}/commands", app.path), json!({ "command": "true" }))
        .send()
        .error(404, "not_found");
    stranger.request("DELETE", &environment.path).send().error(404, "not_found");
    assert_eq!(stranger.get("/v1/jobs").data(200), json!([]));
    assert!(!berm.database.sql("SELECT tokens::text FROM tokens").concat().contains(&berm.token[5..]));
}

#[test]
fn apps_are_listed_in_pages_and_slugs_are_unique() {
    let berm = Setup::containers().workers(0).start();
    for name in ["My App", "my app", "Other"] {
        berm.app_with(json!({ "name": name }));
    }
    berm.post("/api/apps", json!({ "name": "x", "slug": "my-app" })).send().error(409, "slug_unavailable");
    let first = berm.get("/api/apps?limit=2").expect(200);
    assert_eq!(
        (column(&first["results"], "name").join(","), &first["has_more"]),
        ("Other,my app".into(), &json!(true))
    );
    let last = berm.get(&format!("/api/apps?limit=2&cursor={}", text(&first["next_cursor"]))).expect(200);
    assert_eq!(
        (column(&last["results"], "slug").join(","), &last["has_more"]),
        ("my-app".into(), &json!(false))
    );
}

fn references<'a>(value: &'a Value, found: &mut Vec<&'a str>) {
    found.extend(value.get("$ref").and_then(Value::as_str));
    let children = value
        .as_array()
        .into_iter()
        .flatten()
        .chain(value.as_object().into_iter().flat_map(|it| it.values()));
    children.for_each(|child| references(child, found));
}

#[test]
fn the_openapi_document_is_whole_and_each_of_its_routes_is_guarded() {
    let berm = Setup::containers().workers(0).start();
    let anyone = berm.with_token("");
    let document = anyone.get("/openapi.json").expect(200);
    let mut found = Vec::new();
    references(&document, &mut found);
    for reference in found {
        assert!(document.pointer(&reference[1..]).is_some(), "{reference} leads nowhere");
    }
    for (path, item) in document["paths"].as_object().unwrap() {
        for (method, operation) in item.as_object().unwrap() {
            let parameters = operation["parameters"].as_array().into_iter().flatten();
            let in_path = parameters.filter(|parameter| parameter["in"] == "path").count();
            assert_eq!(in_path, path.matches('{').count(), "{method} {path}");
            let open = ["/healthz", "/readyz"].contains(&&**path);
            assert_eq!(operation.get("security").is_none(), open, "{method} {path}");
            anyone.request(&method.to_uppercase(), path).send().expect(if open { 200 } else { 401 });
        }
    }
}

#[test]
fn a_whole_number_may_have_a_point_and_no_message_names_a_rust_type() {
    let berm = Setup::containers().start();
    let create =
        |body: String| berm.request("POST", "/v1/environments").body("application/json", body).send();
    let created =
        create(r#"{"name": "a", "resources": {"cpus": 1.0, "memoryMiB": 5.12e2}}"#.into()).data(201);
    assert_eq!([&created["resources"]["cpus"], &created["resources"]["memoryMiB"]], [1, 512]);
    assert!(
        create(r#"{"name": "a", "name": "b"}"#.into()).error(400, "invalid_request").contains("duplicate")
    );
    assert_eq!(
        create(r#"{"name": "a", "resources": {"cpus": 1.5}}"#.into()).error(400, "invalid_request"),
        "`resources.cpus` is not valid: got `1.5`, expected a whole number."
    );

    let mut messages = Vec::new();
    let fields = ["labels", "harness", "repository", "networkPolicy", "resources", "projectId", "image"]
        .map(|field| format!(r#""{field}": X"#));
    let inner = [
        r#""resources": {"cpus": X}"#,
        r#""networkPolicy": {"mode": X}"#,
        r#""networkPolicy": {"mode": "block-all", "domainExceptions": X}"#,
    ];
    for field in fields.iter().map(String::as_str).chain(inner) {
        for value in ["0.5", "-1", "99999999999", "true", r#""text""#, "[1]", "[]", r#"{"a": 1}"#] {
            let reply = create(format!(r#"{{"name": "", {}}}"#, field.replace('X', value)));
            messages.push(reply.error(400, "invalid_request"));
        }
    }
    for query in ["limit=x", "limit=99999999999999999999", "status=x", "limit=1&limit=2"] {
        messages.push(berm.get(&format!("/v1/jobs?{query}")).error(400, "invalid_request"));
    }
    let is_rust = |word: &str| {
        ["i32", "i64", "u32", "u16", "struct", "enum", "variant", "map", "sequence", "type", "digit"]
            .contains(&word)
    };
    messages.retain(|message| message.split(|letter: char| !letter.is_alphanumeric()).any(is_rust));
    assert_eq!(messages, [""; 0]);
}
