//! A workspace of 1 GiB in 30,000 files, both on the host and in an Environment.

use std::fs;
use std::path::{Path, PathBuf};

use berm_harness::{Cluster, Environment, Setup, bash, real_project};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use tempfile::TempDir;

const FILES: usize = 30_000;
const BYTES: usize = 1 << 30;

pub struct Workspace {
    /// Only ever forked.
    pub source: Environment,
    pub berm: Cluster,
    /// Has `tree` and `tree.tar.zst`.
    pub folder: TempDir,
}

/// Each file is a random slice of real source code. There are ten to a folder, and a few large ones
/// have most of the bytes.
fn fill(folder: &Path) {
    real_project(&folder.join("project"));
    bash(folder, "find project -name '*.rs' | sort | xargs cat >text; rm -r project");
    let text = fs::read(folder.join("text")).unwrap();
    let mut random = StdRng::seed_from_u64(1);
    // A file's share of the bytes is its weight. The largest weight is about 200 times the smallest.
    let weights: Vec<_> = (0..FILES).map(|_| random.random_range(0.0..5.3f64).exp()).collect();
    let total: f64 = weights.iter().sum();
    for (number, weight) in weights.iter().enumerate() {
        let path = folder.join(format!("tree/{}/{}/{}", number / 1000, number / 10 % 100, number % 10));
        let length = (BYTES as f64 * weight / total).ceil() as usize;
        let start = random.random_range(0..text.len() - length);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, &text[start..start + length]).unwrap();
    }
}

impl Workspace {
    /// What all checkpoints have ever added to the store.
    pub fn stored_bytes(&self) -> u64 {
        self.berm.database.sql("SELECT sum(bytes) FROM objects")[0].parse().unwrap()
    }

    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fill(folder.path());
        bash(&folder, "tar -C tree -I 'zstd -T0' -cf tree.tar.zst .; sync");
        let berm = Setup::containers().set("ENV_IDLE_SECONDS", 3600).set("CAPACITY_MIB", 110 * 2048).start();
        let source = berm.environment_with(json!({ "name": "source", "resources": { "diskMiB": 20_480 } }));
        let archive = fs::File::open(folder.path().join("tree.tar.zst")).unwrap();
        let imported = source.request("PUT", "/archive").body("application/zstd", archive).send().data(200);
        assert_eq!(imported["files"], FILES);
        source.sh("true");
        source.stop();
        bash("/", "sync");
        Self { source, berm, folder }
    }

    pub fn tree(&self) -> PathBuf {
        self.folder.path().join("tree")
    }

    /// Backs up the tree. Only the first backup reads every file.
    pub fn restic_backup(&self) {
        let script = "export RESTIC_REPOSITORY=restic RESTIC_PASSWORD=baseline RESTIC_CACHE_DIR=restic-cache
            [ -e restic ] || restic init; restic backup --quiet tree";
        bash(&self.folder, script);
    }

    /// Waits out what the worker does after it has answered, which would else slow the other side.
    pub fn settle(&self) {
        // Most compaction begins half a second after a checkpoint.
        std::thread::sleep(std::time::Duration::from_millis(550));
        berm_harness::wait_until("a quiet worker", || self.worker_stays_quiet());
    }

    /// Whether the worker is idle at each of ten looks, 5 ms apart.
    fn worker_stays_quiet(&self) -> bool {
        for _ in 0..10 {
            std::thread::sleep(std::time::Duration::from_millis(5));
            if self.berm.worker(1).pid.is_busy() {
                return false;
            }
        }
        true
    }

    /// Deletes the Environments, and waits until nothing of them is left to slow the next measurement.
    pub fn delete(&self, environments: &[Environment]) {
        for environment in environments {
            environment.request("DELETE", "").send().expect(200);
        }
        let held = "SELECT id FROM sandboxes WHERE worker_id IS NOT NULL";
        berm_harness::wait_until("the guests to end", || {
            self.berm.volumes(1, "live").len() <= self.berm.database.sql(held).len()
        });
        self.settle();
    }
}

/// A script that changes one file of the tree.
pub const CHANGE: &str = "echo $RANDOM >>7/7/7";

/// Makes a Run of [`CHANGE`], and waits until the Run has settled.
pub fn change_one_file(environment: &Environment) {
    let run = environment.run(CHANGE);
    assert_eq!(run["diff"]["files"], json!([{ "path": "7/7/7", "change": "modified" }]), "{run}");
    assert_eq!(run["checkpoint"]["status"], "ready");
}
