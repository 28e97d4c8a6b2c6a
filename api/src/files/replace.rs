//! Replaces one piece of a text file. The file is read, and written back by a job that fails if the file has
//! changed in between.

use axum::body::Body;
use axum::response::Response;
use berm_core::engine::idempotency::Receipt;
use berm_core::workflows::work::FileEdit;
use berm_protocol::agent::Reply;
use berm_protocol::files::{self, FILE_LIMIT, Part};
use berm_protocol::rpc::Operation;
use berm_types::failure::{Code, Failure};
use berm_types::files::Replacement;
use berm_types::id::JobId;

use super::write::{self, EditQuery};
use crate::http::auth::Caller;
use crate::http::body::{self, BodyReader};
use crate::http::check::{self, Check, Checked};
use crate::http::idempotency::Upload;
use crate::http::reply::Result;
use crate::rpc;

impl Check for Replacement {
    const ALLOWS_NUL: bool = true;

    fn check(&self) -> Checked {
        check::require(!self.old.is_empty(), "old", "must not be empty")
    }
}

pub async fn replace(
    upload: Upload,
    owner: &str,
    path: String,
    query: EditQuery,
    body: Body,
) -> Result<Response> {
    let parsed = body::json::<Replacement>(&upload.parts.headers, body).await?;
    let mut file = write::file_edit(&upload, path, &query);
    let request = upload.with_body(parsed.body, parsed.canonical);
    let caller = &request.caller;
    let _turn = caller
        .api
        .edit_turns
        .wait((caller.scope().account_id.clone(), owner.into(), file.path.clone()))
        .await;
    match new_content(&request.caller, owner, &mut file, &request.body).await {
        Ok(content) => {
            let job = JobId::random();
            let mut reader =
                BodyReader::new(&Default::default(), content.into(), FILE_LIMIT, Code::FileLimit)?;
            let sha256 = write::store(&request.caller, &job, &mut reader).await?;
            write::submit_write(&request, job, owner, file, sha256).await
        }
        // A retry finds the text replaced already, and gets the first request's result instead of the error.
        Err(error) => {
            let receipt = Receipt { job_id: None, resource_id: None };
            let earlier = request.record_once(receipt, async |_| Err(error)).await?;
            Ok(request.respond_with_outcome(&earlier, request.caller.api.settings.wait()).await)
        }
    }
}

/// Also makes `file` conditional on the content that was read.
async fn new_content(
    caller: &Caller,
    owner: &str,
    file: &mut FileEdit,
    request: &Replacement,
) -> Result<String> {
    let query = files::Query::Read { path: file.path.clone(), part: Part::Text, if_none_match: Vec::new() };
    let mut replies = rpc::call_sandbox(caller, owner, Operation::Files(query)).await?;
    let Reply::File(info) = replies.next().await? else { return Err(rpc::protocol_violation().into()) };
    check::require(info.line_count.is_some(), "path", "names a file that is not UTF-8 text")?;

    let sha256 = hex::encode(info.sha256);
    let has_given_tag = request.etag.as_deref().is_none_or(|tag| super::normalize_tag(tag) == sha256);
    if !(has_given_tag && file.conditions.are_met_by(Some(&sha256))) {
        let message = "The file has changed since that ETag was read. Read it again.";
        return Err(Failure::new(Code::PreconditionFailed, message).into());
    }
    file.conditions.if_match = Some(vec![sha256]);

    let (bytes, Reply::Done) = replies.collect(FILE_LIMIT as usize).await? else {
        return Err(rpc::protocol_violation().into());
    };
    let text = String::from_utf8(bytes).map_err(|_| rpc::protocol_violation())?;
    Ok(replace_once(&text, &request.old, &request.new)?)
}

fn replace_once(text: &str, old: &str, new: &str) -> Result<String, Failure> {
    let Some(start) = text.find(old) else {
        let has_other_line_ends = text.contains(&old.replace('\n', "\r\n"));
        let hint = if has_other_line_ends { " The file's lines end in CRLF." } else { "" };
        return Err(Failure::invalid(format!("`old` is not in the file.{hint}")));
    };
    // Occurrences may overlap, so the last is searched for from the end.
    check::require(
        text.rfind(old) == Some(start),
        "old",
        "is in the file more than once. Add the text around it",
    )?;
    Ok([&text[..start], new, &text[start + old.len()..]].concat())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_text_that_begins_at_exactly_one_place_is_replaced(text in "[aé]{0,8}", old in "[aé]{1,3}") {
            let places = text.char_indices().filter(|(at, _)| text[*at..].starts_with(&old)).count();
            let expected = (places == 1).then(|| text.replace(&old, "$1"));
            prop_assert_eq!(replace_once(&text, &old, "$1").ok(), expected);
        }
    }
}
