//! Passes a call to another host, once it has been admitted here.

use cordon_policy::config::{AccessLevel, LOCAL, Machine};
use cordon_policy::redact::MARKER;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use crate::api::text::KEYWORD;
use crate::api::{Code, Result};
use crate::broker::{Call, Caller};
use crate::fleet::Principal;
use crate::store::Grant;

/// Longer than any time-out.
pub const FOR_EVER: u64 = 1_000_000_000;

#[derive(Serialize, JsonSchema)]
pub struct HostSummary {
    #[schemars(extend("format" = KEYWORD))]
    pub name: String,
    /// local, ssh or command.
    #[schemars(extend("format" = KEYWORD))]
    pub kind: String,
    /// Where ssh goes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
    /// The most that you may do there.
    #[schemars(extend("format" = KEYWORD))]
    pub access: String,
    /// Whether a connection is open now. A call opens one.
    pub connected: bool,
    /// True if each call starts anew there, so that no job outlasts its call.
    pub per_call: bool,
}

/// A token's roots are paths of this machine, and would not hold elsewhere. So such a token needs
/// to name the host.
fn may_reach(grant: &Grant, host: &str) -> bool {
    grant.hosts.iter().any(|named| named == host)
        || (grant.hosts.is_empty() && (host == LOCAL || grant.roots.is_empty()))
}

/// The machines that this caller may use.
pub fn list_hosts(call: &Call) -> Vec<HostSummary> {
    let summary = |machine: &Machine| HostSummary {
        name: machine.name.clone(),
        kind: if machine.is_local() {
            LOCAL
        } else {
            machine.destination.as_ref().map_or("command", |_| "ssh")
        }
        .to_owned(),
        address: machine.destination.clone(),
        access: access_on(call, machine).to_string(),
        connected: machine.is_local() || call.broker.fleet.is_connected(machine),
        per_call: machine.per_call,
    };
    call.settings
        .machines
        .0
        .values()
        .filter(|machine| may_reach(&call.client.caller.grant, &machine.name))
        .map(summary)
        .collect()
}

/// The host that this call may use the tool on, by default this machine.
pub(super) fn admit(call: &Call, name: Option<&str>) -> Result<Machine> {
    let name = name.map_or(LOCAL, str::trim).to_lowercase();
    if name.is_empty() {
        return Err(Code::InvalidArgument
            .because("`host` is empty")
            .fix("name one, or leave it out for this machine"));
    }
    if !may_reach(&call.client.caller.grant, &name) {
        let hosts: Vec<_> = list_hosts(call).into_iter().map(|host| host.name).collect();
        let error =
            Code::AccessDenied.because(format_args!("this token can't use the host {name}"));
        return Err(error.fix(format_args!("give `host` as one of: {}", hosts.join(", "))));
    }
    let machine = call.settings.machines.get(&name)?;
    let needed = call.tool().level;
    match access_on(call, machine) {
        access if access < needed => Err(Code::AccessDenied.because(format_args!(
            "the host {name} has agent_access = {access}; {} needs {needed}",
            call.tool().name
        ))),
        _ => Ok(machine.clone()),
    }
}

/// `waits` says whether the tool can leave a job running.
pub(super) async fn forward(
    call: &mut Call,
    machine: &Machine,
    mut arguments: Map<String, Value>,
    waits: bool,
) -> Result<Value> {
    let has_marker = |key: &&str| {
        arguments
            .get(*key)
            .and_then(Value::as_str)
            .is_some_and(|text| text.contains(MARKER))
    };
    if let Some(key) = ["content", "new"].into_iter().find(has_marker) {
        // The far side can't tell whether this server has put it in a secret's place.
        let error = Code::Conflict.because(format_args!(
            "`{key}` holds {MARKER}, and writing that could destroy a secret"
        ));
        return Err(
            error.fix("use file_edit, with `old` and `new` that leave the redacted part out")
        );
    }
    // Which of them applies there is not known here.
    for tool in call.tool().stands_for.clone() {
        if call.settings.config.tool(&tool).enabled {
            call.obey(&tool)?;
        }
    }
    if waits && machine.per_call {
        if arguments.get("wait").and_then(Value::as_f64) == Some(0.0) {
            let error = Code::InvalidArgument.because(format_args!(
                "on the host {}, no job outlasts its call",
                machine.name
            ));
            return Err(error.fix("leave `wait` out"));
        }
        arguments.insert("wait".into(), FOR_EVER.into());
    } else if waits && arguments.get("wait").is_none_or(Value::is_null) {
        arguments.insert("wait".into(), json!(call.settings.config.jobs.wait));
    }
    call.confirm(|| format!("Host: {}\nArguments: {}", machine.name, json!(arguments)))
        .await?;

    let Caller {
        owner,
        name,
        revoked,
        ..
    } = &*call.client.caller;
    let owner = hex::encode(&Sha256::digest(owner)[..8]);
    let access = access_on(call, machine);
    let principal = Principal {
        owner,
        name: name.clone(),
        access,
        link_timeout: machine.link_timeout,
    };
    let link = call
        .unless_cancelled(call.broker.fleet.link(machine, &principal, revoked))
        .await??;
    let result = link
        .call(
            &call.tool().name,
            arguments,
            &call.client.progress,
            call.cancellation(),
        )
        .await?;

    if call.tool().level > AccessLevel::Observe {
        call.detail.job_id = result["job_id"].as_str().and_then(|id| id.parse().ok());
        call.detail.exit_code = result["exit_code"].as_i64().map(|code| code as i32);
    }
    Ok(result)
}

fn access_on(call: &Call, machine: &Machine) -> AccessLevel {
    call.client
        .caller
        .grant
        .access
        .min(call.settings.max_access)
        .min(call.settings.drop_in.access_on(machine))
}
