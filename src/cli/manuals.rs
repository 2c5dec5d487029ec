//! `cordon completions` and `cordon man`, both made from the command line's own definition.

use std::path::PathBuf;

use clap::CommandFactory;
use clap_complete::Shell;

use super::{Cli, print};
use crate::wire::{Context, Result};

#[derive(clap::Args)]
pub struct Completions {
    #[arg(ignore_case = true)]
    shell: Shell,
}

#[derive(clap::Args)]
pub struct Pages {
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
