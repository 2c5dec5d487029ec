//! The command line: its definition, and what several subcommands share.

mod attended;
mod commands;
mod job_name;
mod operator;
mod output;
mod session;
mod terminal;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use clap::{Parser, Subcommand};
use commands::{
    agent, allow, audit, cache, checkpoint, connect, console, doctor, drain, explain, install, job,
    login, manuals, pkg, profile, request, run, serve, setup, token, uninstall,
};
use cordon_policy::config::Account;
use cordon_policy::paths::Resolved;
use cordon_sandbox::use_one_heap;
use output::{log, print};

use crate::api::{Context, Result};
use crate::sandbox::{LAUNCHER_ARGUMENT, serve_launcher};
use crate::server::serve_detached;
use crate::store::Store;
use crate::tools::DETACHED_ARGUMENT;

/// The exit code for a failure of cordon's own, where other codes are the command's.
const OWN_FAILURE: u8 = 125;

/// Runs commands and coding agents for MCP clients, each in a fresh sandbox.
#[derive(Parser)]
#[command(name = "cordon", version)]
struct Cli {
    /// Use this config instead of ~/.config/cordon/config.toml
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run a program in a fresh sandbox
    Run(run::Args),
    /// Run a coding agent in its sandbox
    Agent(agent::Args),
    /// Sign an agent in to a subscription
    Login(login::Args),
    /// Serve MCP on standard input and output, or over HTTP
    Serve(serve::Args),
    /// Write a config, a TLS certificate and a first token
    Setup(setup::Args),
    /// Add cordon to an MCP client's settings
    Install(install::Args),
    /// Take cordon out of an MCP client's settings
    Uninstall(uninstall::Args),
    /// Let servers finish their jobs and exit, as before an upgrade
    Drain(drain::Args),
    /// Bridge standard input and output to a remote server
    Connect(connect::Args),
    /// Check the sandbox, the config, the agents and the clients
    Doctor(doctor::Args),
    /// Add, list and revoke bearer tokens
    Token(token::Args),
    /// List, follow and end jobs; show, apply and undo what they changed
    Job(job::Args),
    /// List the earlier states of a workspace, and go back to one
    Checkpoint(checkpoint::Args),
    /// List, show and check sandbox profiles
    Profile(profile::Args),
    /// Let a profile reach a host
    Allow(allow::Args),
    /// Answer the jobs that wait to reach a host
    Request(request::Args),
    /// Print a link that signs a browser in to the console
    Console(console::Args),
    /// Say whether a run could read, write or reach something, and by which rule
    Explain(explain::Args),
    /// List and clear what runs have downloaded
    Cache(cache::Args),
    /// Give this project's runs system packages, without root
    Pkg(pkg::Args),
    /// Show who called what
    Audit(audit::Args),
    /// Print a shell's completions
    Completions(manuals::Completions),
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Man(manuals::Pages),
}

pub fn main() -> ExitCode {
    if std::env::args_os()
        .nth(1)
        .is_some_and(|argument| argument == LAUNCHER_ARGUMENT)
    {
        return serve_launcher()
            .cannot("go on as the launcher")
            .map_or_else(|error| print::failure(&error, 1), |()| ExitCode::SUCCESS);
    }

    use_one_heap();
    if std::env::args_os()
        .nth(1)
        .is_some_and(|it| it == DETACHED_ARGUMENT)
    {
        let served = serve_detached(std::env::args_os().len() > 2);
        return ExitCode::from(u8::from(served.is_err()));
    }
    let Cli { config, command } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            let runs = std::env::args_os().any(|argument| argument == "run");
            return ExitCode::from(if error.use_stderr() && runs {
                OWN_FAILURE
            } else {
                error.exit_code() as u8
            });
        }
    };
    match &command {
        Command::Serve(args) => log::start(Some(args.compat)),
        _ => log::start(None),
    }

    let outcome = match command {
        Command::Run(args) => return args.run(config.as_deref()),
        Command::Agent(args) => return args.run(config),
        Command::Login(args) => args.run(config),
        Command::Job(args) => {
            return args
                .run(config)
                .unwrap_or_else(|error| print::failure(&error, 1));
        }
        Command::Checkpoint(args) => args.run(config),
        Command::Serve(args) => args.run(config),
        Command::Setup(args) => args.run(config),
        Command::Console(args) => args.run(config),
        Command::Token(args) => args.run(config),
        Command::Profile(args) => args.run(config.as_deref()),
        Command::Allow(args) => args.run(config.as_deref()),
        Command::Explain(args) => {
            return args
                .run(config.as_deref())
                .unwrap_or_else(|error| print::failure(&error, 2));
        }
        Command::Uninstall(args) => args.run(),
        Command::Drain(args) => {
            return args.run().unwrap_or_else(|error| print::failure(&error, 1));
        }
        Command::Pkg(args) => args.run(config),
        Command::Cache(args) => args.run(),
        Command::Install(args) => args.run(config.as_deref()),
        Command::Connect(args) => args.run(config.as_deref()),
        Command::Request(args) => args.run(config.as_deref()),
        Command::Doctor(args) => {
            return args
                .run(config)
                .unwrap_or_else(|error| print::failure(&error, 1));
        }
        Command::Completions(args) => args.run(),
        Command::Man(args) => args.run(),
        Command::Audit(args) => args.run(),
    };
    outcome.map_or_else(|error| print::failure(&error, 1), |()| ExitCode::SUCCESS)
}

fn open_store() -> Result<Arc<Store>> {
    Store::open(&Account::current()?.state_folder).map(Arc::new)
}

/// Makes a path from the command line absolute.
fn absolute(text: &str) -> Result<PathBuf> {
    let current = std::env::current_dir().cannot("find the current folder");
    // The shell's name for it may go through a link, and the paths that the user types do so too.
    let named = std::env::var_os("PWD").map(PathBuf::from).filter(|named| {
        named.is_absolute()
            && !named.starts_with("/proc")
            && current.as_ref() == Ok(&Resolved::new(named).path)
    });
    let current = named.map_or(current, Ok);
    let base = if text.starts_with(['/', '~']) {
        Path::new("/").to_owned()
    } else {
        current?
    };
    Ok(Account::current()?.absolute(text, &base))
}

/// A runtime that starts no thread of its own.
fn small_runtime() -> Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .cannot("start the event loop")
}
