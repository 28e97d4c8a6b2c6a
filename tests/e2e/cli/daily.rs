//! Each command, when all goes well and when it is given bad input.

use berm_harness::{Internet, Setup};
use serde_json::json;

use super::User;

/// Makes `project`, with an ignored folder, an empty folder, an executable, a link and an odd name.
const PROJECT: &str = r#"mkdir -p project/{src,target,empty}; cd project; echo target >.gitignore; echo built >target/out
    echo one >src/a; printf '#!/bin/sh\necho ran "$@"\n' >run; chmod +x run; ln -s src/a link; echo x >'é "odd" name'"#;

#[test]
fn an_environment_is_made_from_a_folder_changed_compared_forked_and_rolled_back() {
    let berm = Setup::containers().start();
    let user = User::new(&berm);
    user.sh(PROJECT);
    let id = user.sh("berm env create base --from project --label team=a");
    assert_eq!(user.sh("berm env show base --json | jq -r .id"), id);
    assert_eq!(user.sh("berm env files base"), ".gitignore\nlink\nrun\nsrc/a\né \"odd\" name");
    assert_eq!(user.sh("berm env files base --search 'o.e$' --glob 'src/*'"), "src/a:1:one");
    assert_eq!(user.sh("berm run base ./run '$HOME' 'a  b' --json"), "ran $HOME a  b --json");
    assert_eq!(
        user.sh("S=hidden-value berm run -e A=1 --secret-env S --cwd /etc base 'echo $A $PWD ${#S}'"),
        "1 /etc 12"
    );
    assert_eq!(user.sh(r"berm run base 'printf \\377\\0' | od -An -tx1"), " ff 00");
    user.fails("berm run base 'exit 7'", 7, "");
    user.fails("echo input | berm run base wc", 0, "standard input is not passed on");
    user.fails("berm run base 'echo hi' --detach", 125, "flags go before");
    user.fails("berm run --timeout 1 base sleep 600", 124, "timed out");
    user.fails("berm run base 'seq 300000' | head -n1", 141, "");

    user.sh("berm env checkpoint base clean; berm run base 'echo two >>src/a; rm run'");
    assert_eq!(
        user.sh("berm env diff base | git -C project apply; cat project/src/a; ls project/run || true"),
        "one\ntwo"
    );
    user.sh(
        "berm env fork base now; berm env fork base then --checkpoint clean; berm env rollback base clean",
    );
    assert_eq!(
        user.sh("for name in base now then; do berm run $name 'xargs <src/a'; done"),
        "one\none two\none"
    );
    assert_eq!(user.sh("berm run -d now 'echo later' >/dev/null; berm env output now"), "later");

    assert_eq!(user.sh("berm env list --label team=a | awk '{ print $1, $3 }'"), "NAME STATUS\nbase ready");
    assert_eq!(user.sh("berm env runs now --json | jq -r '.[0].command'"), "echo later");
    assert_eq!(user.sh("berm env checkpoints base | grep -c ' clean '"), "1");
    user.sh("berm env stop base; berm env start base; berm env events base | grep stopped");
    user.sh("berm job wait $(berm job list --env base --kind rollback --json | jq -r '.[0].id') | grep 'status  *succeeded'");
    user.fails("berm env delete now absent", 1, "no Environment is named \"absent\"");
    assert_eq!(user.sh("berm env delete now then; berm env list --json | jq -r '.[].name'"), "base");
}

#[test]
fn files_are_copied_in_and_out_with_their_modes_and_links() {
    let berm = Setup::containers().start();
    let user = User::new(&berm);
    user.sh(PROJECT);
    for (kind, folder) in [("env", "/workspace"), ("app", "/app")] {
        user.sh(&format!(
            r#"rm -rf out; mkdir out; cd out; berm {kind} create box
            berm {kind} push box ../project deep/copy --all; berm {kind} pull box {folder}/deep/copy
            diff -r --no-dereference ../project copy; test -x copy/run
            berm {kind} push box ../project/src/a into/; berm {kind} push box ../project/run renamed
            berm {kind} pull box into/a; berm {kind} pull box renamed copy/empty; cmp a ../project/src/a; test -x copy/empty/renamed
            berm {kind} pull box 'deep/copy/é "odd" name' - | grep -x x"#
        ));
        user.sh(&format!("berm {kind} push box project/run into; berm {kind} pull box into/run -; berm {kind} push box project/empty hollow"));
        user.sh(&format!("berm {kind} push box project/run hollow; berm {kind} pull box hollow/run -"));
        user.sh(&format!("berm {kind} push box project/empty nest/run"));
        user.fails(&format!("berm {kind} push box project/run nest"), 1, "would replace a folder");
        user.fails(&format!("berm {kind} push box project renamed"), 1, "would replace a file");
        user.fails(&format!("berm {kind} pull box absent"), 1, "not_found");
        user.fails(&format!("berm {kind} pull box ../etc/passwd"), 1, "has `..`");
        user.fails(&format!("berm {kind} push box absent"), 1, "cannot pack absent");
        user.fails(&format!("berm {kind} pull box deep project/run"), 1, "a folder on one side only");
    }
}

#[test]
fn a_git_project_arrives_whole_and_copying_costs_neither_side_a_commit() {
    let berm = Setup::containers().start();
    let user = User::new(&berm);
    let commit = "git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m";
    user.sh(&format!(
        r"git init -q p; cd p; printf '%s\n' build logs objects >.gitignore; mkdir build; touch build/{{kept,junk}} .env.example
        git add -f build/kept .gitignore .env.example; {commit} first; git worktree add -q ../tree
        git init -q inner; (cd inner; {commit} nested); berm env create box --from ."
    ));
    assert_eq!(
        user.sh("berm run box 'git status --short; ls build; git -C inner log --format=%s'"),
        "?? inner/\nkept\nnested"
    );
    user.sh("berm env create tree --from tree");
    assert_eq!(
        user.sh("berm run tree ls -A . build | xargs"),
        ".: .env.example .git .gitignore build build: kept"
    );
    user.fails("berm app create app --from p --all", 0, "names: .env.example\n");

    // Each side makes a commit. Copying in both directions must keep both commits.
    user.sh(&format!(
        "berm run box '{commit} theirs'; cd p; {commit} ours; berm env pull box .; berm env push box ."
    ));
    let both = "cd p; berm env pull box .git theirs.git; git fetch -q theirs.git; git show -s --format=%s HEAD FETCH_HEAD";
    assert_eq!(user.sh(both), "ours\ntheirs");
}

#[test]
fn an_app_is_changed_committed_restored_previewed_and_deployed() {
    let berm = Setup::containers().start();
    let user = User::new(&berm);
    user.sh("berm app create 'My shop'; berm app run my-shop 'echo First >public/index.html'");
    assert!(user.sh("berm app diff my-shop").contains("+First"));
    user.sh("berm app commit my-shop -m first; berm app run my-shop 'echo Second >public/index.html'");
    assert_eq!(user.sh("curl -sSL --noproxy '*' --cookie-jar jar $(berm app preview my-shop)"), "Second");
    let first = user.sh("berm app commits my-shop | awk '$4 == \"first\" { print substr($2, 1, 8) }'");
    assert_eq!(user.sh(&format!("curl -sS --noproxy '*' $(berm app deploy my-shop {first})")), "First");
    assert_eq!(
        user.sh(&format!("berm app restore my-shop {first}; berm app run my-shop cat public/index.html")),
        "First"
    );
    let secret_names = user
        .sh("echo value | berm app secret my-shop KEY; berm app secrets my-shop --json | jq -r '.[].name'");
    assert_eq!(secret_names, "KEY");
    assert_ne!(user.sh("berm app logs my-shop"), "");
    user.fails("berm app run my-shop 'exit 3'", 3, "");
    user.sh("berm app secret my-shop KEY --delete; berm app unpublish my-shop; berm app delete my-shop");

    user.sh(PROJECT);
    let output = user
        .sh("berm app create own --from project >/dev/null; berm app run own 'git status --short; ./run'");
    assert_eq!(output, "ran");
}

#[test]
fn a_repository_is_cloned_and_a_failed_clone_leaves_the_name_free() {
    let internet = Internet::start();
    let berm = internet.behind(Setup::containers()).start();
    let user = User::new(&berm);
    user.fails("berm env create clone --repository https://git.test/absent.git", 1, "404");
    user.sh("berm env create clone --repository https://git.test/project.git --ref v1");
    assert_eq!(user.sh("berm run clone ./link"), "one");
}

#[test]
fn bad_input_names_its_cause_and_no_name_steers_the_terminal() {
    let berm = Setup::containers().start();
    let user = User::new(&berm);
    // Two Environments share a name, so the name is ambiguous.
    let create_twin = || berm.environment_with(json!({ "name": "twin" }));
    let twin = create_twin();
    create_twin();
    user.fails("berm run twin true", 125, &twin.id);
    user.fails("berm env create twin", 1, "already has the name");
    user.fails("berm env create x --cpus 99", 1, "cpus");
    user.fails("berm env create x --from absent", 1, "absent is not a folder");
    user.fails("BERM_TOKEN=wrong berm env list", 1, "unauthenticated");
    user.fails("BERM_TOKEN= berm env list", 1, "BERM_TOKEN must be too");
    user.fails("BERM_URL= BERM_DATA_DIR=. berm env list", 1, "start `berm dev`");
    user.sh("BERM_URL=$BERM_URL/ BERM_TOKEN=$BERM_TOKEN$'\\r\\n' berm env list");

    // A file's name and a command each hold a terminal escape sequence.
    twin.sh("touch $'\\e]0;title\\a'");
    let printed =
        user.sh(&format!("berm env files {0}; berm run {0} true $'\\e[2J'; berm env runs {0}", twin.id));
    assert!(printed.contains("title"), "{printed}");
    assert!(printed.contains("[2J"), "{printed}");
    assert!(!printed.contains('\x1b'), "{printed}");

    // Asks bash's completion function to complete `berm env ro`.
    let completed = "source <(berm completions bash); COMP_WORDS=(berm env ro) COMP_CWORD=2; _berm berm ro env; echo $COMPREPLY";
    assert_eq!(user.sh(completed), "rollback");
}

#[test]
fn a_shell_has_the_terminals_size_and_keys_and_leaves_it_as_it_was() {
    let berm = Setup::containers().start();
    let user = User::new(&berm);
    user.sh("berm env create box");
    user.fails("echo 'echo piped >file; exit 4' | berm shell box", 4, "");
    // `script` gives `berm shell` a terminal and records the screen. The block before the pipe types a
    // command, Ctrl-C and `exit 9`. `stty -g` prints the terminal's settings before and after.
    let printed = user.sh(r#"await() { for _ in {1..1800}; do grep -qs "$1" screen && return; sleep 0.1; done; false; }
        { await '# '; echo 'stty size; cat file; (echo be""gun; exec sleep 600)'; await begun; printf '\3'; echo 'exit 9'; await status; } |
          script -qfc 'stty rows 31 cols 97; stty -g; berm shell box; code=$?; stty -g; echo status $code' screen"#);
    let lines: Vec<_> = printed.lines().map(str::trim).collect();
    for part in ["31 97", "piped", "status 9"] {
        assert!(printed.contains(part), "{printed}");
    }
    let settings_before = lines[0];
    let settings_after = lines[lines.len() - 2];
    assert_eq!(settings_before, settings_after);
}
