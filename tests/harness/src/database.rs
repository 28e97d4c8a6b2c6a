//! A test's own Postgres.

use std::path::Path;
use std::process::Child;
use std::sync::{LazyLock, OnceLock};

use berm::postgres::{Postgres, Programs, STOP_SIGNAL};
use rustix::process::{Pid, Signal, kill_process};
use sqlx::{AssertSqlSafe, Connection, PgConnection, Row};
use tokio::runtime::Runtime;

use crate::Tap;

pub(crate) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

pub struct Database {
    postgres: Postgres,
    server: Option<Child>,
    tap: OnceLock<Tap>,
}

impl Database {
    pub fn open(folder: &Path) -> Self {
        let programs = Programs { postgres_bin: std::env::var_os("BERM_POSTGRES_BIN").map(Into::into) };
        let mut database = Self {
            postgres: Postgres::locate(&programs, folder).unwrap(),
            server: None,
            tap: OnceLock::new(),
        };
        database.start();
        database
    }

    pub fn url(&self) -> String {
        self.postgres.url()
    }

    pub fn start(&mut self) {
        if self.server.is_none() {
            self.server = Some(RUNTIME.block_on(self.postgres.start()).unwrap());
        }
    }

    pub fn tap(&self) -> &Tap {
        self.tap.get_or_init(|| Tap::before(self.address().parse().unwrap()))
    }

    fn address(&self) -> String {
        self.url().split(['@', '/']).nth(3).unwrap().into()
    }

    /// Leads through [`Self::tap`].
    pub fn tapped_url(&self) -> String {
        self.url().replace(&self.address(), &self.tap().address.to_string())
    }

    pub fn stop(&mut self) {
        self.end(STOP_SIGNAL);
    }

    /// The next start recovers from the log.
    pub fn crash(&mut self) {
        self.end(Signal::QUIT);
    }

    fn end(&mut self, signal: Signal) {
        if let Some(mut server) = self.server.take() {
            kill_process(Pid::from_child(&server), signal).ok();
            server.wait().ok();
        }
    }

    pub fn cpu_milliseconds(&self) -> u64 {
        crate::Pid::of(self.server.as_ref().unwrap().id()).unwrap().cpu_milliseconds()
    }

    /// The first column of each row, as text.
    pub fn sql(&self, statement: &str) -> Vec<String> {
        RUNTIME.block_on(async {
            let mut connection = PgConnection::connect(&self.url()).await.unwrap();
            let rows = sqlx::raw_sql(AssertSqlSafe(statement)).fetch_all(&mut connection).await.unwrap();
            connection.close().await.unwrap();
            rows.iter().map(|row| row.get_unchecked::<Option<String>, _>(0).unwrap_or_default()).collect()
        })
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.stop();
    }
}
