//! The agent's part in a build. No other process runs during these requests, so paths need no guard against
//! a link that changes.

mod root_files;
mod unpacking;

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use anyhow::{Context, Result};
use berm_protocol::agent::{IMAGE_ENV, Reply};
use berm_protocol::builds::packing::{self, Link, Packer};
use berm_protocol::builds::{BuildRequest, ImageFacts};
use berm_protocol::link::MAX_PAYLOAD_BYTES;

use self::root_files::RootFiles;
use crate::blocking_channel::BlockingChannel;
use crate::users::Owner;
use crate::{run_folders, shell};

pub fn answer(request: BuildRequest, channel: &mut BlockingChannel) -> Result<Reply> {
    match request {
        BuildRequest::MakeFolder { path, owner } => {
            // The owner is looked up only if it is needed, because a later step may yet add that user.
            if !Path::new(&path).is_dir() {
                make_folder(path.as_ref(), Owner::named(&owner)?)?;
            }
            Ok(Reply::Done)
        }
        BuildRequest::Unpack(destination) => {
            channel.request_content()?;
            unpacking::unpack(&destination, channel).map(Reply::Count)
        }
        BuildRequest::Pack { sources, max_bytes } => {
            let mut packer = Packer::new(BufWriter::with_capacity(MAX_PAYLOAD_BYTES, channel), max_bytes);
            for source in sources {
                for path in packing::find(&RootFiles, &source)? {
                    packer.add(&RootFiles, &path, Link::Follow)?;
                }
            }
            packer.finish()?.flush()?;
            Ok(Reply::Done)
        }
        BuildRequest::FinishStep { variables } => {
            delete_files_in_memory();
            if let Some(variables) = variables.filter(|variables| *variables != shell::image_variables()) {
                write_variables(&variables).context("store the image's variables")?;
            }
            let facts =
                ImageFacts { variables: shell::image_variables(), has_shell: shell::find().is_some() };
            Ok(Reply::ImageFacts(facts))
        }
    }
}

/// No layer has these files. Without them, the next step sees the same whether or not this one was cached.
fn delete_files_in_memory() {
    run_folders::delete_files();
    for entry in fs::read_dir("/dev/shm").into_iter().flatten().flatten() {
        run_folders::remove(&entry.path());
    }
}

fn write_variables(variables: &BTreeMap<String, String>) -> io::Result<()> {
    let path = Path::new(IMAGE_ENV);
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, variables.iter().map(|(name, value)| format!("{name}={value}\0")).collect::<String>())
}

/// Like `mkdir -p`.
fn make_folder(path: &Path, owner: Owner) -> Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|folder| !folder.is_dir()).collect();
    for folder in missing.into_iter().rev() {
        fs::create_dir(folder).with_context(|| format!("create the folder {}", folder.display()))?;
        chown(folder, Some(owner.uid), Some(owner.gid))?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    Ok(())
}
