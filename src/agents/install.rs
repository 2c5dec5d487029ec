//! Finds an agent's real program, and the files that it needs.

use std::path::PathBuf;

use crate::policy::{Planner, Resolved};
use crate::wire::{Code, Result};

pub struct Install {
    pub program: PathBuf,
    /// To be mounted read-only.
    pub files: Vec<Resolved>,
}

impl Install {
    pub fn locate(planner: &Planner<'_>) -> Result<Self> {
        let (name, agent) = (&planner.profile.name, planner.profile.agent()?);
        let configured = planner.config.agents.get(name.as_str()).and_then(|agent| agent.program.as_ref());
        let wanted = configured.unwrap_or(&agent.program);
        let candidates = match wanted.contains('/') {
            true => vec![planner.config.path(wanted, planner.account)],
            false => planner
                .search_path()
                .iter()
                .filter(|folder| planner.is_trusted_folder(folder))
                .map(|folder| folder.join(wanted))
                .collect(),
        };
        let program =
            candidates.iter().find(|path| path.is_file()).map(|path| Resolved::new(path)).ok_or_else(|| {
                let install = agent.install.as_ref().map(|command| format!("run `{command}`, or ")).unwrap_or_default();
                let error = Code::Unavailable.because(format_args!("{name} is not installed: there is no {wanted}"));
                error.fix(format_args!("{install}set `program` under [agents.{name}] in cordon's config"))
            })?;
        let modules =
            program.path.ancestors().filter(|folder| folder.ends_with("node_modules")).last().map(Resolved::new);
        Ok(Self { program: program.path.clone(), files: modules.into_iter().chain([program]).collect() })
    }
}
