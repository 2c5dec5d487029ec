//! A server that the operator has named, to which the broker sends requests with a profile's credentials.

use std::sync::Arc;

use cordon_policy::config::{Host, Origin, placeholder};
use cordon_policy::planner::PlanContext;
use http::header::AUTHORIZATION;
use http::{HeaderValue, Request};

use super::mask::Mask;
use super::upstream;
use crate::net::forward::{Background, Body, Reply};
use crate::net::rules::gate::Gate;

pub struct Endpoint {
    origin: Origin,
    gate: Gate,
    background: Background,
}

impl Endpoint {
    pub fn new(context: &Arc<PlanContext>, origin: Origin) -> Self {
        Self {
            origin,
            gate: Gate::new(context, Vec::new(), None),
            background: Background::default(),
        }
    }

    /// Adds each credential that is for its host. The reply repeats none.
    pub async fn send(&self, mut request: Request<Body>) -> Result<Reply, String> {
        let Self { origin, gate, .. } = self;
        let target = &origin.target;
        for (name, credential) in &gate.context.profile.credentials {
            if !credential.hosts.iter().any(|rule| rule.matches(target)) {
                continue;
            }
            if !origin.tls
                && !matches!(target.host, Host::Address(address) if address.is_loopback())
            {
                return Err(format!("{name} is sent only over https"));
            }
            let header = &credential.header.0;
            let scheme = if header == AUTHORIZATION {
                "Bearer "
            } else {
                ""
            };
            let value = HeaderValue::try_from(format!("{scheme}{}", placeholder(name)));
            request
                .headers_mut()
                .insert(header, value.map_err(|it| it.to_string())?);
        }
        let sent = gate
            .credentials
            .fill(&mut request, target)
            .map_err(|denial| denial.hint)?;
        let mask = Mask::new(sent.into_iter().chain(gate.credentials.secrets_for(target)));
        let reply = upstream::relay(origin, request, mask, gate, &self.background).await;
        reply.map_err(|error| format!("can't reach {origin}: {error}"))
    }
}
