//! The host names of an Environment's ports. The first label of such a name is `<port>-<host id>`.

use std::fmt;
use std::num::NonZeroU16;

use anyhow::Result;
use berm_types::failure::Failure;
use berm_types::id::{AccountId, EnvironmentId};
use sqlx::PgConnection;

use crate::engine::sandboxes::Sandbox;

const HOST_ID_LENGTH: usize = 32;

/// The label that names one port of one Environment.
#[derive(Debug, Clone, PartialEq)]
pub struct PortLabel {
    pub port: NonZeroU16,
    /// For an E2B sandbox, this is its id.
    pub host_id: String,
}

/// The Environment that a [`PortLabel`] names.
pub struct PortOwner {
    pub environment_id: EnvironmentId,
    pub account_id: AccountId,
}

impl PortLabel {
    pub async fn of(db: &mut PgConnection, sandbox: &Sandbox, port: NonZeroU16) -> Result<Self> {
        let query = sqlx::query_scalar!(
            "SELECT host_id FROM environments WHERE sandbox_id = $1",
            sandbox.id.as_str()
        );
        let host_id = query.fetch_optional(db).await?.ok_or(Failure::not_found("Environment"))?;
        Ok(Self { port, host_id })
    }

    /// `label` must be in lower case.
    pub fn parse(label: &str) -> Option<Self> {
        let (port, host_id) = label.split_once('-')?;
        let is_host_id =
            host_id.len() == HOST_ID_LENGTH && host_id.bytes().all(|byte| byte.is_ascii_hexdigit());
        let parsed = Self { port: port.parse().ok()?, host_id: host_id.into() };
        // Each port has one name, so `080` is not 80.
        (is_host_id && parsed.to_string() == label).then_some(parsed)
    }

    pub async fn owner(&self, db: &mut PgConnection) -> Result<Option<PortOwner>> {
        let query = sqlx::query_as!(
            PortOwner,
            r#"SELECT id AS environment_id, account_id AS "account_id: AccountId" FROM environments WHERE host_id = $1"#,
            self.host_id
        );
        Ok(query.fetch_optional(db).await?)
    }
}

impl fmt::Display for PortLabel {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}-{}", self.port, self.host_id)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_label_is_a_port_in_plain_digits_and_a_whole_host_id(port in "[+0]?[0-9]{0,5}", host_id in "[0-9a-f]{31,32}[g-]?") {
            let is_port = port.parse::<u16>().is_ok() && !port.starts_with(['+', '0']);
            let is_host_id = host_id.len() == 32 && !host_id.ends_with(['g', '-']);
            prop_assert_eq!(PortLabel::parse(&format!("{port}-{host_id}")).is_some(), is_port && is_host_id);
        }
    }
}
