//! [`Run`], the one result of everything that runs.

use std::path::Path;

use cordon_policy::api::Denial;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::text::KEYWORD;
use super::{Change, Changes, CheckpointId, Cursor, JobId, Name, RequestId, Review};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Run {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job_id: Option<JobId>,
    pub state: State,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    /// The signal that ended the command, such as SIGKILL.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("format" = KEYWORD))]
    pub signal: Option<String>,
    pub stdout: String,
    pub stderr: String,
    /// Whether the middle of stdout or stderr was left out.
    pub truncated: bool,
    /// Where the output ends. As `since`, it asks for what follows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cursor: Option<Cursor>,
    /// What a full-screen program shows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub screen: Option<String>,
    /// What stands out on it, such as a menu's choice.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub highlighted: Vec<String>,
    pub duration_ms: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    pub sandbox: Confinement,
    /// The further projects that counted as its workspace.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub also: Vec<String>,
    /// What the sandbox refused, and how to allow it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub denials: Vec<Denial>,
    /// The ports that it has listened on, and that were then reachable at the host's 127.0.0.1.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub published: Vec<u16>,
    /// The ports of a running service.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub listening: Vec<u16>,
    /// Connections that wait for the operator, who answers with `cordon request`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requests: Vec<HostRequest>,
    /// Anything else that the caller should know about this run.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<AgentReport>,
    /// Present if the run worked on a view, whose changes reach the workspace only through
    /// job_apply.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub review: Option<Review>,
    /// The workspace as it was before, if this run has changed it. job_undo takes that back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<CheckpointId>,
    /// What has changed in the workspace during this run, or how its view differs from that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes: Option<Vec<Change>>,
    /// How many changes the list leaves out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub more_changes: Option<usize>,
    /// How many further changed files git ignores. From a view, they are applied only when named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ignored_changes: Option<usize>,
    /// The ignored files and folders that hold those changes, 20 at most.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ignored_paths: Vec<String>,
}

impl Run {
    /// With nothing yet but its further projects.
    pub fn working_in<'a>(also: impl Iterator<Item = &'a Path>) -> Self {
        Self {
            also: also.map(|path| Name(path.to_owned()).into()).collect(),
            ..Self::default()
        }
    }

    /// Leaves it without any.
    pub fn take_changes(&mut self) -> Changes {
        Changes {
            changes: self.changes.take().unwrap_or_default(),
            more_changes: self.more_changes.take(),
            ignored_changes: self.ignored_changes.take(),
            ignored_paths: std::mem::take(&mut self.ignored_paths),
            ..Changes::none()
        }
    }

    pub fn set_changes(&mut self, listed: Changes) {
        self.changes = Some(listed.changes);
        self.more_changes = listed.more_changes;
        self.ignored_changes = listed.ignored_changes;
        self.ignored_paths = listed.ignored_paths;
    }

    /// Adds those of `denials` whose target has none yet.
    pub fn add_denials(&mut self, denials: impl IntoIterator<Item = Denial>) {
        for denial in denials {
            if self
                .denials
                .iter()
                .all(|known| known.target != denial.target)
            {
                self.denials.push(denial);
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HostRequest {
    pub request_id: RequestId,
    pub target: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    Running,
    Exited,
    Killed,
    TimedOut,
    Cancelled,
    OutOfMemory,
    Interrupted,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Usage {
    pub cpu_ms: u64,
    pub peak_memory_bytes: u64,
}

/// What was really enforced, as opposed to what was asked for.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Confinement {
    #[schemars(extend("format" = KEYWORD))]
    pub profile: String,
    pub enforced: Vec<Layer>,
    pub landlock_abi: u32,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Layer {
    Namespaces,
    Landlock,
    Seccomp,
    Cgroup,
}

impl From<cordon_sandbox::channel::Layer> for Layer {
    fn from(layer: cordon_sandbox::channel::Layer) -> Self {
        use cordon_sandbox::channel::Layer as Enforced;
        match layer {
            Enforced::Namespaces => Self::Namespaces,
            Enforced::Landlock => Self::Landlock,
            Enforced::Seccomp => Self::Seccomp,
            Enforced::Cgroup => Self::Cgroup,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AgentReport {
    /// The agent's final message, or the cause of its failure.
    pub answer: String,
    pub failed: bool,
    /// The model that was asked for, if one was. A resume keeps it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input_tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost_usd: Option<f64>,
    /// The latest, while it runs or with `since`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<Step>,
    /// While it runs: whether job_input can send it a message.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steerable: Option<bool>,
}

impl AgentReport {
    pub fn tokens(&self) -> Option<u64> {
        Some(
            self.input_tokens?
                .saturating_add(self.output_tokens.unwrap_or(0)),
        )
    }
}

/// One thing that an agent has said or done.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Step {
    pub kind: StepKind,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum StepKind {
    Message,
    Command,
    Edit,
    Read,
    Tool,
}
