//! Writing and deleting a file, and importing an archive. The content goes to the store before
//! its job is recorded, so that the job can wait in the queue or for a worker.

use axum::body::{Body, Bytes};
use axum::http::header::{ETAG, IF_MATCH, IF_NONE_MATCH};
use axum::response::Response;
use berm_core::engine::sandboxes::Profile;
use berm_core::workflows::work::{FileEdit, Work};
use berm_protocol::files::{Conditions, FILE_LIMIT};
use berm_storage::Object;
use berm_types::failure::{Code, Failure};
use berm_types::files::NewContent;
use berm_types::id::JobId;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use utoipa::IntoParams;

use super::{Base, PathRules};
use crate::fairness;
use crate::http::auth::Caller;
use crate::http::body::{self, BodyReader};
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::{Mutation, Upload};
use crate::http::reply::Result;

/// JSON escaping can turn one byte into six.
const JSON_LIMIT: u64 = 7 * FILE_LIMIT;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct EditQuery {
    /// Do not wait for an earlier command or Run, or for the jobs queued behind that command or Run.
    immediate: Option<bool>,
    /// In an Environment, take the path from the root instead of from `/workspace`.
    #[serde(rename = "absolute")]
    _absolute: Option<bool>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ImportQuery {
    /// Also delete the files that are not in the archive.
    replace: Option<bool>,
    /// Set the modification time of new files to now. Files whose content changes always get the current
    /// time.
    touch: Option<bool>,
    /// In an Environment, take the archive's paths from the root instead of from `/workspace`.
    absolute: Option<bool>,
}

impl Check for EditQuery {}

impl Check for ImportQuery {
    fn check(&self) -> Checked {
        let would_wipe_system = self.replace == Some(true) && self.absolute == Some(true);
        check::require(
            !would_wipe_system,
            "replace",
            "excludes `absolute`, because it would delete the system's files",
        )
    }
}

impl Check for NewContent {
    const ALLOWS_NUL: bool = true;

    fn check(&self) -> Checked {
        let message = format!("The content is {} bytes, and the limit is 1 MiB.", self.content.len());
        if self.content.len() as u64 <= FILE_LIMIT {
            Ok(())
        } else {
            Err(Failure::new(Code::FileLimit, message))
        }
    }
}

pub(super) fn file_edit(upload: &Upload, path: String, query: &EditQuery) -> FileEdit {
    let [if_match, if_none_match] =
        [IF_MATCH, IF_NONE_MATCH].map(|name| super::entity_tags(&upload.parts.headers, name));
    FileEdit {
        path,
        conditions: Conditions { if_match, if_none_match },
        immediate: query.immediate.unwrap_or_default(),
    }
}

/// Stores the body as the job's upload, and returns its SHA-256.
pub async fn store(caller: &Caller, job: &JobId, reader: &mut BodyReader) -> Result<String> {
    fairness::release_slot();
    let object = Object::upload(&caller.scope().account_id, job);
    let mut writer = caller.api.store.writer(&object).await?;
    let mut hash = Sha256::new();
    let storing = async {
        while let Some(chunk) = reader.next().await? {
            hash.update(&chunk);
            writer.write(chunk).await.map_err(store_failure)?;
        }
        Ok(())
    };
    if let Err::<(), Failure>(failure) = storing.await {
        writer.abort().await;
        return Err(failure.into());
    }
    writer.finish().await.map_err(store_failure)?;
    Ok(hex::encode(hash.finalize()))
}

pub fn store_failure(error: anyhow::Error) -> Failure {
    tracing::warn!("an upload was not stored: {error:#}");
    Failure::new(Code::StoreUnavailable, "The content could not be written to the store.")
}

pub async fn write(
    upload: Upload,
    owner: &str,
    path: String,
    query: EditQuery,
    body: Body,
) -> Result<Response> {
    let spec = upload.caller.sandbox(owner).await?.spec;
    let headers = &upload.parts.headers;
    let job = JobId::random();
    let mut reader = if body::is_json(headers) {
        let json = BodyReader::new(headers, body, JSON_LIMIT, Code::FileLimit)?.read_to_end().await?;
        let content = Bytes::from(body::parse::<NewContent>(&json)?.body.content);
        BodyReader::new(&Default::default(), content.into(), FILE_LIMIT, Code::FileLimit)?
    } else {
        let limit =
            if spec.profile == Profile::App { FILE_LIMIT } else { (spec.resources.disk_mib as u64) << 20 };
        BodyReader::new(headers, body, limit, Code::FileLimit)?
    };
    let sha256 = store(&upload.caller, &job, &mut reader).await?;
    let file = file_edit(&upload, path, &query);
    submit_write(&upload.with_body((), sha256.clone()), job, owner, file, sha256).await
}

/// The file's new content must be in the store as the job's upload.
pub(super) async fn submit_write<T>(
    request: &Mutation<T>,
    job: JobId,
    owner: &str,
    file: FileEdit,
    sha256: String,
) -> Result<Response> {
    let etag = super::etag(&sha256)?;
    let mut response = request.submit_upload(job, owner, Work::Write { file, sha256 }).await?;
    if response.status() == 200 {
        response.headers_mut().insert(ETAG, etag);
    }
    Ok(response)
}

pub async fn delete(upload: Upload, owner: &str, path: String, query: EditQuery) -> Result<Response> {
    let work = Work::DeleteFile { file: file_edit(&upload, path, &query) };
    upload.with_body((), ()).submit(owner, work).await
}

pub async fn import(
    upload: Upload,
    owner: &str,
    rules: PathRules,
    query: ImportQuery,
    body: Body,
) -> Result<Response> {
    let absolute = Base::of(query.absolute, rules)? == Base::Root;
    let disk_bytes = (upload.caller.sandbox(owner).await?.spec.resources.disk_mib as u64) << 20;
    let job = JobId::random();
    let mut reader = BodyReader::new(&upload.parts.headers, body, disk_bytes, Code::PayloadTooLarge)?;
    let sha256 = store(&upload.caller, &job, &mut reader).await?;
    let work = Work::Import {
        replace: query.replace.unwrap_or_default(),
        touch: query.touch.unwrap_or_default(),
        absolute,
    };
    upload.with_body((), sha256).submit_upload(job, owner, work).await
}
