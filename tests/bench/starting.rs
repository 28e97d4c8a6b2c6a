//! A MicroVM's start beside a cold boot, and what it then takes of the host's memory.

use berm_harness::{Cluster, Pid, Setup, microvm_driver, wait_until};

use crate::figures::{in_turns, milliseconds, print_sooner};

/// From creating an App to the answer to its first command.
fn first_command(berm: &Cluster) -> f64 {
    let mut created = None;
    let time = milliseconds(|| {
        let app = berm.app();
        assert_eq!(app.sh("echo ready"), "ready");
        created = Some(app);
    });
    let app = created.unwrap();
    app.request("DELETE", "").send().expect(200);
    wait_until("the guest to end", || berm.guests(1).is_empty());
    // The worker replaces its spare meanwhile, which must not slow the other side.
    std::thread::sleep(std::time::Duration::from_secs(2));
    time
}

pub fn run() {
    let driver = microvm_driver();
    let spare = Setup::new(&driver).set("WARM_START", true).set("SPARE_GUESTS", 1).start();
    let warm = Setup::new(&driver).set("WARM_START", true).set("SPARE_GUESTS", 0).start();
    let cold = Setup::new(&driver).set("WARM_START", false).set("SPARE_GUESTS", 0).start();
    let [spare_times, warm_times, cold_times] =
        in_turns(9, [&|| first_command(&spare), &|| first_command(&warm), &|| first_command(&cold)]);
    let measure = format!("a new App's first command on {driver}");
    print_sooner(&measure, "with a cold boot", &[spare_times, cold_times.clone()]);
    print_sooner("with no spare guest", "with a cold boot", &[warm_times, cold_times]);
}

pub fn idling() {
    for (spares, origin) in [(1, "that were spares"), (0, "that were not")] {
        let berm = Setup::new(&microvm_driver()).set("SPARE_GUESTS", spares).start();
        let mut apps = Vec::new();
        for taken in 0..4 {
            wait_until("a spare", || berm.spares_made(1) == spares * (2 + taken));
            let app = berm.app();
            app.sh("true");
            apps.push(app);
        }
        println!("  private memory of idle 2 GiB guests {origin}, after `true`: {:.1?} MiB", idle_mib(&berm));
        for (count, command) in [(1, "git status"), (10, "true")] {
            for _ in 0..count {
                for app in &apps {
                    app.sh(command);
                }
            }
            println!("  then after {count} × `{command}`: {:.1?} MiB", idle_mib(&berm));
        }
    }
}

/// The private memory of each guest, after ten seconds of rest.
fn idle_mib(berm: &Cluster) -> Vec<f64> {
    std::thread::sleep(std::time::Duration::from_secs(10));
    let private = |guest: &Pid| guest.memory_kib("Private_Clean") + guest.memory_kib("Private_Dirty");
    berm.guests(1).iter().map(|guest| private(guest) as f64 / 1024.0).collect()
}
