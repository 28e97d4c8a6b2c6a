//! The App itself: its template, its limits and its lifecycle.

use std::fs;
use std::process::Command;

use berm_harness::{Setup, column, output_of, refusal_of, text, wait_until};
use rustix::process::Signal;
use serde_json::json;

#[test]
fn a_new_app_is_stopped_and_its_first_start_applies_the_default_template_once() {
    let berm = Setup::containers().start();
    let app = berm.app_with(json!({ "name": "Shop" }));
    let created = app.get("").expect(200);
    assert_eq!(text(&created["template"]), "web");
    assert_eq!(text(&created["sandbox_status"]), "stopped");
    assert!(text(&created["url"]).starts_with("http://shop.localhost:"));
    assert_eq!(
        app.list(""),
        [".agents/skills/judt-apps/SKILL.md", ".gitignore", "package.json", "public/index.html", "server.js"]
    );
    assert_eq!(
        app.sh("git status --short; git fsck --strict; git log --format=%s; find . ! -user editor"),
        "Start from the template web"
    );

    // Waits for the template's home page, then asks for a file outside `public`.
    let serve = "npm start >/dev/null & until curl -s localhost:3000 | grep -o Hello; do sleep 0.1; done; curl -s --path-as-is localhost:3000/..%2fserver.js";
    assert_eq!(app.sh(serve), "Hello\nNot found");
    app.sh("rm -r ./* .git");
    app.stop();
    assert_eq!(app.sh("ls"), "");
}

#[test]
fn the_operator_adds_templates_from_a_folder_or_an_archive() {
    let berm = Setup::containers().start();
    let folder = tempfile::tempdir().unwrap();
    // Makes the template `t`, an archive of `t`, and an archive whose path leaves its folder.
    let script = "mkdir -p t/{.git,node_modules}; cd t; touch .git/junk node_modules/a; echo node_modules >.gitignore
        echo 'echo hi' >run; chmod +x run; ln -s run link; tar -czf ../t.tgz .; tar -Pcf ../bad.tar --transform 's|^|../|' run";
    output_of(Command::new("bash").args(["-ec", script]).current_dir(&folder));
    let add = |id, source| {
        let mut command = berm.berm(&["template", "add", id, "--description", "Ours"]);
        command.arg(folder.path().join(source));
        command
    };
    for (id, source) in [("folder", "t"), ("archive", "t.tgz")] {
        output_of(&mut add(id, source));
        let app = berm.app_with(json!({ "name": "x", "template_id": id }));
        // The App keeps the template's content after the template is deleted.
        output_of(&mut berm.berm(&["template", "delete", id]));
        let expected = "hi\nnode_modules/a\n.agents/skills/judt-apps/SKILL.md .gitignore link run";
        let describe =
            "./link; ls node_modules/a .git/junk 2>/dev/null; git status --short; git ls-files | xargs";
        assert_eq!(app.sh(describe), expected);
    }
    assert!(refusal_of(&mut add("bad", "bad.tar")).contains("would leave the folder"));
    assert_eq!(column(&berm.get("/api/templates").expect(200)["results"], "id"), ["web", "blank"]);
    berm.post("/api/apps", json!({ "name": "x", "template_id": "folder" }))
        .send()
        .error(400, "invalid_request");
}

#[test]
fn an_app_is_renamed_and_deleted() {
    let (berm, app) = super::start();
    let change = |body| app.request("PATCH", "").json(&body).send();
    let changed = change(json!({ "name": "Néw", "slug": "new" })).expect(200);
    assert_eq!(text(&changed["name"]), "Néw");
    assert_eq!(text(&changed["slug"]), "new");
    assert!(text(&changed["updated_at"]) > text(&changed["created_at"]));
    berm.app_with(json!({ "name": "x", "slug": "other" }));
    change(json!({ "slug": "other" })).error(409, "slug_unavailable");
    app.request("DELETE", "").send().expect(200);
    berm.app_with(json!({ "name": "x", "slug": "new" }));
}

#[test]
fn only_requests_about_the_sandbox_start_it() {
    let (_berm, app) = super::start();
    app.request("PUT", "/secrets/A").json(&json!({ "value": "hush" })).send().expect(200);
    app.request("PATCH", "").json(&json!({ "name": "y" })).send().expect(200);
    app.get("/files/.env").error(400, "reserved_path");
    for path in ["", "/commits", "/events", "/secrets"] {
        app.get(path).expect(200);
    }
    assert_eq!(app.events(), ["created:request"]);

    let commit = app.commit("First");
    let requests = [
        app.request("GET", "/files"),
        app.request("PUT", "/files/a").json(&json!({ "content": "" })),
        app.request("GET", "/files/a"),
        app.request("DELETE", "/files/a"),
        app.request("GET", "/git"),
        app.request("GET", "/archive"),
        app.post("/restore", json!({ "commit_id": commit["id"] })),
    ];
    for request in requests {
        app.stop();
        request.send().expect(200);
        assert_eq!(app.status(), "running");
    }
}

#[test]
fn reads_count_as_activity_and_reading_the_app_does_not() {
    let berm = Setup::containers().set("APP_IDLE_SECONDS", 3).start();
    let app = berm.app();
    for _ in 0..25 {
        app.list("");
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
    assert!(!app.events().contains(&"stopping:idle".into()));
    app.await_status("stopped");
}

#[test]
fn a_read_and_a_write_during_a_stop_are_served() {
    let (berm, app) = super::start();
    // The first use of this filter holds the stop's commit until the test ends its `sleep`.
    app.sh("git config filter.slow.clean 'mkdir .git/held && sleep 100; cat'");
    app.sh("echo 'slow filter=slow' >.gitattributes; echo kept >slow");
    app.post("/stop", json!({})).queue();
    let sleep = berm.await_sleep();
    assert_eq!(app.status(), "stopping");
    let write = app.request("PUT", "/files/new").json(&json!({ "content": "x" })).queue();
    std::thread::scope(|scope| {
        let read = scope.spawn(|| app.get("/files/slow"));
        // Gives the read time to arrive while the stop is still held.
        std::thread::sleep(std::time::Duration::from_secs(1));
        sleep.signal(Signal::KILL);
        assert_eq!(read.join().unwrap().expect(200)["content"], "kept\n");
    });
    assert_eq!(app.client.job_ended(&write)["status"], "succeeded");
    assert_eq!(
        app.events()[3..],
        ["stopping:request", "stopped:request", "starting:request", "running:request"]
    );
}

#[test]
fn a_failed_start_shows_its_error_and_is_tried_again_ever_later() {
    let berm = Setup::containers().expecting(&["cannot be read from the store"]).start();
    let app = berm.app();
    // A start fails while the templates are missing from the store.
    let templates = berm.folder().join("store/templates");
    let away = berm.folder().join("away");
    fs::rename(&templates, &away).unwrap();
    let fail_to_start = || {
        app.post("/start", json!({})).send().error(503, "start_failed");
        let error = app.get("").expect(200)["sandbox_error"].take();
        let time = |field: &str| text(&error[field]).parse::<chrono::DateTime<chrono::Utc>>().unwrap();
        (time("retry_at") - time("at")).num_seconds()
    };
    let retry_delays = [fail_to_start(), fail_to_start(), fail_to_start()];
    assert_eq!(retry_delays, [1, 2, 4]);
    assert_eq!(app.status(), "failed");

    fs::rename(away, templates).unwrap();
    app.get("/files").error(503, "start_failed");
    wait_until("the retry", || app.get("/files").status == 200);
    assert!(app.get("").expect(200)["sandbox_error"].is_null());
}

#[test]
fn a_command_has_the_documented_defaults_and_shape() {
    let (_berm, app) = super::start();
    let command =
        app.post("/commands", json!({ "command": "echo ${BASH_VERSION:+bash}; exit 3" })).send().expect(200);
    assert!(text(&command["id"]).starts_with("act_"));
    assert!(text(&command["started_at"]) <= text(&command["finished_at"]));
    assert_eq!(command["app_id"], app.id);
    assert_eq!(command["status"], "completed");
    assert_eq!(command["exit_code"], 3);
    assert_eq!(command["output"], "bash\n");
    assert_eq!(command["truncated"], false);
    for (bytes, truncated) in [(65_536, false), (65_537, true)] {
        let result = app.command(&format!("yes | head -c {bytes}")).send().expect(200);
        assert_eq!(result["truncated"], truncated);
    }
    app.post("/commands", json!({ "command": "x", "timeout_seconds": 0 }))
        .send()
        .error(400, "invalid_request");
}
