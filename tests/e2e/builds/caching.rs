//! What makes a step run again, and what does not.

use berm_harness::{bash, output_of, wait_until};

use super::{Project, run_in, setup};

const DOCKERFILE: &str = "FROM default AS tools\nRUN cat /proc/sys/kernel/random/uuid >/tool\n\
    FROM default\nARG MODE=plain\nCOPY --from=tools /tool /tool\nCOPY kept.txt /\n\
    RUN echo \"$MODE\" \\\n    >/mode\nRUN <<END\ncat /kept.txt >/copy\nEND\n";

/// The steps of a log that changed files, and were not cached.
fn lines_that_ran(log: &str) -> Vec<usize> {
    let steps = log.split("==> Line ").filter(|step| {
        let step = step.to_uppercase();
        (step.contains("(RUN") || step.contains("(COPY")) && !step.contains("CACHED.")
    });
    steps.map(|step| step.split(' ').next().unwrap().parse().unwrap()).collect()
}

#[test]
fn only_a_changed_step_and_those_after_it_run_again() {
    let berm = setup().start();
    let project = Project::new(DOCKERFILE);
    project.write("kept.txt", "one");
    let build = |flags: &[&str]| lines_that_ran(&project.build(&berm, "app", flags));
    assert_eq!(build(&[]), [2, 5, 6, 7, 9]);
    let tool = run_in(&berm, "app", "cat /tool");

    bash(&project.folder, "touch -d yesterday kept.txt; echo unused >other.txt");
    assert_eq!(build(&[]), [0; 0]);
    project.write("kept.txt", "two");
    assert_eq!(build(&[]), [6, 7, 9]);
    bash(&project.folder, "chmod +x kept.txt");
    assert_eq!(build(&[]), [6, 7, 9]);
    assert_eq!(build(&["--build-arg", "MODE=fancy"]), [7, 9]);
    assert_eq!(run_in(&berm, "app", "cat /tool /mode /copy"), format!("{tool}\nfancy\ntwo"));
    assert_eq!(build(&["--target", "tools"]), [0; 0]);
    assert_eq!(build(&["--no-cache"]), [2, 5, 6, 7, 9]);
    assert_ne!(run_in(&berm, "app", "cat /tool"), tool);
    assert_eq!(lines_that_ran(&project.build(&berm.stranger(), "app", &[])), [2, 5, 6, 7, 9]);
}

/// Each form finds every step of the clean file in the cache, and so gives the very same image.
#[test]
fn files_as_people_save_them_build_the_same() {
    let berm = setup().start();
    let project = Project::new(DOCKERFILE);
    project.write("kept.txt", "one");
    let digest = || output_of(&mut project.command(&berm, "app"));
    let expected = digest();
    let lower_case = ["FROM", " AS ", "ARG", "RUN", "COPY"]
        .iter()
        .fold(DOCKERFILE.to_owned(), |text, word| text.replace(word, &word.to_lowercase()));
    let utf_16: Vec<u8> = format!("\u{feff}{DOCKERFILE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (form, content) in [
        ("CRLF", DOCKERFILE.replace('\n', "\r\n").into_bytes()),
        ("a byte-order mark", format!("\u{feff}{DOCKERFILE}").into()),
        ("lower case", lower_case.into()),
        ("a comment in a continued line", DOCKERFILE.replace("\\\n", "\\\n  # Why.\n").into()),
        ("UTF-16", utf_16),
    ] {
        project.write("Dockerfile", content);
        assert_eq!(digest(), expected, "{form}");
    }
    project.write(".dockerignore", "\u{feff}kept.txt\r\n");
    assert!(project.fail(&berm, "app").contains("`kept.txt` was not found"));
    project.write("Dockerfile", b"FROM default\nRUN echo \xe9\n");
    assert!(project.fail(&berm, "app").contains("line 2 of ./Dockerfile is not UTF-8"));
}

#[test]
fn the_collector_keeps_what_an_image_or_a_sandbox_needs_and_then_takes_the_rest() {
    let mut berm = setup().set("GARBAGE_SECONDS", 1).set("GRACE_SECONDS", 1).start();
    let project = Project::new("FROM default\nRUN echo one >/one\nRUN echo two >/two\n");
    project.build(&berm, "app", &[]);
    let app = berm.app_with(serde_json::json!({ "name": "x", "template_id": "blank", "image": "app" }));
    let count = |berm: &berm_harness::Cluster, table: &str| {
        berm.database.sql(&format!("SELECT count(*) FROM {table}")).concat()
    };
    let expire_and_collect = |berm: &berm_harness::Cluster, layers_left: &str| {
        berm.database.sql("UPDATE layers SET used_at = now() - interval '8 days' RETURNING id");
        wait_until("the layers to expire", || count(berm, "layers") == layers_left);
        for _ in 0..3 {
            let before = berm.database.sql("SELECT collected_at::text FROM installation");
            wait_until("a collection", || {
                berm.database.sql("SELECT collected_at::text FROM installation") != before
            });
        }
    };
    expire_and_collect(&berm, "1");
    output_of(&mut berm.berm(&["verify"]));
    output_of(&mut berm.cli(&["image", "delete", "app"]));
    expire_and_collect(&berm, "0");

    // The App has never run, so only its image holds its files.
    berm.wipe_worker(1, true);
    berm.start_worker(1);
    assert_eq!(app.sh("cat /one /two"), "one\ntwo");
    app.request("DELETE", "").send().expect(200);
    wait_until("the store to empty", || count(&berm, "objects WHERE sandbox_id IS NOT NULL") == "0");
}
