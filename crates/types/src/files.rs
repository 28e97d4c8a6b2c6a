//! Files in the working folder.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewContent {
    /// The file's new content: at most 1 MiB when encoded as UTF-8.
    pub content: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Replacement {
    /// The exact text to replace. It must occur exactly once in the file.
    #[schema(min_length = 1)]
    pub old: String,
    pub new: String,
    /// The ETag that the file had when you read it. If the file has changed since, nothing is replaced.
    pub etag: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Edited {
    pub path: String,
    pub size: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Imported {
    /// How many files and links were imported.
    pub files: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Lines {
    pub start: u64,
    pub end: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Match {
    pub line: u64,
    /// The line's first 300 characters.
    pub text: String,
}

/// Defines the types for a file and for a list entry in one case style: snake_case for `/api`, or camelCase
/// for `/v1`.
macro_rules! file_types {
    ($case:tt, $file:ident, $listed:ident) => {
        #[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
        #[serde(rename_all = $case)]
        pub struct $file {
            pub path: String,
            pub size: u64,
            /// True if the file is not UTF-8. A binary file has no content, line count or line range.
            pub binary: bool,
            #[serde(skip_serializing_if = "Option::is_none")]
            pub content: Option<String>,
            /// The number of lines in the whole file.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub line_count: Option<u64>,
            #[serde(skip_serializing_if = "Option::is_none")]
            pub lines: Option<Lines>,
        }

        #[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
        #[serde(rename_all = $case)]
        pub struct $listed {
            pub path: String,
            pub size: u64,
            /// The number of matching lines. Present only in a search.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub match_count: Option<u64>,
            /// The first 20 matching lines. Present only in a search.
            #[serde(default, skip_serializing_if = "Vec::is_empty")]
            pub matches: Vec<Match>,
        }
    };
}

file_types!("snake_case", AppFile, ListedAppFile);
file_types!("camelCase", EnvironmentFile, ListedEnvironmentFile);

impl From<AppFile> for EnvironmentFile {
    fn from(AppFile { path, size, binary, content, line_count, lines }: AppFile) -> Self {
        Self { path, size, binary, content, line_count, lines }
    }
}

impl From<ListedAppFile> for ListedEnvironmentFile {
    fn from(ListedAppFile { path, size, match_count, matches }: ListedAppFile) -> Self {
        Self { path, size, match_count, matches }
    }
}
