//! `/mcp`, through the TypeScript SDK's client.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use berm_harness::{Client, Setup, Visitor, column, node_tools, text, wait_until};
use serde_json::{Value, json};

/// An MCP client in a Node process, which takes a line of JSON and answers with a line of JSON.
struct Agent {
    process: Child,
    /// The names of the tools that [`Agent::call`] has called.
    called: BTreeSet<String>,
}

impl Agent {
    fn connect(client: &Client) -> Self {
        let mut node = Command::new("node");
        node.arg(node_tools().join("mcp.js")).env("BERM_URL", &client.url).env("BERM_TOKEN", &client.token);
        let process = node.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { process, called: BTreeSet::new() }
    }

    fn ask(&mut self, method: &str, parameters: Value) -> Value {
        let stdin = self.process.stdin.as_mut().unwrap();
        writeln!(stdin, "{}", json!([method, parameters])).unwrap();
        let stdout = self.process.stdout.as_mut().unwrap();
        let answer = BufReader::new(stdout).lines().next().unwrap().unwrap();
        serde_json::from_str(&answer).unwrap()
    }

    /// Calls a tool that must succeed. Returns its structured result, or else its text.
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
        assert_eq!(result["isError"], true, "{result}");
        assert!(text(&result["content"][0]["text"]).contains(cause), "{result}");
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.process.wait().ok();
    }
}

fn serve_an_app(berm: &Client, agent: &mut Agent) {
    let app = berm.app();
    app.install_mirror("1");
    let id = &app.id;
    agent.call("set_secret", json!({ "id": id, "name": "KEY", "value": "hush-0a61" }));
    assert_eq!(column(&agent.call("list_secrets", json!({ "id": id }))["results"], "name"), ["KEY"]);
    let link = agent.call("preview_app", json!({ "id": id }));
    assert_eq!(Visitor::with_link(berm, text(&link["url"])).get("/").expect(200)["env"]["KEY"], "hush-0a61");
    wait_until("the log", || {
        agent.call("read_logs", json!({ "id": id }))["results"][0]["text"] == "serving 1 with [secret:KEY]"
    });
    let deployment = agent.call("deploy_app", json!({ "id": id }));
    assert_eq!(agent.call("list_deployments", json!({ "id": id }))["results"][0]["id"], deployment["id"]);
    let url = agent.call("get_app", json!({ "id": id }))["url"].take();
    assert_eq!(Visitor::at(berm, text(&url)).0.get("/").expect(200)["version"], "1");
    agent.call("delete_app", json!({ "id": id }));
}

fn run_a_process(agent: &mut Agent, id: &Value) {
    let start = json!({ "id": id, "command": "read word; echo $word; exec sleep 600", "stdin": true });
    let process = json!({ "id": id, "processId": agent.call("start_process", start)["id"] });
    let mut input = process.clone();
    input["text"] = "typed\n".into();
    agent.call("send_process_input", input);
    wait_until("its output", || agent.call("get_process_output", process.clone()) == "typed\n");
    assert_eq!(agent.call("list_processes", json!({ "id": id }))["data"][0]["status"], "running");
    assert!(text(&agent.call("open_port", json!({ "id": id, "port": 8000.0 }))["url"]).contains("//8000-"));
    agent.call("signal_process", process.clone());
    wait_until("its end", || agent.call("get_process", process.clone())["status"] != "running");
}

#[test]
fn every_tool_does_its_work() {
    let berm = Setup::containers().start();
    let mut agent = Agent::connect(&berm);
    let app = agent.call("create_app", json!({ "name": "shop", "template_id": "blank" }))["id"].clone();
    let base =
        agent.call("create_environment", json!({ "name": "base", "labels": { "a": "b" } }))["id"].clone();

    // Files. Lists are under `results` for an App, and under `data` for an Environment.
    for (id, list_field) in [(&app, "results"), (&base, "data")] {
        let path = "a b/é?#%2F.txt";
        for path in [path, "other"] {
            agent.call("write_file", json!({ "id": id, "path": path, "content": "one\ntwo\n" }));
        }
        agent.call("delete_file", json!({ "id": id, "path": "other" }));
        let second_line = agent.call("read_file", json!({ "id": id, "path": path, "lines": "2" }));
        assert_eq!(second_line["content"], "two\n");
        let listed = agent.call("list_files", json!({ "id": id, "glob": "a*/*" }));
        assert_eq!(column(&listed[list_field], "path"), [path]);
        let found = agent.call("search_files", json!({ "id": id, "pattern": "^t.o$" }));
        assert_eq!(found[list_field][0]["matches"][0]["line"], 2);

        let edit = |old: &str| json!({ "id": id, "path": path, "old": old, "new": "$1", "etag": second_line["etag"] });
        agent.refused("edit_file", edit("o"), "more than once");
        agent.refused("edit_file", edit("three"), "not in the file");
        let mut once = edit("e\nt");
        once["idempotency_key"] = id.clone();
        assert_eq!(agent.call("edit_file", once.clone())["size"], agent.call("edit_file", once)["size"]);
        agent.refused("edit_file", edit("on"), "precondition_failed");
        assert_eq!(agent.call("read_file", json!({ "id": id, "path": path }))["content"], "on$1wo\n");
    }

    // An App's commands and commits.
    let commit = agent.call("create_commit", json!({ "id": app, "message": "first" }));
    let command = agent.call("run_command", json!({ "id": app, "command": "echo hi | tee new" }));
    assert_eq!(command["output"], "hi\n");
    let diff = agent.call("inspect_git", json!({ "id": app, "mode": "diff" }));
    assert!(text(&diff["output"]).contains("+hi"));
    let commits = agent.call("list_commits", json!({ "id": app, "limit": 1 }));
    assert_eq!(commits["results"][0]["id"], commit["id"]);
    agent.call("restore_commit", json!({ "id": app, "commit_id": commit["id"] }));
    agent.refused("read_file", json!({ "id": app, "path": "new" }), "not_found");

    serve_an_app(&berm, &mut agent);
    run_a_process(&mut agent, &base);

    // An Environment's Runs, checkpoints and forks.
    let saved = agent.call("create_checkpoint", json!({ "id": base, "name": "saved" }))["id"].clone();
    let run = agent.call("create_run", json!({ "id": base, "command": "echo hi | tee new" }));
    assert_eq!(run["output"], "hi\n");
    assert_eq!(run["diff"]["files"][0]["path"], "new");
    assert!(text(&agent.call("get_run_diff", json!({ "id": run["id"] }))).contains("+hi"));
    assert_eq!(agent.call("get_run_output", json!({ "id": run["id"], "offset": 1 })), "i\n");
    assert!(text(&agent.call("get_diff", json!({ "id": base, "from": saved }))).contains("+hi"));
    assert_eq!(agent.call("get_job", json!({ "id": run["jobId"] }))["status"], "succeeded");
    assert_eq!(agent.call("list_runs", json!({ "id": base }))["data"][0]["id"], run["id"]);
    assert_eq!(agent.call("list_checkpoints", json!({ "id": base }))["data"][1]["id"], saved);
    let child = agent.call("fork_environment", json!({ "id": base, "name": "child" }))["id"].clone();
    agent.call("roll_back", json!({ "id": base, "snapshotId": saved }));
    agent.refused("read_file", json!({ "id": base, "path": "new" }), "not_found");
    assert_eq!(agent.call("read_file", json!({ "id": child, "path": "new" }))["content"], "hi\n");
    let child_runs = format!("/v1/environments/{}/runs", text(&child));
    let long_run = berm.post(&child_runs, json!({ "command": "sleep 600" })).fresh_key().send().data(202);
    agent.call("cancel_run", json!({ "id": long_run["id"] }));
    let cancelled = agent.call("get_run", json!({ "id": long_run["id"], "wait": 50 }));
    assert_eq!(cancelled["status"], "cancelled");

    let labelled = agent.call("list_environments", json!({ "label": ["a=b"] }));
    assert_eq!(column(&labelled["data"], "name"), ["base"]);
    agent.call("delete_environment", json!({ "id": base }));
    agent.call("delete_app", json!({ "id": app }));
    assert_eq!(agent.call("list_apps", json!({}))["results"], json!([]));

    // Each tool's schema stands alone, and this test has called every tool.
    let tools = agent.ask("listTools", json!({}))["tools"].take();
    assert!(!tools.to_string().contains("$ref"));
    assert_eq!(BTreeSet::from_iter(column(&tools, "name")), agent.called);
}

#[test]
fn tokens_keys_and_limits_hold_as_over_http() {
    let berm = Setup::containers().start();
    let app = berm.app();
    let mut agent = Agent::connect(&berm);
    let append = json!({ "id": app.id, "command": "echo x >>log; wc -l <log", "idempotency_key": "once" });
    let first = agent.call("run_command", append.clone());
    let replayed = agent.call("run_command", append.clone());
    assert_eq!(first["output"], "1\n");
    assert_eq!(replayed["output"], "1\n");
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
    let unknown_tool = agent.ask("callTool", json!({ "name": "absent" }));
    assert!(text(&unknown_tool["thrown"]).contains("No such tool"));

    // Long output loses its middle, and a result that is too large is refused.
    let environment = berm.environment();
    let run = environment.run("seq 100000");
    let output = agent.call("get_run_output", json!({ "id": run["id"] }));
    let output = text(&output);
    assert!(output.starts_with("1\n"));
    assert!(output.contains("[523359 bytes are left out"));
    assert!(output.ends_with("\n100000\n"));
    assert_eq!(agent.call("list_runs", json!({ "id": environment.id }))["data"][0].get("output"), None);
    // Each control character takes six bytes in JSON, so this file's content takes 3 MB.
    environment.sh(r"head -c 500000 /dev/zero | tr '\0' '\1' >long");
    agent.refused("read_file", json!({ "id": environment.id, "path": "long" }), "over 2 MiB");
}
