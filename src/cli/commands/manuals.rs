//! `cordon completions` and `cordon man`, both made from the command line's own definition.

use std::path::PathBuf;

use clap::CommandFactory;
use clap_complete::Shell;

use crate::api::{Context, Result};
use crate::cli::Cli;
use crate::cli::output::print;

#[derive(clap::Args)]
pub struct Completions {
    /// The shell to print the script for
    #[arg(ignore_case = true)]
    shell: Shell,
}

#[derive(clap::Args)]
pub struct Pages {
    /// Where to write the pages. It is made if it is missing
    folder: PathBuf,
}

impl Completions {
    pub fn run(self) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "cordon", &mut script);
        print::bytes(&script);
        Ok(())
    }
}

impl Pages {
    pub fn run(self) -> Result<()> {
        let written = std::fs::create_dir_all(&self.folder)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), &self.folder));
        written.cannot(format_args!(
            "write the manual pages into {}",
            self.folder.display()
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_and_argument_has_help() {
        let mut pending = vec![Cli::command()];
        while let Some(command) = pending.pop() {
            assert!(command.get_about().is_some(), "{command}");
            for argument in command.get_arguments() {
                assert!(
                    argument.get_help().is_some(),
                    "{command}: {}",
                    argument.get_id()
                );
            }
            pending.extend(command.get_subcommands().cloned());
        }
    }
}
