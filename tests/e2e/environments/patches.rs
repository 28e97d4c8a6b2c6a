//! Patches and lists of Runs, when there is much in them.

use std::fs;
use std::path::Path;

use berm_harness::{Environment, bash, column, in_parallel, text};
use serde_json::{Value, json};

use super::start;

/// Applies a Run's patch in `folder`, and returns the patch.
#[track_caller]
fn apply(environment: &Environment, run: &Value, folder: &Path) -> String {
    let patch = environment.client.get(&format!("/v1/runs/{}/diff", text(&run["id"])));
    patch.expect(200);
    fs::write(folder.join(".patch"), &patch.bytes).unwrap();
    bash(folder, "git apply --whitespace=nowarn .patch");
    String::from_utf8(patch.bytes).unwrap()
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn a_patch_reproduces_changes_to_files_of_any_size() {
    let (_berm, environment) = start();
    let copy = tempfile::tempdir().unwrap();
    let describe = "sha256sum *; stat -c '%n %A' * | cut -d' ' -f1,2 | cut -c-20";
    // Runs a script, applies the Run's patch to the local copy, and requires the same files on both sides.
    let change = |script: &str| {
        let run = environment.run(&format!("{script}; {describe}"));
        let patch = apply(&environment, &run, copy.path());
        assert_eq!(bash(&copy, describe), text(&run["output"]).trim_end(), "{script}");
        patch
    };
    change("seq 200000 >big.sql");
    assert!(change("echo x >>big.sql").ends_with(" 200000\n+x\n"));

    // `data` grows too large for any patch to hold, but each change to `data` fits.
    for _ in 0..3 {
        change("head -c 30M /dev/urandom >>data");
    }
    // Overwrites four bytes in the middle, then shifts the whole content by a new first line.
    let edit = "printf edit | dd of=data bs=1 seek=50000000 conv=notrunc status=none; (echo start; cat data) >new; mv new data";
    assert!(change(edit).len() < 1 << 20);
    change("chmod +x data; seq 2000000 >big.sql");
    change("seq 5 >big.sql; rm data");
}

#[test]
fn a_secret_is_masked_in_a_large_file_too() {
    let (_berm, environment) = start();
    let copy = tempfile::tempdir().unwrap();
    let write = r#"(head -c 9M /dev/zero; echo "$KEY") >large"#;
    let queued = environment.submit(json!({ "command": write, "secretEnv": { "KEY": "hidden-value" } }));
    let run = environment.settled(&queued);
    apply(&environment, &run, copy.path());
    assert_eq!(bash(&copy, r"tr -d '\0' <large"), "[secret:KEY]");
}

#[test]
fn a_file_that_no_patch_can_hold_fails_the_patch_and_is_still_listed() {
    let (berm, environment) = start();
    let run = environment.run("truncate -s 1T huge; echo small >small");
    assert_eq!(run["exitCode"], 0);
    assert_eq!(run["error"]["code"], "diff_failed");
    assert_eq!(column(&run["diff"]["files"], "path"), ["huge", "small"]);
    let message = berm.get(&format!("/v1/runs/{}/diff", text(&run["id"]))).error(422, "diff_failed");
    assert!(message.contains("`huge`") && message.contains("4 GiB"), "{message}");
    assert_eq!(environment.run("echo more >>small")["error"], json!(null));
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn a_page_of_runs_or_jobs_is_bounded_by_size_and_the_pages_have_them_all() {
    let (berm, environment) = start();
    // Rewrites 1,500 files with long paths, so each Run has a large list of changes.
    let change = "mkdir -p $(seq -s/ 100 160); cd $(seq -s/ 100 160); for name in {1..1500}; do echo $RANDOM$SRANDOM >$name; done";
    let mut runs = Vec::new();
    for _ in 0..12 {
        let run = environment.run(change);
        runs.push(text(&run["id"]).to_owned());
    }
    let before = berm.process("api").pid.peak_mib();
    for list in [format!("{}/runs?limit=100", environment.path), "/v1/jobs?kind=run&limit=100".into()] {
        in_parallel(16, |_| {
            let mut found = Vec::new();
            let mut cursor = Some(String::new());
            while let Some(next) = cursor {
                let page = berm.get(&format!("{list}&cursor={next}"));
                assert!(page.bytes.len() < 1 << 20, "{}", page.bytes.len());
                let rows = page.data(200);
                for row in rows.as_array().unwrap() {
                    // A job holds its Run in `result`.
                    let run = row.get("result").unwrap_or(row);
                    found.push(text(&run["id"]).to_owned());
                }
                cursor = page.body["nextCursor"].as_str().map(String::from);
            }
            assert!(found.iter().eq(runs.iter().rev()));
        });
    }
    assert!(berm.process("api").pid.peak_mib() < before + 96);
}
