//! `berm events`.

use std::io::{Write, stdout};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use berm_types::events::EVENT_STREAM;
use clap::Args;
use reqwest::Method;
use reqwest::header::ACCEPT;

use super::Client;
use super::api::Api;
use super::printing::Columns;
use super::sandboxes::Limit;

const COLUMNS: Columns = &[
    ("ID", "/id"),
    ("TIME", "/createdAt"),
    ("TYPE", "/type"),
    ("RESOURCE", "/resourceId"),
    ("DATA", "/data"),
];
const RECONNECT_AFTER: Duration = Duration::from_millis(500);
/// The API sends a ping every 15 s.
const SILENCE_LIMIT: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct Command {
    /// Print each new event as one line of JSON, until interrupted
    #[arg(long, short, conflicts_with = "limit")]
    follow: bool,
    /// Follow the events after the one with this id. `0` begins with the oldest event
    #[arg(long, value_name = "ID", conflicts_with = "limit")]
    after: Option<String>,
    #[command(flatten)]
    limit: Limit,
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<ExitCode> {
        if !self.follow && self.after.is_none() {
            self.limit.print_table(client, "/v1/events", COLUMNS).await?;
            return Ok(ExitCode::SUCCESS);
        }
        let mut last_id = self.after.unwrap_or_default();
        loop {
            print_until_disconnected(&client.api, &mut last_id).await?;
            tokio::time::sleep(RECONNECT_AFTER).await;
        }
    }
}

async fn print_until_disconnected(api: &Api, last_id: &mut String) -> Result<()> {
    let request = || {
        api.request(Method::GET, "/v1/events").header(ACCEPT, EVENT_STREAM).header("Last-Event-ID", &*last_id)
    };
    let mut response = api.with_retries(async || api.send_once(request()).await).await?;
    let mut unread = Vec::new();
    while let Ok(Ok(Some(chunk))) = tokio::time::timeout(SILENCE_LIMIT, response.chunk()).await {
        unread.extend(chunk);
        // An empty line ends each message.
        while let Some(end) = unread.windows(2).position(|pair| pair == b"\n\n") {
            let message = String::from_utf8(unread.drain(..end + 2).collect())?;
            for line in message.lines() {
                match line.split_once(": ") {
                    Some(("id", id)) => *last_id = id.into(),
                    Some(("data", event)) => writeln!(stdout(), "{event}")?,
                    _ => {}
                }
            }
        }
    }
    Ok(())
}
