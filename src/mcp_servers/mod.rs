//! The user's MCP servers, for as long as one job of an agent.
//!
//! ```text
//! agent ── HTTP at its proxy ──> front ──┬─> command    a sandbox of its own, over standard streams
//!                                audit,  └─> remote     a URL, with the profile's credentials
//!                                redact
//! ```
//!
//! The agent gets the messages, and nothing else of a server.

mod answer;
mod command;
mod front;
mod remote;
mod requests;

use std::collections::BTreeMap;
use std::sync::Arc;

use cordon_policy::redact::Redactor;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use http::{Request, StatusCode};

use self::command::Command;
use self::front::{Back, Front};
use self::remote::Remote;
use crate::agents::{Server, ServerPlace};
use crate::api::{JobId, Result, Run};
use crate::broker::Call;
use crate::jobs::Extension;
use crate::net::{Body, MCP_ROUTE, plain};
use crate::run::RunSpec;

/// By their names.
pub struct McpServers(Arc<BTreeMap<String, Arc<Front>>>);

impl McpServers {
    /// Has the agent of `spec` reach them.
    pub fn new(
        call: &Call,
        job: JobId,
        servers: Vec<Server>,
        redactor: &Arc<Redactor>,
        spec: &mut RunSpec,
    ) -> Self {
        let trail = Arc::new(call.trail(job));
        let front = |Server {
                         name,
                         context,
                         place,
                         ..
                     }| {
            let profile = context.profile.name.clone();
            let back = match place {
                ServerPlace::Command(argv) => {
                    let runner = Arc::clone(&call.broker.runner);
                    Back::Command(
                        Command::new(&name, context, argv, runner, Arc::clone(&trail)).into(),
                    )
                }
                ServerPlace::Url(origin, path) => {
                    Back::Remote(Remote::new(context, origin, path).into())
                }
            };
            let front = Front {
                name: name.clone(),
                profile,
                back,
                trail: Arc::clone(&trail),
                redactor: Arc::clone(redactor),
            };
            (name, Arc::new(front))
        };
        let fronts = Arc::new(BTreeMap::from_iter(servers.into_iter().map(front)));
        let this = Self(Arc::clone(&fronts));
        spec.mcp = Some(Arc::new(move |request: Request<Body>| {
            let name = request.uri().path().trim_start_matches(MCP_ROUTE);
            match fronts.get(name) {
                Some(front) => Arc::clone(front).answer(request).boxed(),
                None => {
                    async { plain(StatusCode::NOT_FOUND, "there is no such MCP server") }.boxed()
                }
            }
        }));
        this
    }

    /// Returns notes, when none of their processes is left.
    async fn stop(&self) -> Vec<String> {
        let each = self.0.values().map(|front| async {
            let troubles = match &front.back {
                Back::Command(command) => command.stop().await,
                Back::Remote(remote) => remote.trouble(),
            };
            Vec::from_iter(
                troubles
                    .iter()
                    .map(|it| format!("the MCP server {}: {it}", front.name)),
            )
        });
        join_all(each).await.concat()
    }
}

impl Extension for McpServers {
    fn before_plan<'a>(
        &'a mut self,
        spec: &'a mut RunSpec,
        _: &'a (dyn Fn(&str) + Sync),
    ) -> BoxFuture<'a, Result<()>> {
        for front in self.0.values() {
            if let Back::Command(command) = &front.back {
                command.start(spec);
            }
        }
        std::future::ready(Ok(())).boxed()
    }

    fn finish<'a>(self: Box<Self>, run: &'a mut Run, _: Option<&'a str>) -> BoxFuture<'a, ()> {
        async move { run.notes.extend(self.stop().await) }.boxed()
    }

    fn abandon(self: Box<Self>) -> BoxFuture<'static, ()> {
        async move { drop(self.stop().await) }.boxed()
    }
}
