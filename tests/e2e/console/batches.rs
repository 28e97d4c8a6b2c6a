use berm_harness::{Setup, text};
use serde_json::json;

use super::{Console, ENTER, HOSTILE};

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn a_batchs_tasks_are_filtered_read_cancelled_and_retried() {
    let berm = Setup::containers().start();
    let base = berm.environment();
    let tasks = json!([
        { "id": "good", "command": "touch answer" },
        { "id": HOSTILE, "command": "echo $BERM_TASK_ID | tee wrong" },
        { "id": "endless", "command": "sleep 600" },
    ]);
    let recipe = json!({ "check": "cat answer", "collect": ["wrong"] });
    let body = json!({ "base": base.id, "name": "nightly", "recipe": recipe, "tasks": tasks });
    let id = berm.post("/v1/batches", body).fresh_key().send().data(201)["id"].take();
    let console = Console::sign_in(&berm);
    console.choose("//nav", "Batches");
    console.await_text("table", &["1 passed, 1 failed, 1 running"]);
    console.review("batches");
    console.search("weekly");
    console.await_text("main", &["No name or id has that text"]);
    console.search("NIGHT");
    console.choose("", "nightly");
    console.await_text("table", &["good", HOSTILE, "endless"]);
    console.review("batch");
    console.choose("", "Cancel the batch");
    console.answer(&[]);
    console.await_text("main", &["finished", "1 cancelled"]);

    console.search("ENDL");
    console.await_text("tbody tr:only-child", &["endless"]);
    console.search(" ");
    console.focus("//select");
    console.press(&['f']);
    console.await_text("tbody tr", &[HOSTILE]);
    console.focus("//table//a");
    console.press(&[ENTER]);
    console.await_text(".output", &[HOSTILE]);
    console.await_text("main", &["answer: No such file", "+<img"]);
    console.review("task");
    let archive = console.download("task-2.tar.zst", || console.choose("", "Download the collected files"));
    assert_eq!(archive, berm.get(&format!("/v1/batches/{}/tasks/2/files", text(&id))).bytes);
    console.choose("", "Retry");
    console.answer(&[]);
    console.await_text(".facts", &["Attempt\n2"]);
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn an_image_is_built_with_a_live_log() {
    let berm = Setup::containers().start();
    let console = Console::sign_in(&berm);
    console.choose("//nav", "Images");
    console.choose("", "Build an image");
    let dockerfile = format!("FROM default\nRUN echo '{HOSTILE}' $((6 * 7)); sleep 600");
    console.answer(&[("name", "mine"), ("dockerfile", &dockerfile)]);
    console.await_text(".output", &[&format!("{HOSTILE} 42")]);
    console.review("build");
    console.choose("", "Cancel");
    console.await_text("h1", &["cancelled"]);
    console.choose("//nav", "Images");
    console.await_text("main", &["default", "all accounts", "mine", "cancelled"]);
    console.review("images");
    console.search("absent");
    console.await_text("main", &["No such image"]);
    console.search("FAULT");
    console.await_text("table", &["default"]);
}
