//! `berm audit`, `berm usage` and `berm limits`.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Args;

use super::Client;
use super::api::{Api, with_query};
use super::printing::Columns;
use super::reply::Untyped;
use super::sandboxes::{APP, ENVIRONMENT, Limit};

const AUDIT_COLUMNS: Columns = &[
    ("TIME", "/createdAt"),
    ("TOKEN", "/tokenId"),
    ("NAME", "/tokenName"),
    ("ACTION", "/action"),
    ("RESOURCE", "/resourceId /targetId"),
];

const USAGE_COLUMNS: Columns = &[
    ("ACCOUNT", "/accountName"),
    ("GROUP", "/group"),
    ("RUNNING HOURS", "/runningHours"),
    ("CPU HOURS", "/cpuHours"),
    ("MEMORY GIB HOURS", "/memoryGiBHours"),
    ("STORED GIB HOURS", "/storedGiBHours"),
    ("COST", "/cost"),
];

#[derive(Args)]
pub struct Period {
    /// Begin at this date in UTC, or at this time, such as 2030-01-31 or 2030-01-31T12:00:00Z
    #[arg(long, value_name = "TIME")]
    from: Option<String>,
    /// End just before this date or time
    #[arg(long, value_name = "TIME")]
    to: Option<String>,
}

#[derive(Args)]
pub struct Audit {
    #[command(flatten)]
    period: Period,
    /// List only what the token with this id has done
    #[arg(long, value_name = "ID")]
    token_id: Option<String>,
    /// List only what was done to the resource with this id, or to the App or Environment with this name
    #[arg(long, value_name = "ID")]
    resource: Option<String>,
    #[command(flatten)]
    limit: Limit,
}

impl Audit {
    pub async fn run(self, client: &Client) -> Result<ExitCode> {
        let resource = match self.resource {
            Some(name) => Some(resource_id(&client.api, name).await?),
            None => None,
        };
        let filters = [
            ("from", self.period.from.as_deref()),
            ("to", self.period.to.as_deref()),
            ("tokenId", self.token_id.as_deref()),
            ("resourceId", resource.as_deref()),
        ];
        self.limit.print_table(client, &with_query("/v1/audit", filters), AUDIT_COLUMNS).await?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Turns the name of an App or an Environment into its id, and leaves any other text as it is.
async fn resource_id(api: &Api, name: String) -> Result<String> {
    let mut ids = ENVIRONMENT.ids_with_name(api, &name).await?;
    ids.extend(APP.ids_with_name(api, &name).await?);
    ensure!(ids.len() <= 1, "several are named {name:?}, so give an id: {}", ids.join(", "));
    Ok(ids.pop().unwrap_or(name))
}

#[derive(Args)]
pub struct Usage {
    #[command(flatten)]
    period: Period,
    /// What each row covers. The kinds are Environments, Apps and builds
    #[arg(long, default_value = "account", value_parser = ["account", "project", "kind", "day"])]
    by: String,
    /// Count every account. This needs an operator's token
    #[arg(long)]
    all_accounts: bool,
}

impl Usage {
    pub async fn run(self, Client { api, printer }: &Client) -> Result<ExitCode> {
        let filters = [
            ("from", self.period.from.as_deref()),
            ("to", self.period.to.as_deref()),
            ("groupBy", Some(&self.by)),
            ("allAccounts", self.all_accounts.then_some("true")),
        ];
        let totals: Vec<Untyped> = api.list(&with_query("/v1/usage", filters), usize::MAX).await?;
        printer.json_or(&totals, || {
            printer.table(&totals.iter().map(in_hours).collect::<Vec<_>>(), USAGE_COLUMNS)
        })?;
        Ok(ExitCode::SUCCESS)
    }
}

/// A row of totals, rounded and in the units of prices.
fn in_hours(total: &Untyped) -> Untyped {
    let divided =
        |field: &str, divisor: f64| format!("{:.4}", total[field].as_f64().unwrap_or(0.0) / divisor);
    serde_json::json!({
        "accountName": total["accountName"],
        "group": total["group"],
        "runningHours": divided("runningSeconds", 3600.0),
        "cpuHours": divided("cpuSeconds", 3600.0),
        "memoryGiBHours": divided("memoryGiBSeconds", 3600.0),
        "storedGiBHours": divided("storedByteHours", f64::from(1 << 30)),
        "cost": divided("cost", 1.0),
    })
}

pub async fn show_limits(Client { api, printer }: &Client) -> Result<ExitCode> {
    printer.record(&api.get::<Untyped>("/v1/limits").await?)?;
    Ok(ExitCode::SUCCESS)
}
