//! Writing and deleting a file, and importing an archive. The content goes to the store before
//! its job is recorded, so that the job can wait for its turn or for a worker.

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

use crate::http::body::{self, Pieces};
use crate::http::check::{Check, Checked};
use crate::http::idempotency::Upload;
use crate::http::reply::Result;

/// JSON can spell one byte as six.
const JSON_LIMIT: u64 = 7 * FILE_LIMIT;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct EditQuery {
    /// Passes any command or Run that is ahead, and what waits behind that.
    immediate: Option<bool>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ImportQuery {
    /// Also deletes what the archive lacks.
    replace: Option<bool>,
    /// Gives new files the present time, which files whose content changes always get.
    touch: Option<bool>,
}

impl Check for EditQuery {}
impl Check for ImportQuery {}

impl Check for NewContent {
    const TAKES_NUL: bool = true;

    fn check(&self) -> Checked {
        let message = format!("The content is {} bytes, and the limit is 1 MiB.", self.content.len());
        if self.content.len() as u64 <= FILE_LIMIT {
            Ok(())
        } else {
            Err(Failure::new(Code::FileLimit, message))
        }
    }
}

fn edit(upload: &Upload, path: String, query: &EditQuery) -> FileEdit {
    let [if_match, if_none_match] =
        [IF_MATCH, IF_NONE_MATCH].map(|name| super::tags(&upload.parts.headers, name));
    FileEdit {
        path,
        conditions: Conditions { if_match, if_none_match },
        immediate: query.immediate.unwrap_or_default(),
    }
}

/// Stores the body as the job's upload, and returns its SHA-256.
pub async fn store(upload: &Upload, job: &JobId, pieces: &mut Pieces) -> Result<String> {
    let (mut writer, mut hash) = (upload.caller.api.store.writer(&Object::upload(job)), Sha256::new());
    let storing = async {
        while let Some(piece) = pieces.next().await? {
            hash.update(&piece);
            writer.write(piece).await.map_err(unstored)?;
        }
        Ok(())
    };
    if let Err::<(), Failure>(failure) = storing.await {
        writer.abort().await;
        return Err(failure.into());
    }
    writer.finish().await.map_err(unstored)?;
    Ok(hex::encode(hash.finalize()))
}

fn unstored(error: anyhow::Error) -> Failure {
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
    let (spec, headers, job) =
        (upload.caller.sandbox(owner).await?.spec, &upload.parts.headers, JobId::random());
    let mut pieces = if body::is_json(headers) {
        let json = Pieces::new(headers, body, JSON_LIMIT, Code::FileLimit)?.all().await?;
        let content = Bytes::from(body::parse::<NewContent>(&json)?.0.content);
        Pieces::new(&Default::default(), content.into(), FILE_LIMIT, Code::FileLimit)?
    } else {
        let limit =
            if spec.profile == Profile::App { FILE_LIMIT } else { (spec.resources.disk_mib as u64) << 20 };
        Pieces::new(headers, body, limit, Code::FileLimit)?
    };
    let sha256 = store(&upload, &job, &mut pieces).await?;
    let (etag, work) =
        (super::etag(&sha256)?, Work::Write { file: edit(&upload, path, &query), sha256: sha256.clone() });
    let mut response = upload.with_body((), sha256).submit_upload(job, owner, work).await?;
    if response.status() == 200 {
        response.headers_mut().insert(ETAG, etag);
    }
    Ok(response)
}

pub async fn delete(upload: Upload, owner: &str, path: String, query: EditQuery) -> Result<Response> {
    let work = Work::DeleteFile { file: edit(&upload, path, &query) };
    upload.with_body((), ()).submit(owner, work).await
}

pub async fn import(upload: Upload, owner: &str, query: ImportQuery, body: Body) -> Result<Response> {
    let (quota, job) =
        ((upload.caller.sandbox(owner).await?.spec.resources.disk_mib as u64) << 20, JobId::random());
    let sha256 =
        store(&upload, &job, &mut Pieces::new(&upload.parts.headers, body, quota, Code::PayloadTooLarge)?)
            .await?;
    upload
        .with_body((), sha256)
        .submit_upload(
            job,
            owner,
            Work::Import {
                replace: query.replace.unwrap_or_default(),
                touch: query.touch.unwrap_or_default(),
            },
        )
        .await
}
