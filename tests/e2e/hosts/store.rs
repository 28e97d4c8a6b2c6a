use berm_harness::{Bucket, Fate, Setup, wait_until};

#[test]
fn garbage_is_deleted_from_a_service_without_bulk_delete() {
    let bucket = Bucket::start();
    let setup = Setup::containers().with_small_image().set("GARBAGE_SECONDS", 1).set("GRACE_SECONDS", 5);
    let berm = bucket.behind(setup).start();
    let is_bulk_delete = |request: &str| request.starts_with("POST") && request.contains("?delete");
    bucket.tap.on_steps(move |request| if is_bulk_delete(request) { Fate::Refuse(400) } else { Fate::Pass });
    let environment = berm.environment();
    environment.sh("seq 100000 | tee file");
    assert!(!bucket.sandbox_data().is_empty());
    environment.request("DELETE", "").send().expect(200);
    wait_until("the store to be empty", || bucket.sandbox_data().is_empty());
}
