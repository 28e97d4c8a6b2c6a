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
    let app = berm.app();
    let environment = berm.environment();
    let stranger = berm.stranger();
    let run = environment.run("true");
    let job_path = format!("/v1/jobs/{}", text(&run["jobId"]));
    let run_path = format!("/v1/runs/{}", text(&run["id"]));
    for path in [&app.path, &environment.path, &job_path, &run_path, "/v1/workers"] {
        berm.get(path).expect(200);
        stranger.get(path).error(404, "not_found");
    }
    let commands = format!("{}/commands", app.path);
    stranger.post(&commands, json!({ "command": "true" })).send().error(404, "not_found");
    stranger.request("DELETE", &environment.path).send().error(404, "not_found");
    assert_eq!(stranger.get("/v1/jobs").data(200), json!([]));

    let stored_tokens = berm.database.sql("SELECT tokens::text FROM tokens").concat();
    let token_without_prefix = &berm.token[5..];
    assert!(!stored_tokens.contains(token_without_prefix));
}

#[test]
fn apps_are_listed_in_pages_and_slugs_are_unique() {
    let berm = Setup::containers().workers(0).start();
    for name in ["My App", "my app", "Other"] {
        berm.app_with(json!({ "name": name }));
    }
    berm.post("/api/apps", json!({ "name": "x", "slug": "my-app" })).send().error(409, "slug_unavailable");
    let first = berm.get("/api/apps?limit=2").expect(200);
    assert_eq!(column(&first["results"], "name").join(","), "Other,my app");
    assert_eq!(first["has_more"], true);
    let cursor = text(&first["next_cursor"]);
    let last = berm.get(&format!("/api/apps?limit=2&cursor={}", cursor)).expect(200);
    assert_eq!(column(&last["results"], "slug").join(","), "my-app");
    assert_eq!(last["has_more"], false);
}

/// Adds the target of every `$ref` in `value`, at any depth, to `found`.
fn references<'a>(value: &'a Value, found: &mut Vec<&'a str>) {
    found.extend(value.get("$ref").and_then(Value::as_str));
    match value {
        Value::Array(items) => {
            for item in items {
                references(item, found);
            }
        }
        Value::Object(fields) => {
            for field in fields.values() {
                references(field, found);
            }
        }
        _ => {}
    }
}

#[test]
fn the_openapi_document_is_whole_and_each_of_its_routes_is_guarded() {
    let berm = Setup::containers().workers(0).start();
    let anyone = berm.with_token("");
    let document = anyone.get("/openapi.json").expect(200);
    let mut found = Vec::new();
    references(&document, &mut found);
    for reference in found {
        // A reference is `#` and then a JSON pointer.
        assert!(document.pointer(&reference[1..]).is_some(), "{reference} leads nowhere");
    }
    for (path, item) in document["paths"].as_object().unwrap() {
        for (method, operation) in item.as_object().unwrap() {
            let parameters = operation["parameters"].as_array().into_iter().flatten();
            let in_path = parameters.filter(|parameter| parameter["in"] == "path").count();
            assert_eq!(in_path, path.matches('{').count(), "{method} {path}");
            let is_public = ["/healthz", "/readyz"].contains(&path.as_str());
            assert_eq!(operation.get("security").is_none(), is_public, "{method} {path}");
            let status = if is_public { 200 } else { 401 };
            anyone.request(&method.to_uppercase(), path).send().expect(status);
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
    let repeated_field = create(r#"{"name": "a", "name": "b"}"#.into()).error(400, "invalid_request");
    assert!(repeated_field.contains("duplicate"));
    let fraction =
        create(r#"{"name": "a", "resources": {"cpus": 1.5}}"#.into()).error(400, "invalid_request");
    assert_eq!(fraction, "`resources.cpus` is not valid: got `1.5`, expected a whole number.");

    // Collect the refusals of many wrong values. `X` marks the place of the value in each field.
    let mut messages = Vec::new();
    let fields = ["labels", "harness", "repository", "networkPolicy", "resources", "projectId", "image"]
        .map(|field| format!(r#""{field}": X"#));
    let nested_fields = [
        r#""resources": {"cpus": X}"#,
        r#""networkPolicy": {"mode": X}"#,
        r#""networkPolicy": {"mode": "block-all", "domainExceptions": X}"#,
    ];
    for field in fields.iter().map(String::as_str).chain(nested_fields) {
        for value in ["0.5", "-1", "99999999999", "true", r#""text""#, "[1]", "[]", r#"{"a": 1}"#] {
            let reply = create(format!(r#"{{"name": "", {}}}"#, field.replace('X', value)));
            messages.push(reply.error(400, "invalid_request"));
        }
    }
    for query in ["limit=x", "limit=99999999999999999999", "status=x", "limit=1&limit=2"] {
        messages.push(berm.get(&format!("/v1/jobs?{query}")).error(400, "invalid_request"));
    }
    let is_rust_word = |word: &str| {
        ["i32", "i64", "u32", "u16", "struct", "enum", "variant", "map", "sequence", "type", "digit"]
            .contains(&word)
    };
    messages.retain(|message| message.split(|letter: char| !letter.is_alphanumeric()).any(is_rust_word));
    assert_eq!(messages, [""; 0]);
}
