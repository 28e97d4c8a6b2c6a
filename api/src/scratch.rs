//! Moves the uploads of builds and imports into the store and out of it.

use std::fs::File;
use std::io::{Seek, Write};

use anyhow::Result;
use berm_core::builds::scratch_files::{self, ScratchFile};
use berm_storage::{Object, Writer};
use berm_types::failure::Failure;
use berm_types::id::{AccountId, ScratchFileId};
use futures::TryStreamExt;
use sha2::{Digest, Sha256};

use crate::fairness;
use crate::files::write::store_failure;
use crate::http::body::BodyReader;
use crate::state::Api;

/// An upload of unknown length reserves its space in steps of this size.
const RESERVATION_BYTES: i64 = 16 << 20;

/// Stores the body under `name`, within the account's limit. With `sha256`, the body must have that hash.
pub async fn store(
    api: &Api,
    account: &AccountId,
    name: &str,
    body: &mut BodyReader,
    sha256: Option<&str>,
) -> Result<ScratchFile> {
    fairness::release_slot();
    let id = ScratchFileId::random();
    let mut writer = api.store.writer(&Object::scratch(account, &id)).await?;
    let file = match write(api, account, name, &id, body, &mut writer).await {
        Ok((file, found)) if sha256.is_none_or(|wanted| wanted == found) => Ok(file),
        Ok((_, found)) => {
            Err(Failure::invalid(format!("The body's SHA-256 is {found}, and not the one in the path."))
                .into())
        }
        Err(error) => Err(error),
    };
    let stored = async {
        let file = match file {
            Ok(file) => file,
            Err(error) => {
                writer.abort().await;
                return Err(error);
            }
        };
        writer.finish().await.map_err(store_failure)?;
        scratch_files::complete(&api.pool, &file).await?;
        Ok(file)
    };
    let stored = stored.await;
    if stored.is_err() {
        scratch_files::give_up(&api.pool, &id).await.ok();
    }
    stored
}

/// Returns the file and its SHA-256.
async fn write(
    api: &Api,
    account: &AccountId,
    name: &str,
    id: &ScratchFileId,
    body: &mut BodyReader,
    writer: &mut Writer,
) -> Result<(ScratchFile, String)> {
    let limit_mib = api.settings.scratch_mib;
    let mut reserved = ScratchFile { id: id.clone(), bytes: body.announced_bytes.try_into()? };
    if let Err(error) = scratch_files::reserve(&api.pool, account, name, &reserved, limit_mib).await {
        body.discard_briefly().await;
        return Err(error);
    }
    let mut hash = Sha256::new();
    let mut bytes = 0;
    while let Some(chunk) = body.next().await? {
        bytes += i64::try_from(chunk.len())?;
        if bytes > reserved.bytes {
            reserved.bytes = bytes + bytes.min(RESERVATION_BYTES);
            scratch_files::reserve(&api.pool, account, name, &reserved, limit_mib).await?;
        }
        hash.update(&chunk);
        writer.write(chunk).await.map_err(store_failure)?;
    }
    Ok((ScratchFile { id: id.clone(), bytes }, hex::encode(hash.finalize())))
}

/// Copies a file from the store to the temporary folder.
pub async fn download(api: &Api, account: &AccountId, name: &str) -> Result<File> {
    let found = scratch_files::take_into_use(&mut *api.pool.acquire().await?, account, name).await?;
    let found = found.ok_or(Failure::invalid("The uploaded files have expired. Upload them again."))?;
    let mut file = tempfile::tempfile()?;
    let mut chunks = api.store.read(&Object::scratch(account, &found.id), 0).await?;
    while let Some(chunk) = chunks.try_next().await? {
        file.write_all(&chunk)?;
    }
    file.rewind()?;
    Ok(file)
}
