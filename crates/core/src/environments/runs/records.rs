//! Where a Run's output and its patch are kept.
//!
//! The row has the first 64 KiB. A longer record is in the store, in parts that are never rewritten.
//! Output is saved while the Run goes on, and its last bytes wait in the row until they fill a part.

use anyhow::Result;
use berm_storage::{Object, Store};
use berm_types::failure::{Code, Failure};
use berm_types::id::{AccountId, RunId, SandboxId};
use berm_types::string_enum;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use sqlx::PgConnection;

use crate::engine::sandboxes::Sandbox;

/// How much of a Run's output is kept, and the longest patch.
pub const RECORD_LIMIT: usize = berm_types::runs::OUTPUT_LIMIT_BYTES;
const _: () = assert!(RECORD_LIMIT == berm_protocol::agent::PATCH_LIMIT);

string_enum! {
    RecordKind {
        Output,
        Patch,
        /// The archive that was collected after a task. It is always one part, and none of it is in the row.
        Files,
    }
}

/// A Run's output or patch.
#[derive(Debug, Clone, Default)]
pub struct Record {
    /// The first bytes, which are kept in the row.
    pub head: Vec<u8>,
    /// The total length. If `head` is this long, it holds the whole record.
    pub bytes: i64,
    /// The offset at which each part in the store ends. The first begins at 0.
    pub part_ends: Vec<i64>,
    /// What follows the last part.
    pub tail: Vec<u8>,
    /// See [`super::streams`].
    pub stream_switches: Vec<i32>,
    /// What the parts take in the store.
    pub stored_bytes: i64,
}

/// Where the parts of one record are in the store.
#[derive(Clone)]
pub struct RecordAddress {
    pub account: AccountId,
    pub sandbox: SandboxId,
    pub run: RunId,
    pub kind: RecordKind,
}

impl RecordAddress {
    pub fn new(sandbox: &Sandbox, run: &RunId, kind: RecordKind) -> Self {
        Self { account: sandbox.account_id.clone(), sandbox: sandbox.id.clone(), run: run.clone(), kind }
    }

    /// For a Run whose Environment may be deleted. The caller must have checked the token's scope.
    pub async fn find(db: &mut PgConnection, run: &RunId, kind: RecordKind) -> Result<Self> {
        let query = sqlx::query!(
            "SELECT s.id, account_id FROM runs r JOIN sandboxes s ON s.owner_id = environment_id WHERE r.id = $1",
            run.as_str()
        );
        let sandbox = query.fetch_optional(db).await?.ok_or(Failure::not_found("Run"))?;
        Ok(Self { account: sandbox.account_id, sandbox: sandbox.id, run: run.clone(), kind })
    }

    /// The part that begins at the offset `start`.
    pub fn part(&self, start: u64) -> Object {
        let name = if start == 0 { self.kind.to_string() } else { format!("{}.{start}", self.kind) };
        Object::of_run(&self.account, &self.sandbox, &self.run, &name)
    }
}

impl Record {
    /// A record that fits entirely in the row.
    pub fn in_row(head: Vec<u8>) -> Self {
        Self { bytes: head.len() as i64, head, ..Self::default() }
    }

    /// The bytes from `offset` on.
    pub async fn read(
        self,
        store: &Store,
        address: &RecordAddress,
        offset: u64,
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        let rest_of = |bytes: Vec<u8>, skipped: u64| {
            let start = bytes.len().min(skipped as usize);
            stream::iter((start < bytes.len()).then(|| Ok(Bytes::from(bytes).slice(start..))))
        };
        if self.bytes.unsigned_abs() <= self.head.len() as u64 {
            return Ok(rest_of(self.head, offset).boxed());
        }
        let mut parts = Vec::new();
        let mut start = 0;
        for end in self.part_ends.iter().map(|end| end.unsigned_abs()) {
            if offset < end {
                parts.push((address.part(start), offset.saturating_sub(start)));
            }
            start = end;
        }
        let store = store.clone();
        let mut opened = Box::pin(stream::iter(parts).then(move |(object, skipped)| {
            let store = store.clone();
            async move { store.read(&object, skipped).await }
        }));
        // Open the first part here, so that an unreachable store fails the request instead of truncating its
        // body.
        let first = opened.try_next().await?;
        let stored = stream::iter(first.map(Ok)).chain(opened).try_flatten();
        Ok(stored.chain(rest_of(self.tail, offset.saturating_sub(start))).boxed())
    }
}

pub async fn output(db: &mut PgConnection, id: &RunId) -> Result<Record> {
    let query = sqlx::query_as!(
        Record,
        "SELECT output AS head, output_bytes AS bytes, output_parts AS part_ends, output_tail AS tail, stream_switches,
            stored_bytes
        FROM runs WHERE id = $1",
        id.as_str()
    );
    Ok(query.fetch_optional(db).await?.ok_or(Failure::not_found("Run"))?)
}

/// Fails with the cause if the patch could not be kept.
pub async fn patch(db: &mut PgConnection, id: &RunId) -> Result<Record> {
    let query = sqlx::query!("SELECT patch, patch_bytes, patch_error FROM runs WHERE id = $1", id.as_str());
    let row = query.fetch_optional(db).await?.ok_or(Failure::not_found("Run"))?;
    match row.patch_error {
        Some(cause) => Err(Failure::new(Code::DiffFailed, cause).into()),
        None => Ok(Record {
            head: row.patch,
            bytes: row.patch_bytes,
            part_ends: vec![row.patch_bytes],
            ..Record::default()
        }),
    }
}

/// `is_complete` says that the Run prints no more, and that all it has printed is in `output`.
pub async fn save_output(
    db: &mut PgConnection,
    id: &RunId,
    output: &Record,
    is_complete: bool,
) -> Result<()> {
    // A head that has not grown is left alone, so that Postgres need not write it again.
    sqlx::query!(
        "UPDATE runs SET output = CASE WHEN octet_length(output) = octet_length($2::bytea) THEN output ELSE $2 END,
            truncated = $3::bigint > octet_length($2), output_bytes = $3, output_parts = $4, output_tail = $5,
            output_incomplete = NOT $6, stream_switches = $7, stored_bytes = $8
        WHERE id = $1 AND finished_at IS NULL",
        id.as_str(), output.head, output.bytes, &output.part_ends, output.tail, is_complete, &output.stream_switches,
        output.stored_bytes
    ).execute(db).await?;
    Ok(())
}
