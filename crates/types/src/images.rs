//! Images, which sandboxes are made from.

use std::str::FromStr;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Image {
    pub name: ImageName,
    /// The sort key that pagination cursors are made from. Not serialized.
    #[serde(skip)]
    pub seq: i64,
    /// The digest of the image that the name currently refers to.
    pub digest: String,
    pub bytes: i64,
    pub created_at: DateTime<Utc>,
}

/// An image's name: 1 to 128 characters from `a-z 0-9 . _ : -`, beginning with a letter or digit.
#[derive(Debug, Clone, Serialize, Deserialize, sqlx::Type, ToSchema)]
#[serde(try_from = "String")]
#[sqlx(transparent)]
pub struct ImageName(String);

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Pull {
    pub name: ImageName,
    /// The image to pull, written as for `docker pull`, such as `python:3.13-slim`.
    #[schema(min_length = 1, max_length = 512)]
    pub reference: String,
    pub username: Option<String>,
    /// The registry's password. berm stores the password encrypted, and erases it when the pull ends.
    #[schema(write_only)]
    pub password: Option<String>,
    /// Use HTTP without TLS. A registry on a loopback address is always reached without TLS.
    pub plain_http: Option<bool>,
}

impl Default for ImageName {
    fn default() -> Self {
        Self(Self::DEFAULT.into())
    }
}

impl FromStr for ImageName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        let is_valid = text.len() <= 128
            && text.starts_with(is_alphanumeric)
            && text.chars().all(|c| is_alphanumeric(c) || "._:-".contains(c));
        if !is_valid {
            return Err(
                "an image's name is 1 to 128 of `a-z 0-9 . _ : -`, and begins with a letter or digit",
            );
        }
        Ok(Self(text.into()))
    }
}

impl TryFrom<String> for ImageName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl std::fmt::Display for ImageName {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl ImageName {
    pub const DEFAULT: &str = "default";

    pub fn as_str(&self) -> &str {
        &self.0
    }
}
