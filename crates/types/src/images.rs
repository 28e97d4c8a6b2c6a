//! Images, which sandboxes are made from.

use std::str::FromStr;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::id::BuildId;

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
    /// Whether the image is the operator's, which every account sees.
    pub shared: bool,
    pub config: ImageConfig,
    /// The build that made the image. Null for an image that was pulled or imported.
    pub build_id: Option<BuildId>,
    /// The disk size of every sandbox from a built image.
    #[serde(rename = "diskMiB")]
    pub disk_mib: Option<i32>,
    pub created_at: DateTime<Utc>,
}

/// What an image says about running it. Its variables are a file in the image.
// This is stored as JSON, so a new field needs a default.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ImageConfig {
    /// A user's name or id, which `:` and a group may follow.
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    /// For an E2B template, the script that succeeds once `cmd` is ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_command: Option<String>,
    /// The TCP ports of `EXPOSE`.
    pub exposed_ports: Vec<u16>,
    /// The `SHELL` that builds on this image inherit.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shell: Vec<String>,
    /// Whether the image has `ONBUILD` instructions. berm does not build on such an image.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_build_triggers: bool,
}

json_column!(ImageConfig);

/// An image's name: 1 to 128 characters from `a-z 0-9 . _ : -`, beginning with a letter or digit.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, sqlx::Type, ToSchema)]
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

    /// The part before the first colon.
    pub fn without_tag(&self) -> &str {
        self.0.split_once(':').map_or(&self.0, |(name, _)| name)
    }

    pub fn tag(&self) -> Option<&str> {
        self.0.split_once(':').map(|(_, tag)| tag)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}
