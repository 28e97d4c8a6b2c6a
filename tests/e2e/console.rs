//! The console, in headless Chromium.

use berm_harness::{Browser, Client, Environment, Setup, text, wait_until};
use serde_json::json;

const HOSTILE: &str = r#"<img src=x onerror="window.hit=1"></a><script>window.hit=1</script>"#;
const DIALOG: &str = "//dialog[@open]";

fn signed_in(client: &Client) -> Browser {
    let browser = Browser::start();
    browser.open(&format!("{}/console#token={}", client.url, client.token));
    browser.await_text("h1", &["Environments"]);
    browser
}

/// Replaces the text in the open dialog with `name`, and submits the dialog.
fn answer(browser: &Browser, name: &str) {
    // In WebDriver, U+E009 holds Control and U+E000 releases it, so the keys begin with Control-A.
    browser.type_into(&format!("{DIALOG}//input"), &format!("\u{e009}a\u{e000}{name}\n"));
}

/// Requires that no markup in [`HOSTILE`] became an element or ran, and that the browser logged no complaint.
#[track_caller]
fn require_only_text(browser: &Browser) {
    let injected =
        browser.evaluate("[window.hit, document.querySelectorAll('main img, main script').length]");
    assert_eq!(injected, json!([null, 0]));
    assert_eq!(browser.complaints(), [""; 0]);
}

#[test]
fn an_environment_is_made_run_forked_and_rolled_back_on_its_tree() {
    let berm = Setup::containers().start();
    let browser = signed_in(&berm);
    assert_eq!(browser.evaluate("location.hash"), "#/environments");
    browser.click("", "New Environment");
    answer(&browser, "base");
    browser.type_into(
        "//input[@name='command']",
        "seq 3 >numbers; echo begun; until [ -e go ]; do sleep 0.1; done; echo ended\n",
    );
    browser.await_text(".output", &["begun"]);
    let id = text(&berm.get("/v1/environments").data(200)[0]["id"]).to_owned();
    let base = Environment { client: berm.clone(), path: format!("/v1/environments/{id}"), id };
    // The Run waits for the file `go`.
    base.request("PUT", "/files/go?immediate=true").body("text/plain", "").send().expect(200);
    browser.await_text(".output", &["begun\nended"]);
    browser.await_text(".patch", &["numbers", "+3"]);
    browser.screenshot("run");

    base.sh("echo 4 >>numbers");
    browser.click("//h1", "base");
    browser.await_text("table", &["echo 4", "exit 0"]);
    browser.screenshot("environment");
    browser.click("", "History");
    let first_run = "//li[contains(., 'seq 3')]";
    browser.click(first_run, "Fork");
    answer(&browser, "child");
    browser.await_text(".tree", &["child"]);
    browser.click(first_run, "Roll back");
    browser.click(DIALOG, "Roll back");
    browser.await_text(".tree", &["Before a rollback"]);
    assert_eq!(base.sh("xargs <numbers"), "1 2 3");
    base.fork_with(json!({ "name": "experiment", "labels": { "team": "a" } })).sh("date >now");
    browser.await_text(".tree", &["xargs", "experiment", "date"]);
    let count_in_tree =
        |tag: &str| browser.evaluate(&format!("document.querySelectorAll('.tree {tag}').length"));
    let rows = count_in_tree("li");
    let dots = count_in_tree("circle");
    let lines = count_in_tree("path");
    assert_eq!([rows, dots, lines], [json!(8), json!(8), json!(7)]);
    browser.screenshot("history");

    browser.click("//li", "child");
    browser.await_text("h1", &["child"]);
    browser.click("", "Terminal");
    browser.await_text(".terminal", &["# "]);
    browser.type_into(
        "//textarea",
        "echo $((6 * 7)) $(xargs <numbers); printf '\\e[1;32m%s\\e[0m\\n' green 日本語; ls -l --color /\n",
    );
    browser.await_text(".terminal", &["42 1 2 3", "workspace"]);
    browser.screenshot("terminal");
    browser.type_into("//textarea", "exit\n");
    browser.await_text("main", &["The shell has ended"]);

    browser.click("//nav", "Environments");
    browser.await_text("table", &["base", "child", "team=a", "paused"]);
    browser.screenshot("environments");
    base.stop();
    browser.await_text("table", &["stopped"]);
    require_only_text(&browser);
}

#[test]
fn hostile_names_and_output_stay_text_on_every_page() {
    let berm = Setup::containers().start();
    let environment = berm.environment_with(json!({ "name": HOSTILE, "labels": { "a": HOSTILE } }));
    // Puts the markup in a command's output, in a file's content and in the file's name.
    let script = format!("echo '{HOSTILE}' | tee -- '{}'", HOSTILE.replace('/', ""));
    let run = environment.run(&script);
    let app = berm.app_with(json!({ "name": HOSTILE }));
    environment.post("/checkpoints", json!({ "name": HOSTILE })).send().data(201);
    app.commit(HOSTILE);
    app.sh(&script);
    app.commit(HOSTILE);
    // A failed install puts the markup in the App's log and in a job's error.
    let failing_install = json!(format!("{script}; false"));
    let recipe = format!("install = {}", failing_install);
    app.write("berm.toml", recipe.as_bytes()).send().expect(200);
    let failed = app.deploy().queue();
    assert_eq!(berm.job_ended(&failed)["status"], "failed");
    app.write("note", HOSTILE.as_bytes()).send().expect(200);

    let browser = signed_in(&berm);
    let environment_page = format!("environments/{}", environment.id);
    let app_page = format!("apps/{}", app.id);
    let run_page = format!("runs/{}", text(&run["id"]));
    // Each page, and the element on the page that must show the markup as text.
    let pages = [
        ("environments".to_owned(), "table"),
        (environment_page.clone(), "table"),
        (format!("{environment_page}/history"), ".tree"),
        (run_page.clone(), ".output"),
        (run_page, ".patch"),
        ("apps".to_owned(), "table"),
        (app_page.clone(), "table"),
        (format!("{app_page}/changes"), ".patch"),
        (format!("{app_page}/logs"), ".output"),
        (format!("jobs/{failed}"), "main"),
    ];
    for (number, (place, selector)) in pages.into_iter().enumerate() {
        browser.open(&format!("{}/console#/{place}", berm.url));
        browser.await_text(selector, &[HOSTILE]);
        browser.screenshot(&format!("hostile-{number}"));
        require_only_text(&browser);
    }
    browser.open(&format!("{}/console#/{environment_page}/terminal", berm.url));
    browser.await_text(".terminal", &["# "]);
    // The escape sequence asks the terminal to set the window's title.
    browser.type_into("//textarea", "clear; printf '\\e]0;%s\\a' taken; cat ./*\n");
    browser.await_text(".terminal", &[HOSTILE]);
    assert_eq!(browser.evaluate("document.title"), "Environments · berm");
    browser.click("//nav", "Jobs");
    browser.await_text("table", &["failed", "succeeded"]);
    browser.screenshot("jobs");
    require_only_text(&browser);
}

#[test]
fn an_operator_sees_the_queue_and_drains_and_others_only_their_own() {
    let berm = Setup::containers().start();
    berm.app().sh("true");
    let browser = signed_in(&berm);
    browser.click("//nav", "Workers");
    browser.await_text("table", &[&berm.worker_id(1), "ready", "2 GiB of"]);
    browser.click("", "Drain");
    browser.click(DIALOG, "Drain");
    browser.await_text("table", &["drained"]);
    let waiting = berm.app().command("true").queue();
    browser.await_text(".chart", &["Waiting for a worker: 1"]);
    wait_until("a stored sample", || berm.get("/v1/queue").data(200).as_array().unwrap().len() > 1);
    browser.screenshot("workers");
    browser.click("", "Undrain");
    assert_eq!(berm.job_ended(&waiting)["status"], "succeeded");

    browser.click("//nav", "API");
    browser.await_text(".reference", &["/v1/workers"]);
    let document = berm.get("/openapi.json").body;
    let paths = document["paths"].as_object().unwrap();
    let routes: usize = paths.values().map(|methods| methods.as_object().unwrap().len()).sum();
    assert_eq!(browser.evaluate("document.querySelectorAll('.method').length"), routes);
    browser.type_into("//input[@type='search']", "forks");
    browser.click("", "/forks");
    browser.await_text(".reference", &["snapshotId"]);
    browser.screenshot("reference");
    require_only_text(&browser);

    browser.click("", "Sign out");
    browser.type_into("//input", "wrong\n");
    browser.await_text(".problem", &["token"]);
    browser.screenshot("sign-in");
    browser.type_into("//input", &format!(" {} \n", berm.stranger().token));
    browser.click("//nav", "Apps");
    browser.await_text("main", &["No App yet"]);
    let navigation = browser.evaluate("document.querySelector('nav').innerText");
    assert!(!text(&navigation).contains("Workers"));
}
