//! A data folder that is set up once for each build, by the commands that an operator runs, and
//! then copied for each test.

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::database::Database;
use crate::{bash, berm, binary, output_of};

/// What a template has under the name `default`.
#[derive(Debug, Clone, Copy)]
pub enum DefaultImage {
    /// The real default image, of about 450 MiB.
    Debian,
    /// Only Bash, Git and a few tools.
    Small,
}

/// A folder with `postgres/`, `store/`, `master.key` and an operator's `token`.
pub fn copy(image: DefaultImage) -> TempDir {
    let shared = std::env::temp_dir().join(format!("berm-tests-{}", rustix::process::getuid().as_raw()));
    fs::create_dir_all(&shared).unwrap();
    // Each binary has its own, because `ops/test extended` tests a debug and a release build at the same time.
    let binary_hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(binary());
    let template = shared.join(format!("template-{image:?}-{binary_hash:x}"));
    set_up_unless_current(&template, image);

    let folder = tempfile::tempdir_in(shared).unwrap();
    let parts = ["postgres", "token", "master.key"].map(|part| template.join(part));
    output_of(Command::new("cp").arg("-a").args(parts).arg(folder.path()));
    // Nothing in a store is ever written again, so links will do.
    output_of(Command::new("cp").arg("-al").arg(template.join("store")).arg(folder.path()));
    folder
}

/// A stamp beside the template names the build that made it.
fn set_up_unless_current(template: &Path, image: DefaultImage) {
    let lock = File::create(template.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    let stamp = template.with_extension("stamp");
    let build = format!("{:?} {:?}", binary(), fs::metadata(binary()).unwrap().modified());
    if fs::read_to_string(&stamp).ok().as_ref() != Some(&build) {
        fs::remove_file(&stamp).ok();
        fs::remove_dir_all(template).ok();
        set_up(template, image);
        fs::write(stamp, build).unwrap();
    }
}

fn set_up(folder: &Path, image: DefaultImage) {
    let database = Database::open(&folder.join("postgres"));
    let run = |arguments: &str| {
        output_of(
            berm()
                .args(arguments.split(' '))
                .env("BERM_DATA_DIR", folder)
                .env("BERM_DATABASE_URL", database.url()),
        )
    };
    run("migrate");
    match image {
        DefaultImage::Debian => run("image build"),
        DefaultImage::Small => {
            bash(folder, include_str!("small_image.sh"));
            run(&format!("image import default {}/small.tar", folder.display()))
        }
    };
    run("account create test");
    fs::write(folder.join("token"), run("token create --account test --operator")).unwrap();
    // Each test opens dozens of connections, and hashing a password for each would take much of its time.
    // The tests of `berm dev` use SCRAM.
    fs::write(folder.join("postgres/cluster/pg_hba.conf"), "host all all 127.0.0.1/32 trust\n").unwrap();
    // With small lock tables, the server starts sooner.
    let lock_tables = "max_locks_per_transaction = 10\nmax_pred_locks_per_transaction = 10\n";
    fs::write(folder.join("postgres/cluster/postgresql.auto.conf"), lock_tables).unwrap();
}
