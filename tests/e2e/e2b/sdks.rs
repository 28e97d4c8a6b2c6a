//! The real SDKs, and the suites that other projects ship. The Python tests are in `tests/e2b`.

use berm_harness::{microvm_driver, mirror_addresses, node_tools, output_of};

use super::setup;

#[test]
fn the_current_python_sdk_works() {
    let files = ["test_both_generations.py", "test_current_generation.py"];
    assert_eq!(setup().start().pytest("current", &files), "19 passed");
}

#[test]
fn the_older_python_sdk_works() {
    assert_eq!(
        setup().start().pytest("older", &["test_main_paths.py", "test_both_generations.py"]),
        "14 passed"
    );
}

#[test]
fn the_javascript_sdk_works() {
    let berm = setup().start();
    let mut node = berm.e2b_program("runtimes/bin/node");
    let report =
        output_of(node.args(["--test", "--test-timeout=180000", "e2b.test.js"]).current_dir(node_tools()));
    assert!(report.contains("# pass 4\n"), "{report}");
}

#[test]
fn both_python_sdks_build_templates() {
    let berm = setup().start();
    assert_eq!(berm.pytest("current", &["test_templates.py"]), "5 passed");
    assert_eq!(berm.stranger().pytest("older", &["test_templates.py"]), "5 passed");
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn the_code_interpreter_works() {
    let mut berm = setup().set("EGRESS_ALLOW_PRIVATE", mirror_addresses()).start();
    let missing = berm
        .e2b("POST", "/sandboxes")
        .json(&serde_json::json!({ "templateID": "code-interpreter-v1" }))
        .send();
    assert!(missing.expect(404)["message"].to_string().contains("berm image build code-interpreter-v1"));
    output_of(&mut berm.cli(&["image", "build", "code-interpreter-v1"]));
    assert_eq!(berm.pytest("current", &["test_code_interpreter.py"]), "9 passed");

    berm.reconfigure(|setup| setup.driver(&microvm_driver()));
    assert_eq!(berm.pytest("current", &["test_code_interpreter_memory.py"]), "1 passed");
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn harbor_scores_its_oracle_1_and_a_wrong_solution_0() {
    let berm = setup().start();
    let jobs = tempfile::tempdir().unwrap();
    for (task, reward) in [("sum", "1"), ("service", "1"), ("wrong", "0")] {
        let mut harbor = berm.e2b_program("e2b-harbor/bin/harbor");
        harbor
            .env("HARBOR_TELEMETRY", "0")
            .env("LITELLM_LOCAL_MODEL_COST_MAP", "True")
            .env("HOME", jobs.path());
        harbor.args([
            "run",
            "--agent",
            "oracle",
            "--env",
            "e2b",
            "--path",
            &format!("harbor/{task}"),
            "--job-name",
            task,
        ]);
        let printed = output_of(harbor.arg("--jobs-dir").arg(jobs.path()));
        let found = berm_harness::bash(
            &jobs,
            &format!("cat {task}/*/verifier/reward.txt {task}/*/exception.txt 2>/dev/null || true"),
        );
        assert_eq!(found, reward, "{printed}");
    }
}

#[test]
fn inspects_checks_pass() {
    assert_eq!(setup().start().pytest("current", &["test_inspect.py"]), "41 passed, 9 xfailed");
}

#[test]
fn langchains_suite_passes() {
    // The suite has 85 checks, and one more that none of them is overridden.
    assert_eq!(setup().start().pytest("current", &["test_langchain.py"]), "86 passed");
}

#[test]
fn pydantic_ais_suite_passes() {
    // This suite runs its async tests through anyio's plugin, and not through that for asyncio.
    let arguments = ["test_pydantic_ai.py", "-p", "no:asyncio"];
    assert_eq!(setup().start().pytest("current", &arguments), "46 passed, 2 skipped");
}
