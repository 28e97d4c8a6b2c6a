//! A typed reply that keeps the JSON it was read from.

use std::ops::Deref;

use berm_types::id::{EnvironmentId, JobId};
use berm_types::jobs::JobStatus;
use chrono::{DateTime, Utc};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

/// Dereferences to a `T`, and serializes as the original JSON. So `--json` also prints the fields that
/// this version of the client does not know.
pub struct WithJson<T> {
    typed: T,
    json: Value,
}

impl<T> WithJson<T> {
    /// Wraps a value that the client made itself.
    pub fn new(typed: T) -> serde_json::Result<Self>
    where
        T: Serialize,
    {
        let json = serde_json::to_value(&typed)?;
        Ok(Self { typed, json })
    }

    /// One field of the original JSON, or null if the field is absent.
    pub fn raw_field(&self, name: &str) -> &Value {
        &self.json[name]
    }
}

impl<T> Deref for WithJson<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.typed
    }
}

impl<T> Serialize for WithJson<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.json.serialize(serializer)
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for WithJson<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Value::deserialize(deserializer)?;
        let typed = T::deserialize(&json).map_err(D::Error::custom)?;
        Ok(Self { typed, json })
    }
}

/// A reply that is printed or ignored, but never inspected. Leaving it untyped lets a newer server add
/// statuses, event kinds and fields without breaking `list` and `show`.
pub type Untyped = Value;

/// Only the id of a resource, for code that handles Apps and Environments alike or needs nothing else.
#[derive(Deserialize)]
pub struct Identified {
    pub id: String,
}

/// The fields of a job that the client acts on. `kind` is left out, because a newer server adds kinds.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct JobProgress {
    pub id: JobId,
    pub status: JobStatus,
    pub environment_id: Option<EnvironmentId>,
    pub finished_at: Option<DateTime<Utc>>,
}

#[cfg(test)]
mod tests {
    use berm_types::files::Imported;

    use super::*;

    #[test]
    fn fields_that_the_client_does_not_know_are_printed_in_the_servers_order() {
        let sent = r#"{"newer":[1],"files":2}"#;
        let reply: WithJson<Imported> = serde_json::from_str(sent).unwrap();
        assert_eq!(reply.files, 2);
        assert_eq!(serde_json::to_string(&reply).unwrap(), sent);
    }

    #[test]
    fn a_job_of_an_unknown_kind_can_be_waited_for() {
        let sent = serde_json::json!({ "id": JobId::random(), "kind": "newer", "status": "running" });
        let job: JobProgress = serde_json::from_value(sent).unwrap();
        assert_eq!((job.status, job.finished_at), (JobStatus::Running, None));
    }
}
