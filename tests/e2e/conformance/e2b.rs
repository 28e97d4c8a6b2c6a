use super::setup;

#[test]
fn the_main_paths_of_e2bs_sdk_work() {
    assert_eq!(setup().start().pytest("current", &["test_main_paths.py"]), "1 passed");
}
