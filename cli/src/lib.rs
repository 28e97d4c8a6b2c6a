//! The `berm` command.

mod admin;
mod backups;
mod client;
mod dev;
mod doctor;
mod images;
mod installation;
mod master_keys;
pub mod postgres;
mod roles;
mod signals;
mod telemetry;
mod templates;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser};

use self::installation::Installation;

/// The exit code that a shell reports for a process killed by SIGPIPE.
const EXIT_BROKEN_PIPE: u8 = 141;

/// Self-hosted sandboxes that can be checkpointed and forked.
#[derive(Parser)]
#[command(name = "berm", version)]
enum Command {
    /// Run everything on this machine: a private Postgres, the API, the scheduler and workers
    Dev(Box<dev::Options>),
    #[command(flatten)]
    Client(client::Command),
    /// Serve the HTTP API
    Api(roles::Api),
    /// Run sandboxes
    Worker(roles::Worker),
    /// Pause and stop idle sandboxes, place waiting jobs and recover from lost workers
    Scheduler(roles::Scheduler),
    /// Set up the database, the store and the master key, or upgrade them to this version of berm
    Migrate(Installation),
    /// Check what this host supports, and explain how to fix each problem
    Doctor(doctor::Options),
    /// Read every listed checkpoint from the store, and print the checkpoints that cannot be restored
    Verify(Installation),
    /// Copy the store to a new location, which this database can then use as its store
    CopyStore(backups::CopyStore),
    /// Make the database use the given copy of its store from now on. Stop every API and worker first
    AdoptStore(Installation),
    /// Make a database safe to use after restoring it from a backup. Stop every API and worker first
    AfterRestore(Installation),
    /// Add, list and retire master keys
    MasterKey(admin::WithInstallation<master_keys::Command>),
    /// Create and list accounts, set their limits and prices, and grant them credit
    Account(admin::WithInstallation<admin::Account>),
    /// Create, list and revoke tokens
    Token(admin::WithInstallation<admin::Token>),
    /// Build, pull, import, list and delete images
    Image(Box<images::Options>),
    /// Add, list and delete App templates
    Template(admin::WithInstallation<templates::Template>),
    /// Print a shell's completion script for berm
    Completions { shell: clap_complete::Shell },
}

pub fn run() -> ExitCode {
    let matches = Command::command().get_matches();
    let command = Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let is_client = matches!(command, Command::Client(_) | Command::Image(_));
    let failure_code = match &command {
        Command::Client(client) => client.failure_code(),
        _ => ExitCode::FAILURE,
    };
    match start(command, &matches) {
        Ok(code) => code,
        // The reader of the output, such as `head`, has exited, which is not worth a message.
        Err(error) if is_client && is_broken_pipe(&error) => EXIT_BROKEN_PIPE.into(),
        Err(error) => {
            client::note(&format!("berm: {error:#}"));
            failure_code
        }
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}

fn start(command: Command, matches: &ArgMatches) -> Result<ExitCode> {
    if let Command::Worker(_) | Command::Dev(_) | Command::Doctor(_) = command {
        berm_worker::sys::mounts::make_private()?;
    }
    // In a debug build, a sandbox's task nearly fills the default stack of 2 MiB. Unused stack costs no memory.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().enable_all().thread_stack_size(8 << 20).build()?;
    let result = runtime.block_on(async {
        let done = match command {
            Command::Dev(options) => {
                dev::run(*options, dev::settings_as_env_vars(&Command::command(), matches)).await
            }
            Command::Client(client) => return client.run().await,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Command::command(), "berm", &mut script);
                Ok(std::io::stdout().write_all(&script)?)
            }
            Command::Api(role) => role.run().await,
            Command::Worker(role) => role.run().await,
            Command::Scheduler(role) => role.run().await,
            Command::Migrate(installation) => {
                let pool = installation.connect().await?;
                installation.migrate(&pool).await?;
                Ok(())
            }
            Command::Doctor(options) => doctor::run(options).await,
            Command::Verify(installation) => backups::verify(&installation).await,
            Command::CopyStore(copy) => copy.run().await,
            Command::AdoptStore(installation) => backups::adopt_store(&installation).await,
            Command::AfterRestore(installation) => backups::after_restore(&installation).await,
            Command::MasterKey(args) => args.command.run(&args.installation).await,
            Command::Account(args) => args.command.run(&args.installation).await,
            Command::Token(args) => args.command.run(&args.installation).await,
            Command::Template(args) => args.command.run(&args.installation).await,
            Command::Image(options) => options.run().await,
        };
        done.map(|()| ExitCode::SUCCESS)
    });
    runtime.shutdown_background();
    result
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() }
}

#[test]
fn no_two_flags_of_a_command_clash() {
    Command::command().debug_assert();
}
