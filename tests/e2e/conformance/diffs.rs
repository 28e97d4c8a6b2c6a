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
