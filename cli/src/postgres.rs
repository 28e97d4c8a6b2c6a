//! A private Postgres server: the system's Postgres programs, run on a folder that berm owns, on loopback.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use berm_core::db;
use berm_types::id::random_text;
use berm_worker::sys::{files, mounts, programs};
use clap::Args;
use command_fds::{CommandFdExt, FdMapping};
use rustix::process::Signal;

/// Postgres gets its folder as this file descriptor, because its user may lack access to the parent folders.
const FOLDER_FD: i32 = 9;
const NOBODY_ID: u32 = 65_534;
/// Long enough for Postgres to do crash recovery.
const START_TIMEOUT: Duration = Duration::from_secs(120);
/// Below Linux's ephemeral ports, so that no outgoing connection takes the port while Postgres restarts.
const PORTS: std::ops::Range<u16> = 20_000..32_000;

/// The signal for a fast shutdown: Postgres stops cleanly, without waiting for its clients.
pub const STOP_SIGNAL: Signal = Signal::INT;

#[derive(Debug, Clone, Args)]
pub struct Programs {
    /// The folder that contains `initdb` and `postgres` [default: the newest version in /usr/lib/postgresql,
    /// otherwise PATH]
    #[arg(long, env = "BERM_POSTGRES_BIN")]
    pub postgres_bin: Option<PathBuf>,
}

impl Programs {
    /// The version of the Postgres that would be used for the cluster in `folder`.
    pub async fn version(&self, folder: &Path) -> Result<String> {
        let mut postgres = tokio::process::Command::new(self.find(&folder.join("cluster"))?.join("postgres"));
        let output = programs::output(postgres.arg("--version")).await?;
        Ok(output.trim().replace("postgres (PostgreSQL)", "version"))
    }

    /// Finds the folder of the programs. An existing cluster needs the major version that created it.
    fn find(&self, cluster: &Path) -> Result<PathBuf> {
        let version =
            fs::read_to_string(cluster.join("PG_VERSION")).ok().and_then(|text| text.trim().parse().ok());
        let installed = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let packaged = installed
            .filter_map(|entry| {
                Some((entry.file_name().to_str()?.parse::<u32>().ok()?, entry.path().join("bin")))
            })
            .filter(|(found, bin)| {
                version.is_none_or(|version: u32| version == *found) && bin.join("initdb").exists()
            });
        let bin = match self.postgres_bin.clone().or(packaged.max().map(|(_, bin)| bin)) {
            Some(bin) => bin,
            None => programs::find("initdb", "postgresql").context("Postgres is missing")?.with_file_name(""),
        };
        let hint = "install the package postgresql, or run ops/up";
        ensure!(bin.join("initdb").exists(), "Postgres is missing: {} has no initdb; {hint}", bin.display());
        Ok(bin)
    }
}

pub struct Postgres {
    bin: PathBuf,
    folder: PathBuf,
    port: u16,
    password: String,
}

impl Postgres {
    /// Finds the programs and a free port. Creates and starts nothing.
    pub fn locate(programs: &Programs, folder: &Path) -> Result<Self> {
        let mut candidates = std::iter::repeat_with(|| rand::random_range(PORTS)).take(1000);
        let port = candidates.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok());
        Ok(Self {
            bin: programs.find(&folder.join("cluster"))?,
            folder: folder.into(),
            port: port.context("no port is free for Postgres")?,
            password: fs::read_to_string(folder.join("password")).unwrap_or_else(|_| random_text(32)),
        })
    }

    pub fn url(&self) -> String {
        format!("postgres://berm:{}@127.0.0.1:{}/postgres", self.password.trim(), self.port)
    }

    /// Creates the cluster if there is none, starts the server and waits until it answers.
    pub async fn start(&self) -> Result<Child> {
        let cluster = self.folder.join("cluster");
        if !cluster.exists() {
            self.create(&cluster).await.context("cannot create the private database")?;
        }
        let mut server = self.spawn()?;
        let began = Instant::now();
        let options = self.url().parse()?;
        while db::connect_once(&options).await.is_err() {
            let ended = server.try_wait()?.is_some();
            // The server of a `berm dev` that was killed may still be shutting down.
            if ended && cluster.join("postmaster.pid").exists() && began.elapsed() < START_TIMEOUT / 8 {
                server = self.spawn()?;
            } else if ended || began.elapsed() > START_TIMEOUT {
                server.kill()?;
                let log = self.folder.join("log");
                let text = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
                let cause = text.lines().rfind(|line| line.contains("FATAL")).unwrap_or_default();
                bail!("Postgres did not start (see {}): {cause}", log.display());
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(server)
    }

    fn spawn(&self) -> Result<Child> {
        let mut postgres = self.command("postgres", &self.folder.join("cluster"))?;
        postgres.args(["-h", "127.0.0.1", "-p", &self.port.to_string(), "-k", ""]);
        postgres.args(["-c", "fsync=on", "-c", "synchronous_commit=on", "-c", "max_connections=500"]);
        postgres.args(["-c", "log_checkpoints=off", "-c", "jit=off"]);
        let log = File::options().create(true).append(true).open(self.folder.join("log"))?;
        postgres.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        programs::spawn_with_death_signal(postgres, STOP_SIGNAL).context("cannot run postgres")
    }

    /// Runs `initdb` in a temporary folder and then renames the folder, so a crash leaves no partial cluster.
    async fn create(&self, cluster: &Path) -> Result<()> {
        let partial = cluster.with_extension("partial");
        fs::remove_dir_all(&partial).ok();
        files::create_private_folder(&partial)?;
        files::write_private(&self.folder.join("password"), &self.password)?;
        let (password, mut writer) = std::io::pipe()?;
        writeln!(writer, "{}", self.password)?;
        drop(writer);
        if mounts::is_root() {
            let user = programs::output(tokio::process::Command::new("id").args(["-u", "postgres"])).await;
            let user = user.map_or(Ok(NOBODY_ID), |id| id.trim().parse())?;
            chown(&partial, Some(user), Some(NOBODY_ID))?;
            std::os::unix::fs::fchown(&password, Some(user), None)?;
        }
        let mut initdb = self.command("initdb", &partial)?;
        initdb.args([
            "--username=berm",
            "--pwfile=/dev/stdin",
            "--auth=scram-sha-256",
            "--encoding=UTF8",
            "--locale=C",
        ]);
        let output =
            tokio::process::Command::from(initdb).stdin(password).kill_on_drop(true).output().await?;
        ensure!(output.status.success(), "initdb failed: {}", String::from_utf8_lossy(&output.stderr).trim());
        fs::rename(partial, cluster)?;
        Ok(File::open(&self.folder)?.sync_all()?)
    }

    /// Postgres refuses to run as root, so it runs as the owner of its folder.
    fn command(&self, program: &str, cluster: &Path) -> Result<Command> {
        let mut command = Command::new(self.bin.join(program));
        let folder = File::open(cluster)?;
        if mounts::is_root() {
            command.uid(folder.metadata()?.uid()).gid(NOBODY_ID);
        }
        command.env_clear().current_dir("/").arg("-D").arg(format!("/proc/self/fd/{FOLDER_FD}"));
        command.fd_mappings(vec![FdMapping { parent_fd: folder.into(), child_fd: FOLDER_FD }])?;
        Ok(command)
    }
}
