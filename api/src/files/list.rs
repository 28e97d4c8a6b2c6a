//! Listing and searching.

use berm_core::db::page::Page;
use berm_protocol::agent::Reply;
use berm_protocol::files::{self, Found, Listing, MATCH_CHARS, MATCHES_PER_FILE, Search};
use berm_protocol::rpc::Operation;
use berm_types::files::{ListedAppFile, Match};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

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
    /// A folder, to list only what is below it.
    path: Option<String>,
    /// Anchored at the working folder, with `*`, `**`, `?`, `[…]` and `{a,b}`.
    glob: Option<String>,
    /// Text to find in a line, in any case.
    content: Option<String>,
    /// A Perl-style expression to find in a line.
    pattern: Option<String>,
    #[param(inline)]
    sort: Option<Sort>,
    #[param(minimum = 1, maximum = 100, default = 50)]
    limit: Option<usize>,
    cursor: Option<String>,
}

impl FileQuery {
    /// A cursor is the size and path of the last file seen, in hex.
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
        check::require(
            self.cursor.is_none() || self.after().is_some(),
            "cursor",
            "is not one that a list has given",
        )?;
        check::within("limit", self.limit, 1..=100)
    }
}

/// The guest is not trusted to keep to the limits on matches.
fn listed(found: Found) -> ListedAppFile {
    let cut = |(line, text): (u64, String)| Match { line, text: text.chars().take(MATCH_CHARS).collect() };
    ListedAppFile {
        path: found.path,
        size: found.size,
        match_count: Some(found.match_count).filter(|count| *count > 0),
        matches: found.matches.into_iter().take(MATCHES_PER_FILE).map(cut).collect(),
    }
}

pub async fn list(
    caller: &Caller,
    owner: &str,
    guarded: bool,
    query: FileQuery,
) -> Result<Page<ListedAppFile>> {
    let folder = super::path_in_query(query.path.as_deref(), guarded)?;
    let (limit, sort) = (query.limit.unwrap_or(50), query.sort.unwrap_or_default());
    let listing = Listing {
        folder: folder.into(),
        after: query.after(),
        glob: query.glob,
        search: query.content.map(Search::Content).or(query.pattern.map(Search::Pattern)),
        by_size: matches!(sort, Sort::Size | Sort::SizeReversed),
        reversed: matches!(sort, Sort::PathReversed | Sort::SizeReversed),
        limit: limit + 1,
    };
    let (mut answers, mut items) =
        (rpc::visit(caller, owner, Operation::Files(files::Query::List(listing))).await?, Vec::new());
    loop {
        match answers.next().await? {
            Reply::Found(found) if items.len() < limit => items.push(listed(found)),
            Reply::Found(_) => {
                return Ok(Page {
                    next: items.last().map(|last| hex::encode(format!("{} {}", last.size, last.path))),
                    items,
                });
            }
            Reply::Done => return Ok(Page { items, next: None }),
            _ => return Err(rpc::broken().into()),
        }
    }
}
