//! Listing and searching files.

use berm_core::db::page::Page;
use berm_protocol::agent::Reply;
use berm_protocol::files::{self, ListedFile, Listing, MATCH_CHARS, MATCHES_PER_FILE, Search};
use berm_protocol::rpc::Operation;
use berm_types::files::{ListedAppFile, Match};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use super::{Base, PathRules};
use crate::http::auth::Caller;
use crate::http::check::{self, Check, Checked};
use crate::http::reply::Result;
use crate::rpc;

#[derive(Clone, Copy, Default, PartialEq, Deserialize, ToSchema)]
pub enum Sort {
    #[default]
    #[serde(rename = "path")]
    Path,
    #[serde(rename = "-path")]
    PathReversed,
    #[serde(rename = "size")]
    Size,
    #[serde(rename = "-size")]
    SizeReversed,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct FileQuery {
    /// List only the files under this folder.
    path: Option<String>,
    /// In an Environment, take `path` and `glob` from the root instead of from `/workspace`, and list absolute
    /// paths.
    absolute: Option<bool>,
    /// A glob, matched from the working folder. Supports `*`, `**`, `?`, `[…]` and `{a,b}`.
    glob: Option<String>,
    /// Text to find within a line, ignoring case.
    content: Option<String>,
    /// A Perl-style regular expression to find within a line.
    pattern: Option<String>,
    /// List each subfolder in place of its files, with a size of 0 and a path that ends in `/`.
    shallow: Option<bool>,
    #[param(inline)]
    sort: Option<Sort>,
    #[param(minimum = 1, maximum = 100, default = 50)]
    limit: Option<usize>,
    cursor: Option<String>,
}

impl FileQuery {
    /// Decodes the cursor: the size and path of the last file listed, in hex.
    fn after(&self) -> Option<(u64, String)> {
        let text = String::from_utf8(hex::decode(self.cursor.as_ref()?).ok()?).ok()?;
        text.split_once(' ').and_then(|(size, path)| Some((size.parse().ok()?, path.into())))
    }
}

impl Check for FileQuery {
    fn check(&self) -> Checked {
        for (field, text) in [("glob", &self.glob), ("content", &self.content), ("pattern", &self.pattern)] {
            text.iter().try_for_each(|text| check::line_or_blank(field, text, 1000))?;
        }
        check::require(self.content.is_none() || self.pattern.is_none(), "content", "excludes `pattern`")?;
        let is_search = self.content.is_some() || self.pattern.is_some();
        check::require(
            !(is_search && self.shallow == Some(true)),
            "shallow",
            "excludes `content` and `pattern`",
        )?;
        check::require(
            self.cursor.is_none() || self.after().is_some(),
            "cursor",
            "is not one that a list has given",
        )?;
        check::within("limit", self.limit, 1..=100)
    }
}

/// Applies the limits on matches again, because the guest is untrusted.
fn to_listed_file(found: ListedFile) -> ListedAppFile {
    let truncate =
        |(line, text): (u64, String)| Match { line, text: text.chars().take(MATCH_CHARS).collect() };
    ListedAppFile {
        path: found.path,
        size: found.size,
        match_count: Some(found.match_count).filter(|count| *count > 0),
        matches: found.matches.into_iter().take(MATCHES_PER_FILE).map(truncate).collect(),
    }
}

pub async fn list(
    caller: &Caller,
    owner: &str,
    rules: PathRules,
    query: FileQuery,
) -> Result<Page<ListedAppFile>> {
    let base = Base::of(query.absolute, rules)?;
    let folder = super::path_in_query(query.path.as_deref(), base, rules)?;
    // The agent matches and lists paths without the leading `/`.
    let start = if base == Base::Root { "/" } else { "" };
    let limit = query.limit.unwrap_or(50);
    let sort = query.sort.unwrap_or_default();
    let listing = Listing {
        folder,
        after: query.after(),
        glob: query.glob.as_deref().map(|glob| glob.strip_prefix(start).unwrap_or(glob).into()),
        search: query.content.map(Search::Content).or(query.pattern.map(Search::Pattern)),
        shallow: query.shallow.unwrap_or(false),
        by_size: matches!(sort, Sort::Size | Sort::SizeReversed),
        reversed: matches!(sort, Sort::PathReversed | Sort::SizeReversed),
        // One extra file shows whether there is a next page.
        limit: limit + 1,
    };
    let mut replies = rpc::call_sandbox(caller, owner, Operation::Files(files::Query::List(listing))).await?;
    let mut items: Vec<ListedAppFile> = Vec::new();
    let next = loop {
        match replies.next().await? {
            Reply::ListedFile(found) if items.len() < limit => items.push(to_listed_file(found)),
            Reply::ListedFile(_) => {
                break items.last().map(|last| hex::encode(format!("{} {}", last.size, last.path)));
            }
            Reply::Done => break None,
            _ => return Err(rpc::protocol_violation().into()),
        }
    };
    Ok(Page { items, next }.map(|file| ListedAppFile { path: format!("{start}{}", file.path), ..file }))
}
