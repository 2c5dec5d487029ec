//! What a run's result and audit record say of its network.

use std::collections::{BTreeMap, BTreeSet};

use crate::api::{Denial, HostRequest, Run};

/// How many hosts of each kind are remembered. A run can name any number.
pub const MAX_REMEMBERED: usize = 64;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Traffic {
    pub reached: BTreeSet<String>,
    pub refused: BTreeMap<String, Denial>,
    /// Why an allowed host could not be reached, for clients that saw only their connection close.
    pub unreachable: BTreeMap<String, String>,
    /// Why no connection can be diverted, if that has failed.
    pub netfilter_trouble: Option<String>,
    pub published: BTreeSet<u16>,
    /// The ports of a service.
    pub listening: BTreeSet<u16>,
    pub requests: Vec<HostRequest>,
    /// The ports that cordon holds in the sandbox, each with what to tell a run that wants it.
    pub held: BTreeMap<u16, Denial>,
    pub tokens: Tokens,
    /// An agent's request was refused at a limit, which ends the run.
    pub out_of_tokens: Option<Denial>,
}

/// As the relay has counted them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tokens {
    pub input: u64,
    pub output: u64,
}

impl Tokens {
    pub fn total(self) -> u64 {
        self.input.saturating_add(self.output)
    }

    /// They take the place of the agent's own figures.
    pub fn show_in(self, run: &mut Run) {
        if let Some(agent) = run.agent.as_mut().filter(|_| self.total() > 0) {
            (agent.input_tokens, agent.output_tokens) = (Some(self.input), Some(self.output));
        }
    }
}

impl Traffic {
    /// Its denials take the place of any that were only guessed from the run's output.
    pub fn show_in(&self, run: &mut Run) {
        run.denials
            .retain(|denial| !self.refused.contains_key(&denial.target));
        run.denials.splice(..0, self.refused.values().cloned());
        run.add_denials(self.out_of_tokens.clone());
        run.published = self.published.iter().copied().collect();
        run.listening = self.listening.iter().copied().collect();
        run.requests.clone_from(&self.requests);
        let note = |(target, cause)| format!("{target} is allowed, but can't be reached: {cause}");
        run.notes.extend(self.unreachable.iter().map(note));
    }

    /// The denials for the held ports that, by its `output`, the run has tried to listen on.
    pub fn wanted_ports(&self, output: &str) -> Vec<Denial> {
        if self.held.is_empty() {
            return Vec::new();
        }
        let output = output.to_ascii_lowercase();
        if ![
            "eaddrinuse",
            "already in use",
            "is in use",
            "address in use",
        ]
        .iter()
        .any(|phrase| output.contains(phrase))
        {
            return Vec::new();
        }
        let is_named = |port: u16| {
            let mut numbers = output.split(|character: char| !character.is_ascii_digit());
            numbers.any(|number| number.parse() == Ok(port))
        };
        // Some programs do not say which port it was.
        let names_none = !self.held.keys().any(|port| is_named(*port));
        let wanted = self
            .held
            .iter()
            .filter(|(port, _)| names_none || is_named(**port));
        wanted.map(|(_, denial)| denial.clone()).collect()
    }
}
