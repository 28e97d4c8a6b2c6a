//! A build's log: a heading for each step, and the lines that the steps print.

use anyhow::Result;
use berm_types::id::BuildId;
use chrono::{DateTime, Utc};
use sqlx::{PgConnection, PgPool};

/// The most output of steps that one build keeps. Each line counts with [`LINE_OVERHEAD`].
pub const OUTPUT_LIMIT: i64 = 16 << 20;
const LINE_OVERHEAD: i64 = 32;

pub struct Line {
    pub text: String,
    pub created_at: DateTime<Utc>,
}

/// Adds a line of berm's own, whatever the log's size.
pub async fn note(db: &mut PgConnection, build: &BuildId, text: &str) -> Result<()> {
    insert(db, build, &[text.replace(['\0', '\n'], " ")], 0).await
}

/// Adds lines that a step has printed. Past the limit, they are dropped, and the log says so once.
pub async fn append_output(db: &mut PgConnection, build: &BuildId, lines: &[String]) -> Result<()> {
    let query = sqlx::query_scalar!(
        "SELECT log_bytes FROM builds WHERE id = $1 AND log_bytes <= $2",
        build.as_str(),
        OUTPUT_LIMIT
    );
    let Some(earlier_bytes) = query.fetch_optional(&mut *db).await? else { return Ok(()) };
    let bytes = lines.iter().map(|line| line.len() as i64 + LINE_OVERHEAD).sum();
    insert(db, build, lines, bytes).await?;
    if earlier_bytes + bytes > OUTPUT_LIMIT {
        note(
            db,
            build,
            &format!("The log has reached {} MiB. Further output is left out.", OUTPUT_LIMIT >> 20),
        )
        .await?;
    }
    Ok(())
}

/// A finished build gets no more lines, so that a reader who has seen its end has seen its whole log.
async fn insert(db: &mut PgConnection, build: &BuildId, lines: &[String], bytes: i64) -> Result<()> {
    sqlx::query!(
        "WITH counted AS (
            UPDATE builds SET log_lines = log_lines + cardinality($2::text[]), log_bytes = log_bytes + $3
            WHERE id = $1 AND finished_at IS NULL RETURNING log_lines - cardinality($2::text[]) AS first
        )
        INSERT INTO build_logs (build_id, number, text)
        SELECT $1, first + position - 1, text FROM counted, unnest($2::text[]) WITH ORDINALITY AS line (text, position)",
        build.as_str(),
        lines,
        bytes
    )
    .execute(db)
    .await?;
    Ok(())
}

/// Up to `limit` lines, after the first `offset`.
pub async fn read(pool: &PgPool, build: &BuildId, offset: i64, limit: i64) -> Result<Vec<Line>> {
    let query = sqlx::query_as!(
        Line,
        "SELECT text, created_at FROM build_logs WHERE build_id = $1 AND number >= $2 ORDER BY number LIMIT $3",
        build.as_str(),
        offset,
        limit
    );
    Ok(query.fetch_all(pool).await?)
}
