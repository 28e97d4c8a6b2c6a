use berm_harness::{Setup, text};

use super::{Console, HOSTILE};

#[test]
fn an_app_is_changed_committed_deployed_and_restored() {
    let berm = Setup::containers().start();
    let app = berm.app_with(serde_json::json!({ "name": HOSTILE }));
    app.install_mirror("1");
    app.commit("first");
    let console = Console::sign_in(&berm);
    console.choose("//nav", "Apps");
    console.await_text("table", &[HOSTILE]);
    console.review("apps");

    console.visit(&format!("apps/{}/command", app.id));
    console.send(&format!("echo '{HOSTILE}' |\ntee version"));
    console.await_text(".progress", &["exit 0"]);
    console.await_text(".output", &[HOSTILE]);
    console.review("command");
    console.send("until [ -e go ]; do sleep 0.1; done; rm go; exit 4");
    console.await_text(".progress", &["until", "running"]);
    console.choose("", "Secrets");
    console.await_text("main", &["No Secret"]);
    app.request("PUT", "/files/go?immediate=true").body("text/plain", "").send().expect(200);
    console.choose("", "Add a Secret");
    console.answer(&[("name", "KEY"), ("value", "hush-2e9b")]);
    console.await_text("table", &["KEY"]);
    console.review("secrets");
    console.choose("", "Command");
    console.await_text(".progress", &["exit 4"]);

    console.choose("", "Changes");
    console.await_text(".patch", &[HOSTILE]);
    console.review("changes");
    console.choose("", "Commit all changes");
    console.answer(&[("message", HOSTILE)]);
    console.choose("", "Commits");
    console.await_text("tbody tr", &[HOSTILE, "current"]);
    console.choose("//table", "Deploy");
    console.answer(&[]);
    console.await_text(".progress", &["Deploy of", "succeeded"]);
    assert_eq!(app.production().get("/").expect(200)["env"]["KEY"], "hush-2e9b");
    console.choose("//tr[contains(., 'first')]", "Restore");
    console.await_text("dialog", &["first"]);
    console.answer(&[]);
    console.await_text("tbody tr:nth-child(2)", &["first", "current"]);
    console.review("commits");
    assert_eq!(app.sh("cat version"), "1");

    console.choose("", "Logs");
    console.await_text(".output", &["production", HOSTILE]);
    let failing = serde_json::json!(format!("seq 200; echo '{HOSTILE}' last; false"));
    app.write("berm.toml", format!("install = {failing}").as_bytes()).send().expect(200);
    console.choose("//header", "Deploy");
    console.answer(&[]);
    console.await_text(".progress", &["failed", HOSTILE, "Fix the cause"]);
    console.await_text(".output .xterm-rows", &["production 200", "last"]);
    console.review("logs");
    console.choose("", "Deployments");
    console.await_text("table", &["live", "failed"]);
    console.review("deployments");

    let failed = berm.get("/v1/jobs?status=failed").data(200);
    console.visit(&format!("jobs/{}", text(&failed[0]["id"])));
    console.await_text("main", &["Job: deploy", HOSTILE]);
    console.review("job");
}
