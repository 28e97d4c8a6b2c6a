//! The real SDKs, and the suites that other projects ship. The Python tests are in `tests/e2b`.

use berm_harness::{node_tools, output_of};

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
