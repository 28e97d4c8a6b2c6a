//! Creates the working folder, on the first start and after a command has removed it.

use std::fs;
use std::io;
use std::os::unix::fs::chown;
use std::path::Path;

use berm_guest::protocol::Prepare;

/// An empty repository, as gitrepository-layout(5) describes it. Writing it spares the first
/// start a run of `git init`. Names that end in a slash are folders.
const EMPTY_REPOSITORY: [(&str, &str); 5] = [
    (".git/", ""),
    (".git/objects/", ""),
    (".git/refs/", ""),
    (".git/HEAD", "ref: refs/heads/main\n"),
    (".git/config", "[core]\n\trepositoryformatversion = 0\n\tfilemode = true\n\tbare = false\n"),
];

pub fn ensure(sandbox: &Prepare) -> io::Result<()> {
    let (dir, owner) = (Path::new(&sandbox.workdir), Some(sandbox.user.id));
    if dir.symlink_metadata().is_ok() {
        return Ok(());
    }
    fs::create_dir(dir)?;
    if sandbox.git {
        for (name, content) in EMPTY_REPOSITORY {
            let path = dir.join(name);
            if name.ends_with('/') { fs::create_dir(&path) } else { fs::write(&path, content) }?;
            chown(&path, owner, owner)?;
        }
    }
    // Last, so that the user cannot swap a link in while root still works here.
    chown(dir, owner, owner)
}
