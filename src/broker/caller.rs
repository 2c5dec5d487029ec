//! Who is calling, and what that client may do.

use cordon_policy::config::{AccessLevel, Roots, Settings};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::api::text::abridged;
use crate::api::{Code, Error, Result};
use crate::fleet::Principal;
use crate::store::{Grant, OPERATOR};

const CONSOLE: &str = "console";
const STDIO: &str = "stdio";
const ENVIRONMENT: &str = "environment";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum CallerKind {
    /// Whoever runs cordon's own commands, or uses its console. They see every job.
    Operator,
    Client,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Caller {
    pub kind: CallerKind,
    /// Whom its jobs and records belong to.
    pub owner: String,
    pub name: String,
    pub grant: Grant,
    #[serde(skip)]
    pub revoked: CancellationToken,
}

impl Caller {
    /// The names of the callers that have no stored token. No token may take one.
    pub const RESERVED_NAMES: [&str; 4] = [STDIO, OPERATOR, CONSOLE, ENVIRONMENT];

    /// stdio servers with the same roots are one owner, so jobs are found again after a restart.
    pub fn stdio(settings: &Settings) -> Self {
        let roots: Vec<_> = settings
            .roots
            .iter()
            .map(|root| root.path.to_string_lossy())
            .collect();
        Self {
            owner: format!("stdio:{}", roots.join(":")),
            ..Self::without_token(STDIO)
        }
    }

    /// This stdio client, when it is another cordon that calls for one of its own clients.
    pub fn acting_for(&self, principal: &Principal) -> Self {
        let grant = Grant {
            access: self.grant.access.min(principal.access),
            ..self.grant.clone()
        };
        Self {
            owner: format!("{}#{}", self.owner, principal.owner),
            name: format!("{}:{}", self.name, abridged(&principal.name, 64)),
            grant,
            ..self.clone()
        }
    }

    pub fn operator() -> Self {
        Self {
            kind: CallerKind::Operator,
            ..Self::without_token(OPERATOR)
        }
    }

    /// The operator, in a browser.
    pub fn console() -> Self {
        Self {
            name: CONSOLE.into(),
            ..Self::operator()
        }
    }

    /// The holder of `CORDON_SERVE_TOKEN`.
    pub fn of_environment() -> Self {
        Self::without_token(ENVIRONMENT)
    }

    fn without_token(name: &str) -> Self {
        Self {
            kind: CallerKind::Client,
            owner: name.to_owned(),
            name: name.to_owned(),
            grant: Grant::whole(AccessLevel::Exec),
            revoked: CancellationToken::new(),
        }
    }

    pub fn may_use(&self, tool: &ToolSpec, settings: &Settings) -> Result<()> {
        let name = &tool.name;
        let tools = &self.grant.tools;
        let access = self.grant.access.min(settings.max_access);
        let is_off = |name: &&String| !settings.config.tool(name).enabled;
        let all_off = tool
            .stands_for
            .first()
            .filter(|_| tool.stands_for.iter().all(|name| is_off(&name)));
        if self.revoked.is_cancelled() {
            Err(Code::AccessDenied.because("this token has been revoked"))
        } else if let Some(off) = Some(name).filter(is_off).or(all_off) {
            Err(switched_off(off))
        } else if access < tool.level {
            let error = format!(
                "{name} needs the level {}, and this client has {access}",
                tool.level
            );
            Err(Code::AccessDenied.because(error).fix(format_args!(
                "ask the operator for `--access {}`",
                tool.level
            )))
        } else if !tools.is_empty() && !tools.contains(name) {
            let error = format!("this token may use only {}", tools.join(", "));
            Err(Code::AccessDenied.because(error).fix(format_args!(
                "ask the operator for one with `--tool {name}`"
            )))
        } else {
            Ok(())
        }
    }

    pub fn roots(&self, settings: &Settings) -> Result<Roots> {
        if self.grant.roots.is_empty() {
            return Ok(settings.roots.clone());
        }
        settings
            .roots
            .narrowed(&self.grant.roots, &settings.account)
            .ok_or_else(|| {
                Code::AccessDenied
                    .because("none of this token's roots is a folder within the server's")
                    .fix("ask the operator for a new token")
            })
    }
}

pub(super) fn switched_off(tool: &str) -> Error {
    Code::NotAllowed
        .because(format_args!("the operator has switched {tool} off"))
        .fix("use another tool")
}

/// What the broker needs to know of a tool.
#[derive(Clone, Debug)]
pub struct ToolSpec {
    pub name: String,
    pub level: AccessLevel,
    /// The default profile, if the tool uses a sandbox.
    pub profile: Option<String>,
    /// What the client calls it, if that is a drop-in's name. Settings go by `name` even so.
    pub alias: Option<String>,
    /// Whether it ends work or frees space. Such a call acts first, and is recorded afterwards.
    pub is_way_out: bool,
    /// Whether its record can wait for that of its job, and go in with the same commit.
    pub is_recorded_with_job: bool,
    /// The tools that it can do the work of. It can be used only while one of them is enabled.
    pub stands_for: Vec<String>,
}

impl ToolSpec {
    pub fn new(name: &str, level: AccessLevel, profile: Option<&str>) -> Self {
        Self {
            name: name.to_owned(),
            level,
            profile: profile.map(String::from),
            alias: None,
            is_way_out: false,
            is_recorded_with_job: false,
            stands_for: Vec::new(),
        }
    }
}
