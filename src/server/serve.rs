//! The MCP server, from start-up through reloads to shutdown.

use std::sync::Arc;
use std::time::Duration;

use cordon_policy::config::file::Listen;
use cordon_policy::config::{Overrides, Scope, Settings};
use cordon_sandbox::Cgroups;
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::http::{Endpoint, Identity};
use super::instance::Instance;
use super::upkeep::Role;
use crate::api::{Code, Context, Result};
use crate::broker::Caller;
use crate::mcp::{Server, ToolList, stdio};
use crate::tools::probe;

/// How long the last answers get to reach a client at shutdown.
const FLUSH_TIME: Duration = Duration::from_millis(100);

pub struct Serve {
    pub overrides: Overrides,
    pub transport: Transport,
    /// Called with each set of settings before it takes effect.
    pub on_settings: fn(&Settings),
    /// Called once, when clients can come. Over HTTP, with the URL.
    pub on_ready: fn(&Settings, Option<&str>),
}

#[derive(Clone, Copy)]
pub enum Transport {
    Stdio,
    /// At this address, else at the config's.
    Http(Option<Listen>),
}

/// The parts that a reload changes.
struct Parts {
    serve: Serve,
    instance: Arc<Instance>,
    server: Server,
    endpoint: Option<Arc<Endpoint>>,
}

impl Serve {
    /// Returns when the server has stopped, and nothing of its jobs is left.
    pub fn run(self) -> Result<()> {
        let (settings, offer) = self.load()?;
        (self.on_settings)(&settings);
        // Before any thread is started: on cgroup v2, this can move the process.
        let cgroups = Cgroups::discover();
        let runtime = tokio::runtime::Runtime::new().cannot("start the event loop")?;
        let outcome = runtime.block_on(async {
            let instance = Instance::start(settings, cgroups, Role::Server)?;
            let outcome = self.serve(Arc::clone(&instance), offer).await;
            instance.shut_down().await;
            tokio::time::sleep(FLUSH_TIME).await;
            outcome
        });
        // A read of standard input can't be interrupted.
        runtime.shutdown_background();
        outcome
    }

    fn load(&self) -> Result<(Arc<Settings>, ToolList)> {
        let settings = Settings::load(&self.overrides, Scope::Everything)?;
        cordon_policy::host::start_remembering();
        let offer = ToolList::new(&settings)?;
        Ok((settings, offer))
    }

    /// Returns when it is time to stop.
    async fn serve(self, instance: Arc<Instance>, offer: ToolList) -> Result<()> {
        let listen = |kind| signal(kind).cannot("handle signals");
        let mut interrupt = listen(SignalKind::interrupt())?;
        let mut terminate = listen(SignalKind::terminate())?;
        let mut hangup = listen(SignalKind::hangup())?;
        let mut requests = instance.reload_requests();
        let stop = CancellationToken::new();
        let _stop_on_return = stop.clone().drop_guard();

        let settings = instance.broker.settings();
        let stdio_caller =
            matches!(self.transport, Transport::Stdio).then(|| Caller::stdio(&settings));
        let server = Server::new(Arc::clone(&instance.broker), offer, stdio_caller);
        let endpoint = match self.transport {
            Transport::Http(address) => {
                Some(start_http(&instance, &server, address, stop.clone()).await?)
            }
            Transport::Stdio => {
                tokio::spawn(stdio::serve(server.clone(), stop.clone()));
                None
            }
        };
        (self.on_ready)(
            &settings,
            endpoint.as_ref().map(|endpoint| endpoint.url()).as_deref(),
        );
        drop(settings);
        tell_systemd(&[NotifyState::Ready]);

        let parts = Arc::new(Parts {
            serve: self,
            instance,
            server,
            endpoint,
        });
        // A secret's command can take long, and must not keep the server from stopping.
        let reloads = async {
            loop {
                let _receipt = tokio::select! {
                    _ = hangup.recv() => None,
                    receipt = requests.recv() => receipt,
                };
                NotifyState::monotonic_usec_now()
                    .into_iter()
                    .for_each(|now| tell_systemd(&[NotifyState::Reloading, now]));
                let parts = Arc::clone(&parts);
                match tokio::task::spawn_blocking(move || parts.reload()).await {
                    Ok(Ok(())) => tracing::info!("reloaded the config, profiles and certificates"),
                    Ok(Err(error)) => tracing::error!("keeping the old settings: {error}"),
                    Err(panic) => tracing::error!("keeping the old settings: {panic}"),
                }
                tell_systemd(&[NotifyState::Ready]);
            }
        };
        tokio::select! {
            () = reloads => {}
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            () = stop.cancelled() => {}
            // A call whose job has just ended is still to be answered.
            () = parts.instance.drained.cancelled() => tokio::time::sleep(FLUSH_TIME).await,
        }
        Ok(())
    }
}

impl Parts {
    /// Everything is read and checked before anything is replaced.
    fn reload(&self) -> Result<()> {
        let (settings, offer) = self.serve.load()?;
        if let Some(endpoint) = &self.endpoint {
            endpoint.reload(Identity::load(&settings, endpoint.address)?);
            if settings.config.http.listen.0 != self.instance.broker.settings().config.http.listen.0
            {
                tracing::warn!("a new `listen` address takes effect only at the next start");
            }
        }
        (self.serve.on_settings)(&settings);
        self.instance.reload(settings);
        self.server.set_offer(offer);
        Ok(())
    }
}

async fn start_http(
    instance: &Instance,
    server: &Server,
    address: Option<Listen>,
    stop: CancellationToken,
) -> Result<Arc<Endpoint>> {
    let settings = instance.broker.settings();
    let Listen(address) = address.unwrap_or(settings.config.http.listen);
    let identity = Identity::load(&settings, address)?;
    if settings.serve_token.is_none()
        && !settings.config.http.oauth
        && instance.broker.store().tokens()?.is_empty()
    {
        let error = Code::NotAllowed.because("HTTP never runs without a token, and there is none");
        return Err(error.fix(
            "run `cordon setup` or `cordon token add NAME --access exec`, or set \
             CORDON_SERVE_TOKEN",
        ));
    }
    // A service that can make no sandbox should fail to start, where its operator will see that.
    probe(&instance.broker).await?;
    let endpoint = Endpoint::start(
        server.clone(),
        Arc::clone(&instance.logins),
        address,
        identity,
        stop,
    )
    .await?;
    tracing::info!("listening on {}", endpoint.url());
    Ok(endpoint)
}

fn tell_systemd(state: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(state) {
        tracing::warn!("can't notify systemd: {error}");
    }
}
