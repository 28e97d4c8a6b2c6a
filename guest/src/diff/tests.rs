use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use Change::{Added, Deleted, Modified};
use berm_sandbox_os::write_tracker::EVERYTHING;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Advances a newly opened `DiffBase`, which knows only what is stored on disk.
fn advance(state: &Path, dir: &Path, written_paths: &[u8]) -> (Vec<(String, Change)>, Vec<u8>) {
    let writes = RecentWrites { idle_generation: Some(0), written_paths: written_paths.into() };
    let mut patch = Vec::new();
    let changes =
        DiffBase::open(state, true).advance(dir, &mut patch, |_| Ok(writes), Some(PatchFilter::default()));
    let report = changes.unwrap();
    assert_eq!(report.patch_error, None);
    (report.changes, patch)
}

/// Returns the changes that `change` makes after `setup`. Also checks that `git apply` reproduces them from
/// the patch.
fn diff(setup: impl Fn(&Path), change: impl Fn(&Path)) -> Vec<(String, Change)> {
    let [dir, state, copy] = [(); 3].map(|()| tempfile::tempdir().unwrap());
    setup(dir.path());
    advance(state.path(), dir.path(), EVERYTHING);
    change(dir.path());
    let (changes, patch) = advance(state.path(), dir.path(), EVERYTHING);

    setup(copy.path());
    fs::write(state.path().join("patch"), &patch).unwrap();
    let applied = Command::new("git")
        .args(["apply", "--allow-empty"])
        .arg(state.path().join("patch"))
        .current_dir(&copy)
        .output()
        .unwrap();
    assert!(
        applied.status.success(),
        "{}{}",
        String::from_utf8_lossy(&applied.stderr),
        String::from_utf8_lossy(&patch)
    );
    assert_eq!(
        advance(state.path(), copy.path(), EVERYTHING).0.len(),
        0,
        "{}",
        String::from_utf8_lossy(&patch)
    );
    changes
}

fn write(dir: &Path, files: &[(&str, &str)]) {
    for (name, content) in files {
        fs::create_dir_all(dir.join(name).parent().unwrap()).unwrap();
        fs::write(dir.join(name), content).unwrap();
    }
}

fn named(changes: &[(&str, Change)]) -> Vec<(String, Change)> {
    changes.iter().map(|(name, change)| (name.to_string(), *change)).collect()
}

#[test]
fn content_mode_and_link_targets_count_and_times_do_not() {
    let setup = |dir: &Path| {
        write(
            dir,
            &[("edited", "a"), ("rewritten", "a"), ("gone/file", "a"), ("script", "a"), ("turned", "a")],
        );
        symlink("one", dir.join("link")).unwrap();
    };
    let change = |dir: &Path| {
        write(dir, &[("edited", "b"), ("rewritten", "a"), ("new é", "")]);
        fs::remove_dir_all(dir.join("gone")).unwrap();
        fs::set_permissions(dir.join("script"), fs::Permissions::from_mode(0o755)).unwrap();
        for name in ["link", "turned"] {
            fs::remove_file(dir.join(name)).unwrap();
            symlink("two", dir.join(name)).unwrap();
        }
    };
    let expected = [
        ("edited", Modified),
        ("gone/file", Deleted),
        ("link", Modified),
        ("new é", Added),
        ("script", Modified),
        ("turned", Modified),
    ];
    assert_eq!(diff(setup, change), named(&expected));
}

#[test]
fn ignored_files_are_left_out_and_newly_ignored_ones_are_not_deleted() {
    let change =
        |dir: &Path| write(dir, &[(".gitignore", "*.log\r\nout/\r\n"), ("out/a", ""), (".git/HEAD", "")]);
    assert_eq!(diff(|dir| write(dir, &[("old.log", "")]), change), named(&[(".gitignore", Added)]));
}

#[test]
fn a_file_that_git_tracks_is_not_ignored() {
    let setup = |dir: &Path| {
        write(dir, &[(".gitignore", "out/\n"), ("out/kept", "a"), ("out/gone", "a"), ("out/other", "a")]);
        let tracking = Command::new("sh")
            .args(["-c", "git init -q && git add -f out/kept out/gone"])
            .current_dir(dir)
            .status();
        assert!(tracking.unwrap().success());
    };
    let change = |dir: &Path| {
        write(dir, &[("out/kept", "b"), ("out/other", "b")]);
        fs::remove_file(dir.join("out/gone")).unwrap();
    };
    assert_eq!(diff(setup, change), named(&[("out/gone", Deleted), ("out/kept", Modified)]));
}

#[test]
fn a_folder_replaced_by_a_link_to_its_new_place_has_lost_its_files() {
    let change = |dir: &Path| {
        fs::rename(dir.join("a"), dir.join("b")).unwrap();
        symlink("b", dir.join("a")).unwrap();
    };
    let expected = [("a", Added), ("a/file", Deleted), ("b/file", Added)];
    assert_eq!(diff(|dir| write(dir, &[("a/file", "")]), change), named(&expected));
}

#[test]
fn a_file_whose_old_content_was_not_kept_is_in_the_patch_whole() {
    let [dir, state, copy] = [(); 3].map(|()| tempfile::tempdir().unwrap());
    [&dir, &copy].iter().for_each(|folder| write(folder.path(), &[("edited", "old\n"), ("gone", "old\n")]));
    advance(state.path(), dir.path(), EVERYTHING);
    fs::remove_dir_all(state.path().join(FOLDER).join("contents")).unwrap();
    write(dir.path(), &[("edited", "new\n")]);
    fs::remove_file(dir.path().join("gone")).unwrap();

    fs::write(state.path().join("patch"), advance(state.path(), dir.path(), EVERYTHING).1).unwrap();
    let applied =
        Command::new("git").arg("apply").arg(state.path().join("patch")).current_dir(&copy).status();
    assert!(applied.unwrap().success());
    assert_eq!(advance(state.path(), copy.path(), EVERYTHING).0, []);
}

#[test]
fn the_base_of_a_volume_that_has_crashed_is_not_trusted() {
    let [dir, state] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    write(dir.path(), &[("file", "")]);
    advance(state.path(), dir.path(), EVERYTHING);
    drop(DiffBase::open(state.path(), false));
    assert_eq!(advance(state.path(), dir.path(), EVERYTHING).0, named(&[("file", Added)]));
}

#[test]
fn a_sealed_base_looks_only_where_it_is_told_and_an_unsealed_one_everywhere() {
    let [dir, state] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (dir, state) = (dir.path(), state.path());
    advance(state, dir, b"");
    write(dir, &[("a/told", ""), ("a/untold", ""), ("b/untold", "")]);
    let told = format!("{}/a/told\0/elsewhere\0", dir.display());
    assert_eq!(advance(state, dir, told.as_bytes()).0, named(&[("a/told", Added)]));

    let base = DiffBase::open(state, true);
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        drop(base.clean_marker.begin_write().await);
        drop(base.clean_marker.block_writes().await);
    });
    assert_eq!(advance(state, dir, b"").0, named(&[("a/untold", Added), ("b/untold", Added)]));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn git_applies_the_patch_of_any_change(
        files in prop::collection::btree_map(
            "f[a é\"\\\\\t#-]{0,4}",
            prop::array::uniform2(prop::option::of("([ab]\n|\r\n|c|\n){0,30}|[a\0]{0,300}")),
            1..5,
        ),
    ) {
        let state = |side: usize| {
            let files = &files;
            move |dir: &Path| for (name, contents) in files {
                fs::remove_file(dir.join(name)).ok();
                contents[side].iter().for_each(|content| write(dir, &[(name, content)]));
            }
        };
        prop_assert_eq!(diff(state(0), state(1)).len(), files.values().filter(|[old, new]| old != new).count());
    }
}

/// Binary data that is the same for the same seed.
fn noise(seed: u64, length: usize) -> Vec<u8> {
    let words = (0..)
        .map(|number: u64| twox_hash::XxHash3_128::oneshot(&[seed, number].map(u64::to_le_bytes).concat()));
    [0].into_iter().chain(words.flat_map(u128::to_le_bytes)).take(length).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 8, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn git_applies_the_patch_of_any_edit_to_a_large_file(
        edits in prop::collection::vec((any::<prop::sample::Index>(), 0..200_000usize, 0..200_000usize), 1..4),
    ) {
        let before = noise(0, 1_400_000);
        let mut after = before.clone();
        for (seed, (place, removed, added)) in (1..).zip(edits) {
            let start = place.index(after.len());
            after.splice(start..after.len().min(start + removed), noise(seed, added + 1));
        }
        let changes = diff(|dir| fs::write(dir.join("large"), &before).unwrap(), |dir| fs::write(dir.join("large"), &after).unwrap());
        prop_assert_eq!(changes, named(&[("large", Modified)]));
    }
}
