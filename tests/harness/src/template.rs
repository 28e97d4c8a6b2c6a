//! A data folder that is set up once for each build, by the commands that an operator runs, and
//! then copied for each test.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::database::Database;
use crate::{berm, binary, output_of};

/// A folder with `postgres/`, `store/`, `master.key` and an operator's `token`.
pub fn copy() -> TempDir {
    let shared = std::env::temp_dir().join(format!("berm-tests-{}", rustix::process::getuid().as_raw()));
    fs::create_dir_all(&shared).unwrap();
    let (template, stamp, lock) = (shared.join("template"), shared.join("stamp"), shared.join("lock"));
    let lock = File::create(lock).unwrap();
    lock.lock().unwrap();
    let build = format!("{:?} {:?}", binary(), fs::metadata(binary()).unwrap().modified());
    if fs::read_to_string(&stamp).ok().as_ref() != Some(&build) {
        fs::remove_file(&stamp).ok();
        fs::remove_dir_all(&template).ok();
        set_up(&template);
        fs::write(stamp, build).unwrap();
    }
    let folder = tempfile::tempdir_in(shared).unwrap();
    let copy = |part, how| output_of(Command::new("cp").arg(how).arg(template.join(part)).arg(folder.path()));
    copy("postgres", "-a");
    // Nothing in a store is ever written again, so links will do.
    copy("store", "-al");
    copy("token", "-a");
    copy("master.key", "-a");
    folder
}

fn set_up(folder: &Path) {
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
    run("image build");
    run("account create test");
    fs::write(folder.join("token"), run("token create --account test --operator")).unwrap();
    // The client's half of SCRAM is so slow in a debug build that it would take a sixth of the suite's time.
    fs::write(folder.join("postgres/cluster/pg_hba.conf"), "host all all 127.0.0.1/32 password\n").unwrap();
}
