use super::setup;
use crate::environments::diffs::changes;

#[test]
fn a_diff_has_what_its_run_changed_by_whatever_way() {
    let berm = setup().start();
    let source = berm.environment();
    assert_eq!(changes(&source, "mkdir -p a/b; echo 1 | tee a/b/c a/d e"), "a:a/b/c a:a/d a:e");
    let child = source.fork();
    assert_eq!(changes(&child, "echo 2 >>a/b/c; rm e; chmod +x a/d"), "m:a/b/c m:a/d d:e");
    assert_eq!(changes(&child, "ln a/d /twin; echo 3 >>/twin; rm /twin; mv a/b f"), "d:a/b/c m:a/d a:f/c");

    source.request("PUT", "/files/e").body("application/octet-stream", "by the API").send().expect(200);
    assert_eq!(changes(&source.fork(), "echo 4 >>a/d; echo -n 'by the API' >e"), "m:a/d");
}

#[test]
fn the_patch_across_runs_has_the_net_change_since_any_checkpoint() {
    let berm = setup().start();
    let environment = berm.environment();
    let first = environment.run("echo 1 | tee edited gone reverted; echo ignored >.gitignore");
    let since_first = format!("/diff?from={}", berm_harness::text(&first["checkpoint"]["snapshotId"]));
    assert_eq!(environment.get(&since_first).bytes, b"");

    environment.sh("echo 2 | tee edited reverted passing ignored; rm gone");
    environment.sh(r"echo 1 >reverted; rm passing; printf '\0\1' >binary");
    environment.request("PUT", "/files/uploaded").body("text/plain", "3\n").send().expect(200);
    environment.stop();
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(".patch"), environment.get(&since_first).bytes).unwrap();
    let apply = "echo 1 | tee edited gone reverted >/dev/null; git apply .patch; echo *; cat [eru]* | xargs; wc -c <binary";
    assert_eq!(berm_harness::bash(&folder, apply), "binary edited reverted uploaded\n2 1 3\n2");

    // The comparison has left the Environment as it was.
    assert_eq!(changes(&environment, "echo 4 >edited"), "m:edited");
    environment.fork().get(&since_first).error(404, "not_found");
}
