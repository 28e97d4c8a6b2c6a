//! Logs and metrics.

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::routing::get;
use clap::{Args, ValueEnum};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::net::TcpListener;
use tracing_subscriber::EnvFilter;

const SECONDS_BUCKETS: [f64; 13] =
    [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, 600.0];

/// The default for the server roles. The silenced libraries log Postgres outages, which berm logs itself.
const ROLE_FILTER: &str = "error,berm=info,apalis=off,sqlx_core::pool=off";
/// A person reads the output of `berm dev`, so only what needs attention is logged.
pub const DEV_FILTER: &str = "error,berm=warn,apalis=off,sqlx_core::pool=off";

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Json,
    Text,
}

#[derive(Debug, Clone, Args)]
pub struct Telemetry {
    /// The log level, or a level per module such as `warn,berm_worker=debug` [default: `info` for berm's own
    /// modules, or `warn` in `berm dev`]
    #[arg(long, env = "BERM_LOG")]
    log: Option<String>,

    /// The format of the logs on standard error [default: `text` on a terminal and in `berm dev`, otherwise
    /// `json`]
    #[arg(long, env = "BERM_LOG_FORMAT", value_enum)]
    log_format: Option<LogFormat>,

    /// The address and port to serve /metrics on. In `berm dev`, the API uses this port, and the scheduler
    /// and the workers use the ports that follow
    #[arg(long, env = "BERM_METRICS_LISTEN")]
    pub metrics_listen: Option<SocketAddr>,
}

impl Telemetry {
    pub fn start_dev_logging(&self) -> Result<()> {
        let log = self.log.clone().or(Some(DEV_FILTER.into()));
        Self { log, log_format: self.log_format.or(Some(LogFormat::Text)), metrics_listen: None }
            .start_logging()
    }

    fn start_logging(&self) -> Result<()> {
        let filter = EnvFilter::try_new(self.log.as_deref().unwrap_or(ROLE_FILTER))
            .map_err(|error| anyhow::anyhow!("--log is not valid: {error}"))?;
        let terminal = std::io::stderr().is_terminal();
        // Internal errors are not logged: if standard error is closed, that would panic while work is being saved.
        let logs = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_writer(std::io::stderr)
            .log_internal_errors(false);
        match (self.log_format, terminal) {
            (Some(LogFormat::Text), _) | (None, true) => logs.with_ansi(terminal).init(),
            _ => logs.json().flatten_event(true).with_current_span(false).init(),
        }
        Ok(())
    }

    /// Starts logging, and the metrics server if it has an address.
    pub async fn start(&self) -> Result<()> {
        self.start_logging()?;
        let Some(address) = self.metrics_listen else { return Ok(()) };
        let listener = TcpListener::from_std(listen(address, "--metrics-listen")?)?;
        tracing::info!(address = %listener.local_addr()?, "serving metrics");
        let recorder = PrometheusBuilder::new().set_buckets(&SECONDS_BUCKETS)?.install_recorder()?;
        let upkeep = recorder.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_secs(5)).await;
                upkeep.run_upkeep();
            }
        });
        let router = Router::new().route("/metrics", get(async move || recorder.render()));
        tokio::spawn(async { axum::serve(listener, router).await });
        Ok(())
    }
}

/// Binds a non-blocking listener. `flag` is the option that the error suggests changing.
pub fn listen(address: SocketAddr, flag: &str) -> Result<std::net::TcpListener> {
    let listener = std::net::TcpListener::bind(address);
    let listener =
        listener.with_context(|| format!("cannot listen on {address} (choose another with {flag})"))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}
