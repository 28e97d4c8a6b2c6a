use berm_harness::{Environment, Setup, microvm_driver, output_of, text, wait_until};
use rustix::process::Signal;
use serde_json::json;

use super::{Console, DIALOG, ENTER, HOSTILE};

#[test]
fn an_environment_is_made_run_forked_and_rolled_back_on_its_tree() {
    let berm = Setup::containers().start();
    let console = Console::sign_in(&berm);
    assert_eq!(console.evaluate("location.hash"), "#/");
    console.choose("", "New Environment");
    console.submit(&[("name", HOSTILE), ("memory", "1")]);
    console.await_text("dialog .problem", &["“Memory in MiB” must be"]);
    console.answer(&[("memory", "512")]);
    console.await_text("main", &["512 MiB"]);
    let script = format!(
        "seq 3 >numbers # three lines\nprintf '10%%\\r\\e[32m99%%\\e[0m\\n'; printf %2500s x >long; echo '{HOSTILE}' | tee '<b>'
until [ -e go ]; do sleep 0.1; done; echo ended; exit 3"
    );
    console.send(&script);
    console.await_text(".output .xterm-rows", &["99%\n<img"]);
    let id = text(&berm.get("/v1/environments").data(200)[0]["id"]).to_owned();
    let base = Environment { client: berm.clone(), path: format!("/v1/environments/{id}"), id };
    assert_eq!(base.get("/runs").data(200)[0]["command"], script);
    base.request("PUT", "/files/go?immediate=true").body("text/plain", "").send().expect(200);
    console.await_text(".output .xterm-rows", &[HOSTILE, "ended"]);
    console.await_text(".patch", &["numbers", "+3", "<b>", HOSTILE, "501 more characters"]);
    console.review("run");

    base.sh("echo 4 >>numbers");
    console.visit(&format!("environments/{}/history", base.id));
    let first_run = "//li[contains(., 'seq 3')]";
    console.choose(first_run, "Fork");
    console.await_text("dialog", &["seq 3"]);
    console.answer(&[("name", "child")]);
    // The tree has been drawn again, and the button still has the focus.
    console.await_text(".tree", &["child"]);
    assert_eq!(console.evaluate("document.activeElement.textContent"), "Fork");
    console.choose(first_run, "Roll back");
    console.await_text("dialog", &["seq 3"]);
    console.review("rollback");
    console.answer(&[]);
    assert_eq!(base.sh("xargs <numbers"), "1 2 3");
    base.fork_with(json!({ "name": "experiment", "labels": { "team": HOSTILE } })).sh("date >now");
    console.await_text(".tree", &["Before a rollback", "xargs", "experiment", "date"]);
    let counts = "['li', 'circle', 'path'].map((tag) => document.querySelectorAll(`.tree ${tag}`).length)";
    assert_eq!(console.evaluate(counts), json!([8, 8, 7]));
    console.review("history");

    console.choose("//nav[@class='tabs']", "Runs");
    console.await_text("table", &["echo 4", "exit 0"]);
    console.review("environment");
    base.settled(&base.submit(json!({ "command": "sleep 600", "timeoutSeconds": 1 })));
    console.choose("//nav", "Jobs");
    console.await_text("table", &["exit 3", "seq 3", "timed out", "sleep 600", "experiment"]);
    console.review("jobs");
    console.choose("//table", "sleep 600");
    console.await_text("h1", &["Run", "timed out"]);
    base.submit(json!({ "command": "sleep 700" }));
    console.choose("//nav", "Jobs");
    console.await_text("table", &["running", "sleep 700"]);
    console.choose("//tr[contains(., 'sleep 700')]", "run");
    console.choose("", "Cancel");
    console.await_text("h1", &["cancelled"]);
    assert_eq!(console.evaluate("document.activeElement.tagName"), "MAIN");
    console.choose("//nav", "Environments");
    console.await_text("table", &["child", HOSTILE]);
    console.review("environments");
}

#[test]
fn files_are_browsed_edited_uploaded_and_downloaded_and_no_later_version_is_overwritten() {
    let berm = Setup::containers().start();
    let environment = berm.environment();
    environment.sh(&format!(r"mkdir 'a #?'; printf 'one\r\n' >'a #?/<b>.txt'; echo '{HOSTILE}' >other"));
    let console = Console::sign_in(&berm);
    console.visit(&format!("environments/{}/files", environment.id));
    console.focus("//input[@aria-label='Find text']");
    console.paste("onerror");
    console.await_text("table", &[HOSTILE]);
    console.review("files");
    console.paste(" ");
    console.search("<B>.T");
    console.await_text("tbody tr:only-child", &["a #?/<b>.txt"]);
    console.choose("//table", "<b>.txt");

    let save = |content: &str| {
        console.focus("//textarea");
        console.paste(content);
        console.await_text("[role=status]", &["Not saved"]);
        console.choose("", "Save");
    };
    // What is typed while a save waits is kept, and is no conflict with that save.
    console.focus("//textarea");
    let worker = &berm.process("worker-1").pid;
    worker.signal(Signal::STOP);
    save("two\n");
    console.focus("//textarea");
    console.paste("two\nthree\n");
    worker.signal(Signal::CONT);
    wait_until("the save to end", || {
        console.evaluate("document.querySelector('[aria-disabled=true]')").is_null()
    });
    assert_eq!(environment.sh("cat a*/*"), "two");
    console.await_text("[role=status]", &["Not saved"]);
    console.choose("", "Save");
    console.await_text("[role=status]", &["Saved"]);
    console.review("editor");
    assert_eq!(console.download("_b_.txt", || console.choose("", "Download")), b"two\r\nthree\r\n");
    let shown = || console.evaluate("document.querySelector('textarea').value");
    environment.sh("echo newer | tee a*/*");
    console.choose("", "Download");
    wait_until("the saved draft to give way", || shown() == "newer\n");

    let save_after_another_edit = |their_text: &str| {
        console.focus("//textarea");
        console.paste("mine\n");
        console.await_text("[role=status]", &["Not saved"]);
        environment.sh(&format!("echo {their_text} | tee a*/*"));
        console.choose("", "Save");
    };
    save_after_another_edit("theirs");
    console.await_text("dialog", &["has changed since you began"]);
    console.choose(DIALOG, "Back");
    console.choose("//h2", "All files");
    console.choose("//table", "a #?/");
    console.choose("//table", "<b>.txt");
    console.await_text("[role=status]", &["Not saved"]);
    assert_eq!(shown(), "mine\n");
    console.choose("", "Discard my changes");
    wait_until("their version", || shown() == "theirs\n");
    save_after_another_edit("again");
    console.answer(&[]);
    assert_eq!(environment.sh("cat a*/*"), "mine");

    console.choose("//h2", "All files");
    let folder = tempfile::tempdir().unwrap();
    let local = folder.path().join("other");
    std::fs::write(&local, b"\0\xff").unwrap();
    console.type_into("//input[@type='file']", local.to_str().unwrap());
    console.await_text("dialog", &["exist already: other"]);
    console.answer(&[]);
    assert_eq!(environment.sh("od -An -tx1 other"), " 00 ff");
    console.choose("//table", "other");
    console.await_text("main", &["not text"]);
    console.visit(&format!("environments/{}/files/..%2Flabels", environment.id));
    console.await_text(".problem", &["must be relative"]);
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn settings_prompts_processes_ports_and_metrics_have_their_screens() {
    let berm = Setup::containers().start();
    let environment = berm.environment();
    let console = Console::sign_in(&berm);
    console.visit(&format!("environments/{}/settings", environment.id));
    console.choose("", "Add a variable");
    console.submit(&[("name", "not a name"), ("value", HOSTILE)]);
    console.await_text("dialog .problem", &["name"]);
    console.review("dialog");
    console.answer(&[("name", "NOTE")]);
    console.choose("", "Change the policy");
    console.answer(&[("domains", "a.test, *.b.test")]);
    console.choose("", "Add a credential");
    console.answer(&[("name", HOSTILE), ("domains", "c.test"), ("value", "Bearer hush")]);
    console.choose("", "Set the harness");
    console.answer(&[("command", "cat >>$BERM_SESSION_DIR/log; cat $BERM_SESSION_DIR/log")]);
    console.await_text(
        "main",
        &["NOTE", HOSTILE, "a.test", "*.b.test", "c.test", "Authorization", "SESSION_DIR"],
    );
    console.review("settings");

    console.choose("", "Prompts");
    console.send("Plan.");
    console.await_text(".output", &["Plan."]);
    console.send("Act.");
    console.await_text(".output", &["Plan.Act."]);
    console.visit(&format!("environments/{}/prompts", environment.id));
    console.await_text("table", &["Plan.", "Act.", "Session of"]);
    console.review("prompts");

    console.choose("", "Processes");
    console.choose("", "Start a process");
    console.focus("//input[@name='keepAwake']");
    console.press(&[' ']);
    console.answer(&[("command", "echo $NOTE; exec python3 -m http.server 8000")]);
    console.await_text("table", &["http.server", "running"]);
    console.review("processes");
    console.choose("", "Open a port");
    console.submit(&[("port", "8000")]);
    console.await_text("dialog", &["Open port 8000"]);
    let link = console.evaluate("document.querySelector('dialog a').href");
    let visitor = berm_harness::Visitor::with_link(&berm, text(&link));
    wait_until("the server", || visitor.get("/").status == 200);
    console.choose(DIALOG, "Close");

    console.choose("", "Metrics");
    console.await_text(".charts", &["CPU", "Memory", "Disk"]);
    console.review("metrics");
    console.choose("", "Processes");
    console.focus("//table//a");
    console.press(&[ENTER]);
    console.await_text("main", &[HOSTILE, "GET / HTTP"]);
    console.review("process");
    console.choose("", "End");
    console.await_text("h2", &["ended (exit 143)"]);
    console.choose("", "Events");
    console.await_text("table", &["created"]);
    console.review("events");
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn a_microvm_is_saved_forked_and_rolled_back_with_its_processes() {
    let berm = Setup::new(&microvm_driver()).start();
    let base = berm.environment_with(json!({ "name": "base", "resources": { "memoryMiB": 512 } }));
    let pid = base.sh("sleep 10000 & echo $!");
    let console = Console::sign_in(&berm);
    let answer_with_memory = |values: &[(&str, &str)]| {
        console.focus(&format!("{DIALOG}//input[@name='memory']"));
        console.press(&[' ']);
        console.answer(values);
    };

    console.visit(&format!("environments/{}", base.id));
    console.choose("", "Checkpoint");
    answer_with_memory(&[("name", "warm")]);
    base.sh("pkill -x sleep");

    console.choose("//nav[@class='tabs']", "History");
    console.await_text(".tree", &["warm", "with memory"]);
    let saved = "//li[contains(., 'with memory')]";
    console.choose(saved, "Roll back");
    console.review("rollback-with-memory");
    answer_with_memory(&[]);
    assert_eq!(base.sh("pgrep -x sleep"), pid);

    console.choose(saved, "Fork");
    answer_with_memory(&[("name", "child")]);
    assert_eq!(output_of(&mut berm.cli(&["run", "child", "pgrep -x sleep"])), pid);
}
