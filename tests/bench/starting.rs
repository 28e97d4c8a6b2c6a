//! A warm start beside a cold boot.

use berm_harness::{Cluster, Setup, microvm_driver};

use crate::{medians, milliseconds};

/// From creating an App to the answer to its first command.
fn first_command(berm: &Cluster) -> f64 {
    let mut app = None;
    let time = milliseconds(|| assert_eq!(app.insert(berm.app()).sh("echo ready"), "ready"));
    app.inspect(|app| drop(app.request("DELETE", "").send().expect(200)));
    berm_harness::wait_until("the guest to end", || berm.guests(1).is_empty());
    time
}

pub fn run() {
    let driver = microvm_driver();
    let [warm, cold] = [true, false].map(|warm| Setup::new(&driver).set("WARM_START", warm).start());
    let [warm, cold] = medians([&|| first_command(&warm), &|| first_command(&cold)]);
    println!("  {driver}: warm start {warm:.0} ms, cold boot {cold:.0} ms: {:.1} times sooner", cold / warm);
}
