use berm_harness::{Environment, Setup, column, text};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;

#[track_caller]
pub fn changes(environment: &Environment, script: &str) -> String {
    let run = environment.run(script);
    assert_eq!(run["exitCode"], 0, "{run}");
    let (paths, kinds) = (column(&run["diff"]["files"], "path"), column(&run["diff"]["files"], "change"));
    paths.iter().zip(kinds).map(|(path, kind)| format!("{}:{path}", &kind[..1])).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_write_through_a_mapping_or_by_a_process_that_stays_is_in_the_diff() {
    let berm = Setup::containers().start();
    let environment = berm.environment();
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

/// Git, with its repository out of the way, is the judge.
#[test]
fn random_changes_give_the_diff_that_git_finds() {
    let (berm, mut random) = (Setup::containers().start(), StdRng::seed_from_u64(1));
    let mut environment = berm.environment();
    environment.sh("git init -q --bare /judge; echo '*.x' >.gitignore");
    let git = "git --git-dir /judge --work-tree /workspace";
    for _ in 0..60 {
        let mut script = format!("{git} add -A; before=$({git} write-tree); {{\n");
        for _ in 0..random.random_range(1..6) {
            let mut path = || {
                let depth = random.random_range(1..4);
                (0..depth)
                    .map(|_| *["a", "b", "c", "a", "b", "d.x"].choose(&mut random).unwrap())
                    .collect::<Vec<_>>()
                    .join("/")
            };
            let (one, other) = (path(), path());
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
        // Git's own way of storing objects makes links, after which every file is looked at.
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
