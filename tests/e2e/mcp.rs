//! `/mcp`, through the TypeScript SDK's client.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use berm_harness::{Client, Setup, column, node_tools, text};
use serde_json::{Value, json};

struct Agent {
    process: Child,
    called: BTreeSet<String>,
}

impl Agent {
    fn connect(client: &Client) -> Self {
        let mut node = Command::new("node");
        node.arg(node_tools().join("mcp.js")).env("BERM_URL", &client.url).env("BERM_TOKEN", &client.token);
        Self {
            process: node.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap(),
            called: BTreeSet::new(),
        }
    }

    fn ask(&mut self, method: &str, parameters: Value) -> Value {
        writeln!(self.process.stdin.as_mut().unwrap(), "{}", json!([method, parameters])).unwrap();
        serde_json::from_str(
            &BufReader::new(self.process.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap(),
        )
        .unwrap()
    }

    #[track_caller]
    fn call(&mut self, name: &str, arguments: Value) -> Value {
        self.called.insert(name.into());
        let result = self.ask("callTool", json!({ "name": name, "arguments": arguments }));
        assert_eq!(result["isError"], false, "{result}");
        result.get("structuredContent").unwrap_or(&result["content"][0]["text"]).clone()
    }

    #[track_caller]
    fn refused(&mut self, name: &str, arguments: Value, cause: &str) {
        let result = self.ask("callTool", json!({ "name": name, "arguments": arguments }));
        assert!(result["isError"] == true && text(&result["content"][0]["text"]).contains(cause), "{result}");
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.process.wait().ok();
    }
}

#[test]
fn every_tool_does_its_work() {
    let berm = Setup::containers().start();
    let mut agent = Agent::connect(&berm);
    let app = agent.call("create_app", json!({ "name": "shop", "template_id": "blank" }))["id"].clone();
    let base =
        agent.call("create_environment", json!({ "name": "base", "labels": { "a": "b" } }))["id"].clone();
    for (id, list) in [(&app, "results"), (&base, "data")] {
        let path = "a b/é?#%2F.txt";
        for path in [path, "other"] {
            agent.call("write_file", json!({ "id": id, "path": path, "content": "one\ntwo\n" }));
        }
        agent.call("delete_file", json!({ "id": id, "path": "other" }));
        assert_eq!(
            agent.call("read_file", json!({ "id": id, "path": path, "lines": "2" }))["content"],
            "two\n"
        );
        assert_eq!(
            column(&agent.call("list_files", json!({ "id": id, "glob": "a*/*" }))[list], "path"),
            [path]
        );
        assert_eq!(
            agent.call("search_files", json!({ "id": id, "pattern": "^t.o$" }))[list][0]["matches"][0]["line"],
            2
        );
    }

    let commit = agent.call("create_commit", json!({ "id": app, "message": "first" }));
    assert_eq!(
        agent.call("run_command", json!({ "id": app, "command": "echo hi | tee new" }))["output"],
        "hi\n"
    );
    assert!(text(&agent.call("inspect_git", json!({ "id": app, "mode": "diff" }))["output"]).contains("+hi"));
    assert_eq!(
        agent.call("list_commits", json!({ "id": app, "limit": 1 }))["results"][0]["id"],
        commit["id"]
    );
    agent.call("restore_commit", json!({ "id": app, "commit_id": commit["id"] }));
    agent.refused("read_file", json!({ "id": app, "path": "new" }), "not_found");

    let saved = agent.call("create_checkpoint", json!({ "id": base, "name": "saved" }))["id"].clone();
    let run = agent.call("create_run", json!({ "id": base, "command": "echo hi | tee new" }));
    assert_eq!([&run["output"], &run["diff"]["files"][0]["path"]], ["hi\n", "new"]);
    assert!(text(&agent.call("get_run_diff", json!({ "id": run["id"] }))).contains("+hi"));
    assert_eq!(agent.call("get_run_output", json!({ "id": run["id"], "offset": 1 })), "i\n");
    assert_eq!(agent.call("get_job", json!({ "id": run["jobId"] }))["status"], "succeeded");
    assert_eq!(agent.call("list_runs", json!({ "id": base }))["data"][0]["id"], run["id"]);
    assert_eq!(agent.call("list_checkpoints", json!({ "id": base }))["data"][1]["id"], saved);
    let child = agent.call("fork_environment", json!({ "id": base, "name": "child" }))["id"].clone();
    agent.call("roll_back", json!({ "id": base, "snapshotId": saved }));
    agent.refused("read_file", json!({ "id": base, "path": "new" }), "not_found");
    assert_eq!(agent.call("read_file", json!({ "id": child, "path": "new" }))["content"], "hi\n");
    let long =
        berm.post(&format!("/v1/environments/{}/runs", text(&child)), json!({ "command": "sleep 600" }));
    let long = long.fresh_key().send().data(202)["id"].clone();
    agent.call("cancel_run", json!({ "id": long }));
    assert_eq!(agent.call("get_run", json!({ "id": long, "wait": 50 }))["status"], "cancelled");

    assert_eq!(
        column(&agent.call("list_environments", json!({ "label": ["a=b"] }))["data"], "name"),
        ["base"]
    );
    agent.call("delete_environment", json!({ "id": base }));
    agent.call("delete_app", json!({ "id": app }));
    assert_eq!(agent.call("list_apps", json!({}))["results"], json!([]));
    let tools = agent.ask("listTools", json!({}))["tools"].take();
    assert!(!tools.to_string().contains("$ref"));
    assert_eq!(BTreeSet::from_iter(column(&tools, "name")), agent.called);
}

#[test]
fn tokens_keys_and_limits_hold_as_over_http() {
    let berm = Setup::containers().start();
    let (app, mut agent) = (berm.app(), Agent::connect(&berm));
    let append = json!({ "id": app.id, "command": "echo x >>log; wc -l <log", "idempotency_key": "once" });
    assert_eq!([(); 2].map(|()| agent.call("run_command", append.clone())["output"].take()), ["1\n", "1\n"]);
    agent.refused(
        "run_command",
        json!({ "id": app.id, "command": "true", "idempotency_key": "once" }),
        "idempotency_conflict",
    );
    Agent::connect(&berm.stranger()).refused("run_command", append, "not_found");
    for token in ["", "wrong"] {
        assert_eq!(berm.with_token(token).post("/mcp", json!({})).send().status, 401);
    }

    agent.refused("run_command", json!({ "id": app.id, "comand": "true" }), "`comand` is no argument");
    agent.refused("run_command", json!({ "id": app.id, "command": 7 }), "command");
    agent.refused("run_command", json!({ "command": "true" }), "`id` is required");
    agent.refused("read_file", json!({ "id": app.id, "path": "../../../../v1/tokens" }), "invalid_path");
    agent.refused("get_job", json!({ "id": "../tokens" }), "not_found");
    assert!(text(&agent.ask("callTool", json!({ "name": "absent" }))["thrown"]).contains("No such tool"));
    let environment = berm.environment();
    let run = environment.run("seq 100000");
    let output = agent.call("get_run_output", json!({ "id": run["id"] }));
    let output = text(&output);
    assert!(
        output.starts_with("1\n")
            && output.contains("[523359 bytes are left out")
            && output.ends_with("\n100000\n")
    );
    assert_eq!(agent.call("list_runs", json!({ "id": environment.id }))["data"][0].get("output"), None);
    environment.sh(r"head -c 500000 /dev/zero | tr '\0' '\1' >long");
    agent.refused("read_file", json!({ "id": environment.id, "path": "long" }), "over 2 MiB");
}
