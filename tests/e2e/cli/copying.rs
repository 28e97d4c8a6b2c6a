//! What arrives when a folder is copied in or out.

use berm_harness::Setup;

use super::User;

/// Defines the shell function `repository NAME`. The new repository tracks `t.log` but ignores `*.log`.
const REPOSITORY: &str = r#"
    export GIT_AUTHOR_NAME=a GIT_AUTHOR_EMAIL=a@localhost GIT_COMMITTER_NAME=a GIT_COMMITTER_EMAIL=a@localhost
    repository() {
        git init -q -b trunk $1; echo '*.log' >$1/.gitignore; echo old >$1/t.log
        git -C $1 add -f .; git -C $1 commit -qm "Begin $1"
    }"#;

#[test]
fn a_copied_file_that_has_changed_is_newer_than_what_was_built_before() {
    let berm = Setup::containers().start();
    let user = User::new(&berm);
    // Like make: rebuilds `out` only when `in` is newer.
    let build = "[ in -nt out ] && cp in out; cat out";
    let rounds = format!(
        "berm env create a >/dev/null; for v in 1 2 3; do echo $v >in; berm env push a in; berm run a '{build}'; done"
    );
    assert_eq!(user.sh(&rounds), "1\n2\n3");

    // The local file's time does not count, and pushing an unchanged file causes no rebuild.
    user.sh("touch -d 2001-01-01 in new; berm env push a in; berm env push a new");
    assert_eq!(user.sh("berm run a '[ in -nt out ] || echo same; [ new -nt out ] && echo new'"), "same\nnew");

    user.sh("berm run a 'echo 4 >in; touch -d 2001-01-01 in'; echo 3 >out; sleep 0.02; berm env pull a in");
    assert_eq!(user.sh(build), "4");
    assert_eq!(user.sh("berm env pull a in; [ in -nt out ] || echo same"), "same");
}

#[test]
#[ignore = "slow: ops/test slow runs it"]
fn a_repository_arrives_working_wherever_its_parts_are_kept() {
    let berm = Setup::containers().start();
    let user = User::new(&berm);
    // Makes a submodule, worktrees, a clone with borrowed objects and a clone with a separate Git folder.
    user.sh(&format!(
        "{REPOSITORY}; repository library; repository main
        git -C main -c protocol.file.allow=always submodule -q add ../library; git -C main commit -qm Library
        git -C main worktree add -q -b feature ../worktree
        git -C worktree -c protocol.file.allow=always submodule -q update --init
        git clone -q --shared library borrower
        git clone -q --bare library bare.git; git -C bare.git worktree add -q ../of-bare trunk
        git clone -q --separate-git-dir apart.git library apart"
    ));
    for (folder, branch, tracked) in [
        ("worktree", "feature", "library/t.log t.log"),
        ("main", "trunk", "library/t.log t.log"),
        ("main/library", "trunk", "t.log"),
        ("borrower", "trunk", "t.log"),
        ("of-bare", "trunk", "t.log"),
        ("apart", "trunk", "t.log"),
    ] {
        let id =
            user.sh(&format!("echo ignored >{folder}/u.log; berm env create from-$RANDOM --from {folder}"));
        let look = "git fsck --no-dangling 2>&1; git status --short; git branch --show-current; git worktree list | wc -l; ls *.log";
        let worktrees = if folder == "main" { 2 } else { 1 };
        assert_eq!(
            user.sh(&format!("berm run {id} '{look}'")),
            format!("{branch}\n{worktrees}\nt.log"),
            "{folder}"
        );

        user.sh(&format!("berm run {id} 'echo new | tee {tracked} u.log'"));
        let changed = user.sh(&format!("berm env diff {id} --json | jq -r '.files[].path' | xargs"));
        assert_eq!(changed, tracked, "{folder}");
        user.sh(&format!("berm run {id} git commit -qam Change"));
    }
}

#[test]
fn a_worktree_that_a_run_makes_has_its_tracked_files_in_the_diff() {
    let berm = Setup::containers().start();
    let environment = berm.environment();
    environment.sh(&format!("cd /srv; {REPOSITORY}; repository main; git -C main worktree add -q -b other /workspace; git -C /workspace update-index --split-index"));
    assert_eq!(crate::environments::diffs::changes(&environment, "echo new | tee t.log u.log"), "m:t.log");
}

#[test]
fn the_list_of_runs_shows_a_prompt() {
    let berm = Setup::containers().start();
    let listed =
        User::new(&berm).sh("berm env create a --harness true; berm run --prompt a hello; berm env runs a");
    assert!(listed.ends_with(" hello"), "{listed}");
}
