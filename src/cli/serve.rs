//! `cordon serve`: the MCP server, from start-up through reloads to shutdown.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::{absolute, log, print};
use crate::broker::{Broker, Caller, Overrides, Role, Settings};
use crate::mcp::http::{Endpoint, Identity};
use crate::mcp::{Server, Toolbox, stdio};
use crate::policy::compat::Compat;
use crate::policy::config::Listen;
use crate::policy::{AccessLevel, HostRule};
use crate::sandbox::Cgroups;
use crate::wire::{Code, Context, Result};

/// How long the last answers get to reach a client at shutdown.
const FLUSH_TIME: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    /// Serve HTTP instead of stdio, at ADDR or the config's address (default 127.0.0.1:8911)
    #[arg(long, value_name = "ADDR")]
    http: Option<Option<Listen>>,
    /// Offer this folder, instead of the config's roots or the current folder
    #[arg(long, value_name = "DIR", value_parser = absolute)]
    root: Vec<PathBuf>,
    /// The most that a client may do: none, observe, manage or exec
    #[arg(long, value_name = "LEVEL", default_value = "exec")]
    access: AccessLevel,
    /// Let every run reach this host, on port 443 unless given
    #[arg(long, value_name = "HOST[:PORT]")]
    allow_host: Vec<HostRule>,
    /// Refuse every run if there is no cgroup to limit it
    #[arg(long)]
    require_limits: bool,
    /// Stand in for this server, with its tools and settings
    #[arg(long, value_name = "NAME", ignore_case = true)]
    pub compat: Option<Compat>,
}

impl Args {
    pub fn run(self, config: Option<PathBuf>) -> Result<()> {
        let Self { http, root: roots, access, allow_host: allow_hosts, require_limits, compat } = self;
        let http = http.or((compat == Some(Compat::Omarchy)).then_some(None));
        let overrides = Overrides { config, roots, allow_hosts, require_limits, access: Some(access), compat };
        let (settings, toolbox) = load(&overrides)?;
        log::redact_with(&settings.redactor);
        let cgroups = Cgroups::discover();

        let runtime = tokio::runtime::Runtime::new().cannot("start the event loop")?;
        let outcome = runtime.block_on(async {
            let broker = Broker::start(settings.into(), cgroups, Role::Server)?;
            let server =
                Server::new(broker.clone(), toolbox, http.is_none().then(|| Caller::stdio(&broker.settings())));
            let outcome = serve(&server, http, &overrides).await;
            broker.shut_down().await;
            tokio::time::sleep(FLUSH_TIME).await;
            outcome
        });
        // A read of standard input can't be interrupted.
        runtime.shutdown_background();
        outcome
    }
}

fn load(overrides: &Overrides) -> Result<(Settings, Toolbox)> {
    let settings = Settings::load(overrides)?;
    let toolbox = Toolbox::new(&settings)?;
    Ok((settings, toolbox))
}

/// Returns when it is time to stop.
async fn serve(server: &Server, http: Option<Option<Listen>>, overrides: &Overrides) -> Result<()> {
    let listen = |kind| signal(kind).cannot("handle signals");
    let (mut interrupt, mut terminate, mut hangup) =
        (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?, listen(SignalKind::hangup())?);
    let mut requests = server.broker.reload_requests();
    let stop = CancellationToken::new();
    let _stop_on_return = stop.clone().drop_guard();

    let endpoint = match http {
        Some(address) => Some(start_http(server, address, stop.clone()).await?),
        None => {
            if std::io::stdin().is_terminal() {
                explain_stdio(&server.broker.settings());
            }
            tokio::spawn(stdio::serve(server.clone(), stop.clone()));
            None
        }
    };
    tell_systemd(&[NotifyState::Ready]);
    // A secret's command can take any time, and must not keep the server from stopping.
    let reloads = async {
        loop {
            let _receipt = tokio::select! {
            _ = hangup.recv() => None,
            receipt = requests.recv() => receipt,
            };
            NotifyState::monotonic_usec_now().into_iter().for_each(|now| tell_systemd(&[NotifyState::Reloading, now]));
            let (server, endpoint, overrides) = (server.clone(), endpoint.clone(), overrides.clone());
            match tokio::task::spawn_blocking(move || reload(&server, endpoint.as_deref(), &overrides)).await {
                Ok(Ok(())) => tracing::info!("reloaded the config, profiles and certificates"),
                Ok(Err(error)) => tracing::error!("keeping the old settings: {error}"),
                Err(error) => tracing::error!("keeping the old settings: {error}"),
            }
            tell_systemd(&[NotifyState::Ready]);
        }
    };
    tokio::select! {
        () = reloads => {}
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
        () = stop.cancelled() => {}
    }
    Ok(())
}

fn tell_systemd(state: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(state) {
        tracing::warn!("can't notify systemd: {error}");
    }
}

async fn start_http(
    server: &Server,
    address: Option<Listen>,
    stop: CancellationToken,
) -> Result<std::sync::Arc<Endpoint>> {
    let settings = server.broker.settings();
    let Listen(address) = address.unwrap_or(settings.config.http.listen);
    let identity = Identity::load(&settings, address)?;
    if settings.serve_token.is_none() && server.broker.store().tokens()?.is_empty() {
        let error = Code::NotAllowed.because("HTTP never runs without a token, and there is none");
        return Err(error.fix("run `cordon setup` or `cordon token add NAME --access exec`, or set CORDON_SERVE_TOKEN"));
    }
    server.broker.probe().await?;
    let endpoint = Endpoint::start(server.clone(), address, identity, stop).await?;
    tracing::info!("listening on {}", endpoint.url());
    if std::io::stderr().is_terminal() {
        print::remark(format_args!(
            "a client needs that URL and a token; for example:\n\n  cordon install claude-code --url {}\n",
            endpoint.url()
        ));
    }
    Ok(endpoint)
}

fn reload(server: &Server, endpoint: Option<&Endpoint>, overrides: &Overrides) -> Result<()> {
    let (settings, toolbox) = load(overrides)?;
    if let Some(endpoint) = endpoint {
        endpoint.reload(Identity::load(&settings, endpoint.address)?);
        if settings.config.http.listen.0 != server.broker.settings().config.http.listen.0 {
            tracing::warn!("a new `listen` address takes effect only at the next start");
        }
    }
    log::redact_with(&settings.redactor);
    server.reload(settings, toolbox);
    Ok(())
}

fn explain_stdio(settings: &Settings) {
    let root = settings.roots.first().to_string_lossy();
    let root = shlex::try_quote(&root).unwrap_or_default();
    print::remark(format_args!(
        "this is an MCP server, waiting for a client on standard input. Ctrl-C ends it.\n\n\
         A client on this machine starts it itself. For example:\n\n  \
         cordon install claude-code      # or codex, hermes, cursor, vscode, claude-desktop\n  \
         claude mcp add cordon -- cordon serve --root {root}\n\n\
         For a client on another machine:\n\n  \
         cordon setup --name THIS_HOST && cordon serve --http\n"
    ));
}
