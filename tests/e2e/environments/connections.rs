//! Egress credentials and MCP servers.

use berm_harness::text;
use serde_json::{Value, json};

use super::start;

#[test]
fn an_egress_credential_is_validated_stored_sealed_and_never_shown() {
    let (berm, environment) = start();
    let material = "Bearer ghp-5d1e8c0a";
    // Posts a valid credential, with `changes` replacing its fields.
    let create = |changes: Value| {
        let mut body =
            json!({ "name": "git", "domains": ["GitHub.example"], "headers": { "Authorization": material } });
        body.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        environment.post("/egress-credentials", body).send()
    };
    let created = create(json!({})).data(201);
    assert_eq!(created["domains"], json!(["github.example"]));
    assert_eq!(created["enabled"], true);
    assert_eq!(created["secretNames"], json!(["Authorization"]));
    create(json!({})).error(409, "name_taken");
    for bad in [
        json!({ "domains": [] }),
        json!({ "domains": ["a/b"] }),
        json!({ "headers": null }),
        json!({ "headers": { "Host": "x" } }),
        json!({ "headers": { "A": "x\r\nB: y" } }),
    ] {
        create(bad).error(400, "invalid_request");
    }

    let path = format!("/egress-credentials/{}", text(&created["id"]));
    let changed = environment.request("PATCH", &path).json(&json!({ "enabled": false })).send().data(200);
    assert_eq!(changed["enabled"], false);
    assert_eq!(changed["secretNames"], created["secretNames"]);
    let listed = environment.get("/egress-credentials").data(200);
    let fetched = environment.get(&path).data(200);
    assert_eq!(listed, json!([fetched]));
    assert!(!changed.to_string().contains(material));
    environment.sh("true");
    berm.require_nowhere(material);
    environment.request("DELETE", &path).send().data(200);
    environment.get(&path).error(404, "not_found");
}

#[test]
fn mcp_servers_are_in_each_runs_file_with_their_credentials_masked_and_in_no_checkpoint() {
    let (berm, environment) = start();
    let add = |body| environment.post("/mcp-servers", body).send();
    let local_body = json!({ "name": "local", "command": "npx", "args": ["tool"], "credentials": { "KEY": "mcp-93b1f7" } });
    let local = add(local_body).data(201);
    let remote_body = json!({ "name": "remote", "url": "https://mcp.example/v1", "credentials": { "X-Key": "mcp-0c44d2" } });
    add(remote_body).expect(201);
    for bad in [
        json!({ "name": "x" }),
        json!({ "name": "x", "command": "a", "url": "https://a" }),
        json!({ "name": "x", "url": "ftp://a" }),
        json!({ "command": "a" }),
    ] {
        add(bad).error(400, "invalid_request");
    }
    let config = || {
        let file: Value = environment.sh("cat $BERM_MCP_CONFIG").parse().unwrap();
        file["mcpServers"].clone()
    };
    let remote =
        json!({ "type": "http", "url": "https://mcp.example/v1", "headers": { "X-Key": "[secret:X-Key]" } });
    assert_eq!(
        config(),
        json!({ "local": { "command": "npx", "args": ["tool"], "env": { "KEY": "[secret:KEY]" } }, "remote": remote })
    );
    let as_nobody = json!({ "command": "stat -c '%U %a' $BERM_MCP_CONFIG", "user": "nobody" });
    assert_eq!(environment.settled(&environment.submit(as_nobody))["output"], "nobody 600\n");
    berm.require_nowhere("mcp-93b1f7");
    environment.request("DELETE", &format!("/mcp-servers/{}", text(&local["id"]))).send().expect(200);
    assert_eq!(config(), json!({ "remote": remote }));
}
