//! Each case is tried as an App's command and as a Run.

use berm_harness::{App, Cluster, Environment, slowness, text, wait_until};
use serde_json::{Value, json};

use super::setup;

/// A place to run scripts: an App or an Environment.
enum Shell {
    App(App),
    Environment(Environment),
}

impl Shell {
    fn both(berm: &Cluster) -> [Self; 2] {
        let small = json!({ "name": "small", "resources": { "memoryMiB": 512 } });
        [Self::App(berm.app()), Self::Environment(berm.environment_with(small))]
    }

    fn client(&self) -> &berm_harness::Client {
        match self {
            Self::App(app) => &app.client,
            Self::Environment(environment) => &environment.client,
        }
    }

    /// Returns the job's id.
    fn start(&self, script: &str, seconds: u32) -> String {
        match self {
            Self::App(app) => {
                app.post("/commands", json!({ "command": script, "timeout_seconds": seconds })).queue()
            }
            Self::Environment(environment) => {
                let run = environment.submit(json!({ "command": script, "timeoutSeconds": seconds }));
                text(&run["jobId"]).into()
            }
        }
    }

    /// The command or the Run, with `code` for its exit code.
    fn outcome(&self, job: &str) -> Value {
        let mut result = self.client().job_ended(job)["result"].take();
        result["code"] = result.get("exit_code").unwrap_or(&result["exitCode"]).clone();
        result
    }

    fn run(&self, script: &str) -> Value {
        self.outcome(&self.start(script, 120))
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let result = self.run(script);
        assert_eq!(result["code"], 0, "{script}: {result}");
        text(&result["output"]).into()
    }
}

fn each_shell(test: impl Fn(&Shell)) {
    let berm = setup().start();
    for shell in &Shell::both(&berm) {
        test(shell);
    }
}

#[test]
fn a_command_ends_with_its_shell_and_its_background_children_live_on() {
    each_shell(|shell| {
        // The child cannot end before the next command, so an answer shows that nothing waited for the child.
        let script = "(until [ -e go ]; do sleep 0.2; done; echo late; touch alive) & echo ok";
        assert_eq!(shell.sh(script), "ok\n");
        assert_eq!(shell.sh("ls; touch go; until [ -e alive ]; do sleep 0.1; done; ls"), "alive\ngo\n");
    });
}

#[test]
fn a_timeout_keeps_the_output_so_far() {
    each_shell(|shell| {
        shell.sh("true");
        let job = shell.start("echo a; sleep 30; echo b", 2 * slowness().min(5));
        let result = shell.outcome(&job);
        assert_eq!(result["status"], "timed_out");
        assert_eq!(result["output"], "a\n");
        assert_eq!(result["code"], json!(null));
        assert_eq!(shell.client().job(&job)["status"], "succeeded");
    });
}

/// Starts two children that are hard to end: the first has its own session, the second ignores SIGTERM.
/// Prints `both` once both run.
const STUBBORN: &str = "setsid sleep 901 & (trap '' TERM; exec sleep 902) & \
    until [ \"$(pgrep -cx sleep)\" = 2 ]; do :; done; echo both; wait";

#[test]
fn a_timeout_leaves_no_descendant() {
    each_shell(|shell| {
        let job = shell.start(STUBBORN, 5 * slowness());
        let result = shell.outcome(&job);
        assert_eq!(text(&result["status"]), "timed_out");
        assert_eq!(text(&result["output"]), "both\n");
        assert_eq!(shell.sh("pgrep -cx sleep || true"), "0\n");
    });
}

#[test]
fn a_cancel_leaves_no_descendant() {
    each_shell(|shell| {
        // Nothing outside a guest can see how far its command has come, so each try waits twice as long.
        let mut head_starts = (0..6).map(|power| std::time::Duration::from_millis(500 << power));
        wait_until("a cancel to find both children", || {
            let job = shell.start(STUBBORN, 120);
            wait_until("the start", || shell.client().job(&job)["status"] == "running");
            std::thread::sleep(head_starts.next().unwrap() * slowness());
            shell.client().post(&format!("/v1/jobs/{job}/cancel"), json!({})).send().expect(200);
            let result = shell.outcome(&job);
            assert_eq!(result["status"], "cancelled");
            assert_eq!(result["code"], json!(null));
            result["output"] == "both\n"
        });
        assert_eq!(shell.sh("pgrep -cx sleep || true"), "0\n");
    });
}

#[test]
fn nothing_waits_for_input() {
    each_shell(|shell| {
        assert_eq!(shell.sh("cat; read -rp 'Sure? ' answer || echo eof"), "eof\n");
        assert_eq!(shell.sh("seq 500 | less | tail -1; git --paginate --version | cut -c1-3"), "500\ngit\n");
        assert_eq!(shell.sh("(read -r answer </dev/tty) 2>/dev/null || echo no terminal"), "no terminal\n");
    });
}

#[test]
fn any_bytes_make_valid_output() {
    each_shell(|shell| {
        assert_eq!(shell.sh(r"printf 'a\0b\xff'"), "a\0b\u{fffd}");
        assert_eq!(shell.sh(r"printf 'a\n\nb\r\nc'"), "a\n\nb\r\nc");
        assert_eq!(shell.sh(r"printf '\xe2\x82'; sleep 0.3; printf '\xac'"), "€");
        assert_eq!(shell.sh("echo out; echo err >&2; echo dev >/dev/stdout"), "out\nerr\ndev\n");
        assert_eq!(shell.run("kill -USR1 $$")["code"], 128 + 10);
    });
}

#[test]
fn endless_output_is_cut_in_bounded_memory() {
    let berm = setup().start();
    let peaks = || ["api", "worker-1"].map(|name| berm.process(name).pid.peak_mib());
    for shell in Shell::both(&berm) {
        shell.sh("true");
        let before = peaks();
        // Prints 247 MiB.
        let result = shell.run("seq 1 30000000; exit 3");
        assert_eq!(result["code"], 3, "{}", result["status"]);
        assert_eq!(result["truncated"], true, "{}", result["status"]);
        assert_eq!(text(&result["output"]).len(), 64 << 10);
        let after = peaks();
        for (after_mib, before_mib) in after.into_iter().zip(before) {
            assert!(after_mib < before_mib + 48, "{before:?} {after:?}");
        }
        // The guest's agent is process 1.
        let agent_peak = shell.sh("awk '/VmHWM/ { print $2 }' /proc/1/status");
        let agent_kib: u32 = agent_peak.trim().parse().unwrap();
        assert!(agent_kib < 32 << 10, "{agent_kib}");
    }
}

#[test]
fn running_out_of_memory_fails_only_that_command() {
    each_shell(|shell| {
        let fill = || {
            shell.run("dd if=/dev/zero of=/dev/null bs=1G count=1 & dd if=/dev/zero of=/dev/null bs=1G count=1 & tail /dev/zero")
        };
        // Under emulation on a busy host, a page's first use is so slow that several commands may time out
        // before memory is full.
        let mut result = fill();
        for _ in 0..3 * slowness() {
            if result["status"] != "timed_out" {
                break;
            }
            result = fill();
        }
        assert_eq!(result["code"], 137, "{result}");
        assert_eq!(result["error"]["code"], "out_of_memory", "{result}");
        assert_eq!(shell.sh("echo next"), "next\n");
    });
}

#[test]
fn forking_without_end_fails_only_that_command() {
    each_shell(|shell| {
        for bomb in ["perl -e 'fork while 1'", ":() { : | : & }; :"] {
            let result = shell.run(bomb);
            let cause = result["error"]["code"].as_str();
            let hit_limit = result["code"] == 137 && matches!(cause, Some("process_limit" | "out_of_memory"));
            // On emulated KVM a fork takes 100 ms, so the timeout may come before the limit.
            assert!(hit_limit || (slowness() > 1 && result["status"] == "timed_out"), "{bomb}: {result}");
            assert_eq!(shell.sh("pgrep -cx 'bash|perl'; true"), "1\n");
        }
    });
}

#[test]
fn a_command_outlasts_the_idle_limit() {
    let berm = setup().set("APP_IDLE_SECONDS", 1).set("ENV_IDLE_SECONDS", 1).start();
    for shell in Shell::both(&berm) {
        assert_eq!(shell.sh("sleep 4; echo done"), "done\n");
    }
}
