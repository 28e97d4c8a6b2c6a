//! Typed ids. Each is a prefix, an underscore and 24 random letters and digits.

use std::fmt;

use rand::distr::{Alphanumeric, SampleString};
use serde::{Deserialize, Serialize};

const LENGTH: usize = 24;

/// Random ASCII letters and digits.
pub fn random_text(length: usize) -> String {
    Alphanumeric.sample_string(&mut rand::rng(), length)
}

/// Defines an id type for each name and prefix.
macro_rules! ids {
    ($($name:ident $prefix:literal),+ $(,)?) => {$(
        #[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, sqlx::Type, utoipa::ToSchema)]
        #[serde(try_from = "String")]
        #[sqlx(transparent)]
        pub struct $name(String);

        impl $name {
            pub fn random() -> Self {
                Self(format!("{}_{}", $prefix, random_text(LENGTH)))
            }

            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl std::str::FromStr for $name {
            type Err = MalformedId;

            fn from_str(text: &str) -> Result<Self, MalformedId> {
                match text.strip_prefix(concat!($prefix, "_")) {
                    Some(rest) if rest.len() == LENGTH && rest.bytes().all(|byte| byte.is_ascii_alphanumeric()) => {
                        Ok(Self(text.to_owned()))
                    }
                    _ => Err(MalformedId($prefix)),
                }
            }
        }

        impl TryFrom<String> for $name {
            type Error = MalformedId;

            fn try_from(text: String) -> Result<Self, MalformedId> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(id: $name) -> Self {
                id.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str(&self.0)
            }
        }
    )+};
}

ids! {
    AccountId "acc",
    AppId "app",
    BatchId "bat",
    BuildId "bld",
    CheckpointId "snap",
    CommandId "act",
    CommitId "cmt",
    DeploymentId "dep",
    EnvironmentId "env",
    EventId "evt",
    JobId "job",
    LayerId "lyr",
    PackId "pack",
    ProcessId "proc",
    ProjectId "prj",
    RequestId "req",
    RunId "run",
    SandboxId "sbx",
    ScratchFileId "scr",
    SessionId "ses",
    TokenId "tok",
    WebhookId "whk",
    WorkerId "wrk",
}

#[derive(Debug, thiserror::Error)]
#[error("expected an id: `{0}_` and 24 letters and digits")]
pub struct MalformedId(&'static str);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_id_parses_as_its_own_kind_only() {
        let id = JobId::random();
        assert_eq!(id.as_str().parse::<JobId>().unwrap(), id);
        assert!(id.as_str().parse::<RunId>().is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn whatever_parses_is_safe_as_a_file_name(rest in "[a-zA-Z0-9]{22,24}[./é\0]?") {
            let parsed = format!("job_{rest}").parse::<JobId>();
            prop_assert_eq!(parsed.is_ok(), rest.len() == 24 && rest.chars().all(|c| c.is_ascii_alphanumeric()));
        }
    }
}
