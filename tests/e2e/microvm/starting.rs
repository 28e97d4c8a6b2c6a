use std::collections::HashSet;
use std::fs;
use std::time::{SystemTime, UNIX_EPOCH};

use berm_harness::{in_parallel, wait_until};
use serde_json::json;

use super::setup;

#[test]
fn a_command_runs_under_the_guests_own_kernel() {
    let berm = setup().start();
    let app = berm.app();
    for file in ["/proc/version", "/proc/sys/kernel/random/boot_id", "/proc/cmdline"] {
        assert_ne!(app.sh(&format!("cat {file}")), fs::read_to_string(file).unwrap().trim(), "{file}");
    }
    // Kernel threads show only outside any process namespace.
    assert_eq!(app.sh("cat /proc/2/comm"), "kthreadd");
    let worker_mounts = fs::read_to_string(format!("/proc/{}/mounts", berm.worker(1).pid.id)).unwrap();
    assert!(
        !worker_mounts.lines().any(|mount| mount.contains("/run/berm/")),
        "the host mounts a guest's disk"
    );
}

#[test]
fn guests_from_one_snapshot_have_the_time_and_their_own_randomness() {
    let berm = setup().start();
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
    let apps = in_parallel(8, |_| berm.app());
    let random = in_parallel(8, |number| apps[number].sh("od -An -N16 -tx8 /dev/urandom"));
    assert_eq!(random.iter().collect::<HashSet<_>>().len(), 8);
    let before = now();
    let time: f64 = apps[0].sh("echo $EPOCHREALTIME").parse().unwrap();
    let after = now();
    assert!((before - 1.0..after + 1.0).contains(&time), "{before} {time} {after}");
}

#[test]
fn a_guest_also_boots_without_a_snapshot() {
    let berm = setup().set("WARM_START", false).start();
    let app = berm.app();
    assert_eq!(app.sh("echo cold | tee file"), "cold");
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn a_large_guest_with_several_cpus_starts_warm_with_its_memory_in_order() {
    // A slow host takes long to hibernate this guest at the end.
    let berm = setup().set("DRAIN_SECONDS", 900).start();
    // Memory above 3 GiB lies beyond the gap for devices.
    let environment =
        berm.environment_with(json!({ "name": "large", "resources": { "cpus": 2, "memoryMiB": 4608 } }));
    assert_eq!(environment.sh("nproc; free -g | awk '/Mem/ { print $2 }'"), "2\n4");
}

#[test]
fn the_kernel_uses_cmpxchg16b_only_if_that_leaves_the_flags_sound_and_programs_always_may() {
    let berm = setup().start();
    let environment = berm.environment();
    // Runs this machine code, and prints the flags from bit 24 up, which should all be clear:
    // pushf; popf; mov eax, 0x7c000000; add rsi, rax; cmpxchg16b [rdi]; pushf; pop rax; xor edx, edx; ret
    let stray_flags = environment.sh(r#"python3 -c '
import ctypes, mmap
page = mmap.mmap(-1, 8192, prot=7)
page.write(bytes.fromhex("9c 9d b80000007c 4801c6 480fc70f 9c 58 31d2 c3"))
code = ctypes.addressof(ctypes.c_char.from_buffer(page))
print(ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p)(code)(code + 4096) >> 24)'"#);
    let kernel_uses_cmpxchg16b = environment.sh("cat /proc/cpuinfo").contains(" cx16 ");
    assert!(stray_flags == "0" || !kernel_uses_cmpxchg16b, "{stray_flags}");
    // The level x86-64-v2 includes cmpxchg16b.
    assert!(environment.sh("/lib64/ld-linux-x86-64.so.2 --help").contains("x86-64-v2 (supported"));
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn an_image_that_never_boots_fails_with_a_reason_and_can_be_deleted() {
    let berm = setup().expecting(&["did not start"]).start();
    let digest = "0".repeat(64);
    let cache = std::env::var("BERM_CACHE_DIR").unwrap_or("/var/cache/berm".into());
    // No import makes such an image, so the file is put where a fetched image would be.
    let image = std::path::Path::new(&cache).join("images").join(&digest);
    fs::write(&image, [7; 1 << 16]).unwrap();
    berm.database.sql(&format!(
        "INSERT INTO images VALUES ('{digest}', 1); UPDATE image_names SET digest = '{digest}'"
    ));

    let failing = berm.app();
    let deleted = berm.app();
    let job = deleted.post("/start", json!({})).queue();
    deleted.await_status("starting");
    deleted.request("DELETE", "").send().expect(200);
    assert_eq!(berm.job(&job)["status"], "cancelled");

    let command = failing.command("true").queue();
    let failed = berm.job_ended(&command);
    fs::remove_file(image).unwrap();
    assert!(failed["error"]["message"].as_str().unwrap().contains("mount the image"), "{failed}");
    assert_eq!(failing.status(), "failed");
    failing.request("DELETE", "").send().expect(200);
}

#[test]
fn a_spare_guest_takes_on_a_new_sandbox_or_a_fork_and_keeps_nothing_of_its_rehearsal() {
    let berm = setup().set("SPARE_GUESTS", 1).start();
    // Waits until the worker has made `count` spares in all, and returns the worker's child processes.
    let await_spares = |count| {
        wait_until("spares", || berm.spares_made(1) == count);
        berm.worker(1).pid.children()
    };
    let spares = await_spares(2);
    let app = berm.app_with(json!({ "name": "web" }));
    // The guest must have the App's hostname and files, a clean work tree and an empty `/tmp`.
    let look =
        "hostname; git status --short; ls list server.js 2>/dev/null; ls /tmp; grep -c vdb /proc/partitions";
    let hostname = app.id.replace('_', "-").to_lowercase();
    assert_eq!(app.sh(look), format!("{hostname}\nserver.js\n1"));
    assert!(spares.contains(&berm.guests(1)[0]));
    app.request("DELETE", "").send().expect(200);

    let source = berm.environment_with(json!({ "name": "source" }));
    let sum = source.sh("ls -A; head -c 1M /dev/urandom >data; sha256sum data");
    source.stop();
    let spares = await_spares(4);
    let child = source.fork();
    assert_eq!(child.sh("sha256sum $(ls -A)"), sum);
    assert!(spares.contains(&berm.guests(1)[0]));
    child.stop();

    // A spare that has died costs a start only a second try.
    for spare in await_spares(5) {
        spare.signal(rustix::process::Signal::KILL);
    }
    assert_eq!(child.sh("sha256sum data"), sum);
    child.stop();
}
