use berm_harness::{Environment, Setup, column, text};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;

/// Runs a script and lists its diff, such as `a:new m:edited d:gone` for added, modified and deleted files.
#[track_caller]
pub fn changes(environment: &Environment, script: &str) -> String {
    let run = environment.run(script);
    assert_eq!(run["exitCode"], 0, "{run}");
    let paths = column(&run["diff"]["files"], "path");
    let kinds = column(&run["diff"]["files"], "change");
    let entries: Vec<_> =
        paths.iter().zip(kinds).map(|(path, kind)| format!("{}:{path}", &kind[..1])).collect();
    entries.join(" ")
}

#[test]
fn a_write_through_a_mapping_or_by_a_process_that_stays_is_in_the_diff() {
    let berm = Setup::containers().start();
    let environment = berm.environment();
    // Changes a byte of `a` through a memory mapping, after the file is closed.
    let map = "import mmap, time; f = open('a', 'r+b'); m = mmap.mmap(f.fileno(), 0); f.close(); m[0] += 1";
    assert_eq!(changes(&environment, "echo 1 >a; sleep 0.1"), "a:a");
    assert_eq!(changes(&environment, &format!("python3 -c \"{map}\"; sleep 0.1")), "m:a");
    let staying = format!(
        "python3 -c \"{map}; open('/done', 'w'); time.sleep(999)\" & until [ -e /done ]; do sleep 0.1; done"
    );
    assert_eq!(changes(&environment, &staying), "m:a");
}

#[test]
fn more_writes_than_the_kernel_records_are_all_in_the_diff() {
    let berm = Setup::containers().start();
    let environment = berm.environment();
    environment.sh("mkdir a b");
    assert_eq!(
        changes(&environment, "(cd a; seq 20000 | xargs touch; find -type f -delete); touch b/last"),
        "a:b/last"
    );
}

/// A path of one to three parts, from so few names that paths often collide. `d.x` is ignored.
fn random_path(random: &mut StdRng) -> String {
    let depth = random.random_range(1..4);
    let mut parts = Vec::new();
    for _ in 0..depth {
        parts.push(*["a", "b", "c", "a", "b", "d.x"].choose(random).unwrap());
    }
    parts.join("/")
}

/// Git gives the expected diff, from a repository outside the workspace.
#[test]
fn random_changes_give_the_diff_that_git_finds() {
    let berm = Setup::containers().start();
    let mut random = StdRng::seed_from_u64(1);
    let mut environment = berm.environment();
    environment.sh("git init -q --bare /judge; echo '*.x' >.gitignore");
    let git = "git --git-dir /judge --work-tree /workspace";
    for _ in 0..60 {
        // The script records the tree, makes random changes that may fail, and prints the changed paths.
        let mut script = format!("{git} add -A; before=$({git} write-tree); {{\n");
        for _ in 0..random.random_range(1..6) {
            let one = random_path(&mut random);
            let other = random_path(&mut random);
            let steps = [
                format!("mkdir -p $(dirname {one}); echo $RANDOM >>{one}"),
                format!("mkdir -p $(dirname {one}); echo $RANDOM >new; mv -T new {one}"),
                format!("mkdir -p {one}"),
                format!("rm -r {one}"),
                format!("mv -T {one} {other}"),
                format!("mv -T {one} /away; mv -T {other} {one}; mv -T /away {other}; rm -r /away"),
                format!("cp -aT {one} {other}"),
                format!("chmod +x {one}"),
                format!("ln -sT /nowhere/at-all {one}"),
            ];
            script += &format!("{}\n", steps.choose(&mut random).unwrap());
        }
        script += &format!("}} 2>/dev/null; {git} add -A; {git} diff-index --cached --name-only $before");
        // By default Git stores objects with hard links, and a new link makes berm scan every file.
        let run = environment.run(&script.replace("git --", "git -c core.createObject=rename --"));
        assert_eq!(
            column(&run["diff"]["files"], "path"),
            text(&run["output"]).lines().collect::<Vec<_>>(),
            "{script}"
        );
        if random.random_bool(0.2) {
            environment = environment.fork_with(json!({ "name": "next" }));
        }
    }
}
