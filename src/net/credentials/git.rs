//! Carries git's fetches and pushes to the profile's repositories, and adds the token that the
//! sandbox never holds.
//!
//! A request only picks a repository and one of git's four operations. Its path is never passed on.

use std::sync::atomic::{AtomicBool, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine};
use cordon_policy::config::{GIT_ROUTE, Remote, TOKEN_USER, VariableName};
use cordon_policy::planner::PlanContext;
use http::header::{AUTHORIZATION, LOCATION};
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode};
use secrecy::{ExposeSecret, SecretString};

use super::mask::Mask;
use super::upstream;
use crate::api::{Denial, DenialKind};
use crate::net::forward::{self, Background, Body, Reply, plain};
use crate::net::rules::gate::Gate;

const OPERATIONS: [(Method, &str); 4] = [
    (Method::GET, "/info/refs?service=git-upload-pack"),
    (Method::POST, "/git-upload-pack"),
    (Method::GET, "/info/refs?service=git-receive-pack"),
    (Method::POST, "/git-receive-pack"),
];
/// Some servers let other headers change the method or the path.
const HEADERS: [&str; 7] = [
    "accept",
    "content-encoding",
    "content-length",
    "content-type",
    "git-protocol",
    "transfer-encoding",
    "user-agent",
];

pub struct Remotes {
    /// In the profile's order.
    listed: Vec<Listed>,
    may_push: bool,
}

struct Listed {
    remote: Remote,
    name: VariableName,
    secret: Option<SecretString>,
    /// Whether the server has redirected the address to its form with `.git`, as GitLab does.
    needs_suffix: AtomicBool,
}

impl Listed {
    /// `operation` is one of [`OPERATIONS`].
    async fn send(
        &self,
        mut request: Request<Body>,
        operation: &str,
        mask: Mask,
        gate: &Gate,
        background: &Background,
    ) -> std::io::Result<Reply> {
        let Remote { origin, path } = &self.remote;
        let suffixed = format!("/{path}.git{operation}");
        if !self.needs_suffix.load(Ordering::Relaxed) {
            // Each fetch and push begins with a GET, which has no body and so can be sent again.
            let mut again = Request::new(forward::body(String::new()));
            *again.headers_mut() = request.headers().clone();
            let can_repeat = request.method() == Method::GET;
            *request.uri_mut() = format!("/{path}{operation}")
                .parse()
                .map_err(std::io::Error::other)?;
            let reply = upstream::relay(origin, request, mask.clone(), gate, background).await?;
            let leads_to_suffixed = reply
                .headers()
                .get(LOCATION)
                .is_some_and(|place| *place == suffixed || *place == format!("{origin}{suffixed}"));
            if !(can_repeat && reply.status().is_redirection() && leads_to_suffixed) {
                return Ok(reply);
            }
            self.needs_suffix.store(true, Ordering::Relaxed);
            request = again;
        }
        *request.uri_mut() = suffixed.parse().map_err(std::io::Error::other)?;
        upstream::relay(origin, request, mask, gate, background).await
    }
}

impl Remotes {
    pub fn new(context: &PlanContext) -> Self {
        let listed = |(remote, name): (&Remote, &VariableName)| Listed {
            remote: remote.clone(),
            name: name.clone(),
            secret: context.settings.secrets.get(name).cloned(),
            needs_suffix: AtomicBool::new(false),
        };
        Self {
            listed: context.profile.git.remotes.iter().map(listed).collect(),
            may_push: context.view.is_none(),
        }
    }

    pub(in crate::net) async fn answer(
        &self,
        mut request: Request<Body>,
        gate: &Gate,
        background: &Background,
    ) -> Reply {
        let path = request
            .uri()
            .path_and_query()
            .map_or("", |path| path.as_str())
            .to_owned();
        let found = || {
            let (number, rest) = path.strip_prefix(GIT_ROUTE)?.split_once('/')?;
            let entry = self.listed.get(number.parse::<usize>().ok()?)?;
            Some((entry, rest, rest.strip_prefix(entry.remote.bare_path())?))
        };
        let Some((listed, whole, rest)) = found() else {
            return plain(
                StatusCode::FORBIDDEN,
                "that is none of the repositories under [git.remotes]",
            );
        };
        let Listed {
            remote,
            name,
            secret,
            ..
        } = listed;
        let refuse = |why: &dyn std::fmt::Display| {
            gate.note_refusal(Denial::new(DenialKind::Git, remote, why));
            plain(StatusCode::FORBIDDEN, why)
        };

        let rest = rest.strip_prefix(".git").unwrap_or(rest);
        let Some((_, operation)) = OPERATIONS
            .iter()
            .find(|(method, path)| method == request.method() && *path == rest)
        else {
            // Git rewrites by prefix, so `app-docs` arrives here along with `app`. It goes on by
            // itself, with no token.
            return match HeaderValue::try_from(format!("{}/{whole}", remote.origin)) {
                Ok(address) if request.method() == Method::GET => {
                    let mut reply = plain(
                        StatusCode::TEMPORARY_REDIRECT,
                        "that is not under [git.remotes]",
                    );
                    reply.headers_mut().insert(LOCATION, address);
                    reply
                }
                _ => refuse(&format_args!(
                    "the token for {remote} is only for git's fetch and push"
                )),
            };
        };
        if !self.may_push && operation.ends_with("receive-pack") {
            return refuse(&format_args!(
                "a review run can't push to {remote}; apply its changes, and push from another run"
            ));
        }
        let Some((credential, mask)) = secret.as_ref().and_then(basic) else {
            return refuse(&format_args!(
                "{remote} needs the secret {name}; the operator can set it under [secrets]"
            ));
        };

        let passed = request
            .headers()
            .iter()
            .filter(|(name, _)| HEADERS.contains(&name.as_str()));
        let headers: HeaderMap = passed
            .map(|(name, value)| (name.clone(), value.clone()))
            .chain([(AUTHORIZATION, credential)])
            .collect();

        *request.headers_mut() = headers;
        match listed
            .send(request, operation, mask, gate, background)
            .await
        {
            // Git would otherwise ask for a password.
            Ok(reply) if reply.status() == StatusCode::UNAUTHORIZED => refuse(&format_args!(
                "{remote} refused {name} (HTTP 401); the operator can change it under [secrets]"
            )),
            Ok(reply) if reply.status().is_redirection() => {
                let place = reply
                    .headers()
                    .get(LOCATION)
                    .and_then(|it| it.to_str().ok()?.split("/info/refs").next())
                    .unwrap_or("?");
                refuse(&format_args!(
                    "{remote} has moved to {place}; the operator can list that under [git.remotes]"
                ))
            }
            Ok(reply) => reply,
            Err(error) => plain(
                StatusCode::BAD_GATEWAY,
                format_args!("can't reach {remote}: {error}"),
            ),
        }
    }
}

/// Most forges take a token as the password of any user. For the others, the secret is
/// `USER:PASSWORD`.
fn basic(secret: &SecretString) -> Option<(HeaderValue, Mask)> {
    let secret = secret.expose_secret();
    let (user, password) = secret.split_once(':').unwrap_or((TOKEN_USER, secret));
    let login = BASE64_STANDARD.encode(format!("{user}:{password}"));
    let mut value = HeaderValue::try_from(format!("Basic {login}")).ok()?;
    value.set_sensitive(true);
    Some((value, Mask::new([&login, password])))
}
