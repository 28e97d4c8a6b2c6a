//! Sandboxes from built images.

use berm_harness::{bash, column, output_of, run_examples, source, text};
use serde_json::json;

use super::{Project, setup};

const DOCKERFILE: &str = r#"FROM default
RUN useradd --create-home --uid 1500 ada
ENV GREETING=hello
USER ada
WORKDIR /srv/app
RUN echo one >kept
ENTRYPOINT ["/bin/sh", "-c"]
CMD ["echo $(whoami) $PWD $GREETING $OF_SANDBOX >/tmp/started; sleep 1000"]
"#;

#[test]
fn runs_keep_their_defaults_unless_asked_and_e2b_sandboxes_follow_the_image() {
    let berm = setup().start();
    let project = Project::new(DOCKERFILE);
    project.build(&berm, "app", &["--disk-mib", "2048"]);
    let image = berm.get("/v1/images/app").data(200);
    assert_eq!([&image["config"]["user"], &image["config"]["workdir"]], ["ada", "/srv/app"]);
    assert_eq!(image["config"]["entrypoint"], json!(["/bin/sh", "-c"]));

    let who = "echo $(whoami) $PWD $GREETING; ls /tmp";
    let plain = berm.environment_with(json!({ "name": "plain", "image": "app" }));
    assert_eq!(plain.read()["status"], "ready");
    assert_eq!(plain.read()["resources"]["diskMiB"], 2048);
    assert_eq!(plain.sh(who), "root /workspace hello");
    let larger = json!({ "name": "x", "image": "app", "resources": { "diskMiB": 4096 } });
    assert!(berm.post("/v1/environments", larger).send().error(400, "invalid_request").contains("2048"));

    let asking =
        berm.environment_with(json!({ "name": "asking", "image": "app", "useImageDefaults": true })).fork();
    assert_eq!(asking.sh(who), "ada /srv/app hello");
    assert_eq!(column(&asking.run("echo two >>kept")["diff"]["files"], "path"), ["kept"]);
    output_of(berm.cli(&["env", "pull", &asking.id, "/srv/app/kept"]).current_dir(&project.folder));
    assert_eq!(bash(&project.folder, "cat kept"), "one\ntwo");

    let sandbox = berm.e2b_sandbox(json!({ "templateID": "app", "envVars": { "OF_SANDBOX": "given" } }));
    let started = "echo $(whoami) $PWD; until [ -s /tmp/started ]; do sleep 0.1; done; cat /tmp/started";
    assert_eq!(sandbox.sh(started), "ada /srv/app\nada /srv/app hello given");
}

#[test]
fn a_step_keeps_no_files_in_memory_and_a_sandbox_has_a_hosts_file_and_finds_the_latest_tag() {
    let berm = setup().start();
    let first = "RUN mkdir /run/app; touch /run/app/file /dev/shm/file; rm /etc/hosts";
    let second = "RUN find /run/app /dev/shm >/found";
    Project::new(&format!("FROM default\n{first}\n{second}\n")).build(&berm, "app", &[]);
    let environment = berm.environment_with(json!({ "name": "x", "image": "app:latest" }));
    assert_eq!(environment.sh("cat /found; head -n1 /etc/hosts"), "/run/app\n/dev/shm\n127.0.0.1 localhost");

    // Without Docker, this folder is the user's own.
    assert!(environment.run("mkdir /run/docker; touch /run/docker/mine; exit 1")["error"].is_null());
    assert_eq!(environment.sh("ls /run/docker"), "mine");
}

#[test]
fn an_app_and_its_deployments_run_on_the_image_that_it_chose() {
    let berm = setup().expecting(&["did not start"]).start();
    // The image has lost the App's usual user.
    Project::new("FROM default\nRUN userdel -r editor 2>/dev/null; echo built >/marker\nENV MODE=custom\n")
        .build(&berm, "app", &[]);
    let app = berm.app_with(json!({ "name": "x", "image": "app" }));
    assert_eq!(app.get("").expect(200)["image"], "app");
    let package = json!({ "scripts": { "build": "test $(cat /marker)-$MODE = built-custom", "start": "node server.js" } });
    app.write("package.json", package.to_string().as_bytes()).send().expect(200);
    assert_eq!(app.sh("echo $(whoami) $MODE; cat /marker"), "editor custom\nbuilt");
    app.stop();
    assert_eq!(app.post("/deployments", json!({})).send().expect(200)["status"], "live");

    Project::new("FROM default\nRUN rm /usr/bin/git\n").build(&berm, "bare", &[]);
    let berm_error = berm.app_with(json!({ "name": "y", "image": "bare" })).command("true").send().body;
    assert!(text(&berm_error["error"]["message"]).contains("must have Bash and Git"), "{berm_error}");
}

#[test]
fn the_manuals_example_works() {
    let berm = setup().start();
    let folder = tempfile::tempdir().unwrap();
    let page = std::fs::read_to_string(source("docs/users/images.md")).unwrap();
    run_examples(page.split("\n## ").next().unwrap(), "mkdir", berm.shell().current_dir(&folder));
}
