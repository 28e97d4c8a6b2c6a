//! Searching a real project, beside ripgrep on the same tree, and at ten times the size.

use std::process::Command;

use berm_harness::{Setup, bash, encode, output_of, real_project};
use serde_json::json;

use crate::figures::{medians, milliseconds};

struct Search {
    /// The API's query parameter.
    field: &'static str,
    text: &'static str,
    /// The flags that make ripgrep do the same search.
    flags: &'static str,
}

/// Each search has few matches, so that no page fills and every file is searched.
const SEARCHES: [Search; 2] = [
    Search { field: "content", text: "struct walkbuilder", flags: "-iF" },
    Search { field: "pattern", text: r"fn \w+_ignore_\w+\(", flags: "-s" },
];

pub fn run() {
    let berm = Setup::containers().set("APP_IDLE_SECONDS", 3600).set("ENV_IDLE_SECONDS", 3600).start();
    let folder = tempfile::tempdir().unwrap();
    let project = folder.path().join("project");
    real_project(&project);
    let pack_and_measure = "tar --zstd -cf ../archive .; echo $(find . -type f | wc -l) files, $(du -sm --apparent-size | cut -f1) MiB";
    println!("  {}", bash(&project, pack_and_measure));
    let archive = std::fs::read(folder.path().join("archive")).unwrap();
    let import = |path: &str| {
        berm.request("PUT", &format!("{path}/archive"))
            .body("application/zstd", archive.clone())
            .send()
            .expect(200)
    };
    let search = |path: &str, field: &str, text: &str, status| {
        milliseconds(|| {
            let url = format!("{path}/files?limit=100&{field}={}", encode(text));
            berm.get(&url).expect(status);
        })
    };

    let app = berm.app();
    import(&app.path);
    for Search { field, text, flags } in SEARCHES {
        let ripgrep = || {
            milliseconds(|| {
                let mut command = Command::new("rg");
                command.args(["-n", "--hidden", flags, text, "."]).current_dir(&project);
                output_of(&mut command);
            })
        };
        let [ours, theirs] = medians([&|| search(&app.path, field, text, 200), &ripgrep]);
        println!("  {field}: {ours:.0} ms, ripgrep {theirs:.0} ms: {:.2} times as long", ours / theirs);
    }
    // A line of 200 zeroes and a `!` makes the pattern below backtrack without end.
    app.sh("printf '%0200d!\\n' 0 >0");
    let [refusal] = medians([&|| search(&app.path, "pattern", r"^(0+)+\1$", 400)]);
    println!("  an endless pattern is refused after {refusal:.0} ms");

    // Ten copies are more than an App can store. Under a quota of one CPU, only the short search
    // would get to use two.
    let environment_with_copies = |copies: u32| {
        let environment =
            berm.environment_with(json!({ "name": "x", "resources": { "cpus": 2, "memoryMiB": 4096 } }));
        import(&environment.path);
        environment.sh(&format!(
            "mkdir /one; mv * /one; for n in $(seq {copies}); do cp -a /one $n; done; rm -r /one"
        ));
        // A new agent, whose peak memory is that of the searches alone.
        environment.stop();
        environment.post("/start", json!({})).send().expect(200);
        environment
    };
    let once = environment_with_copies(1);
    let tenfold = environment_with_copies(10);
    let Search { field, text, .. } = SEARCHES[0];
    let [small, large] =
        medians([&|| search(&once.path, field, text, 200), &|| search(&tenfold.path, field, text, 200)]);
    let peak = berm.guests(1).iter().map(|agent| agent.peak_mib()).collect::<Vec<_>>();
    println!(
        "  ten times the files: {large:.0} ms, against {small:.0} ms: {:.1} times as long; the agents' peaks are {peak:?} MiB",
        large / small
    );
}
