//! `berm webhook`.

use std::process::ExitCode;

use anyhow::Result;
use berm_types::id::WebhookId;
use berm_types::webhooks::NewWebhook;
use clap::Subcommand;

use super::Client;
use super::printing::Columns;
use super::reply::Untyped;
use super::sandboxes::Limit;

const COLUMNS: Columns =
    &[("ID", "/id"), ("URL", "/url"), ("EVENT TYPES", "/eventTypes"), ("CREATED", "/createdAt")];

const DELIVERY_COLUMNS: Columns = &[
    ("EVENT", "/eventId"),
    ("TYPE", "/eventType"),
    ("STATUS", "/status"),
    ("LAST ANSWER", "/attempts/0/httpStatus /attempts/0/error"),
    ("NEXT ATTEMPT", "/nextAttemptAt"),
];

#[derive(Subcommand)]
pub enum Command {
    /// Create a webhook, and print it with its secret. The secret cannot be shown again
    Create {
        /// Where to post the events
        #[arg(value_name = "URL")]
        receiver: String,
        /// Send only events of this type, such as `run.finished` or `environment.*`. Repeat the flag for more types
        #[arg(long = "event", value_name = "TYPE")]
        event_types: Vec<String>,
    },
    /// List webhooks
    #[command(visible_alias = "ls")]
    List(Limit),
    /// List the events that were sent to a webhook, or are still to be
    Deliveries {
        id: WebhookId,
        #[command(flatten)]
        limit: Limit,
    },
    /// Delete a webhook
    #[command(visible_alias = "rm")]
    Delete { id: WebhookId },
}

impl Command {
    pub async fn run(self, client @ Client { api, printer }: &Client) -> Result<ExitCode> {
        match self {
            Self::Create { receiver, event_types } => {
                let request = NewWebhook { url: receiver, event_types: Some(event_types) };
                printer.record(&api.post::<Untyped>("/v1/webhooks", &request).await?)?;
            }
            Self::List(limit) => limit.print_table(client, "/v1/webhooks", COLUMNS).await?,
            Self::Deliveries { id, limit } => {
                limit.print_table(client, &format!("/v1/webhooks/{id}/deliveries"), DELIVERY_COLUMNS).await?
            }
            Self::Delete { id } => {
                let deleted: Untyped = api.delete(&format!("/v1/webhooks/{id}")).await?;
                printer.confirm(&deleted, "Deleted.")?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
