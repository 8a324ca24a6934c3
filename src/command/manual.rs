//! Man pages and completions, which `make install` generates.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

/// Write the man pages and shell completions
#[derive(clap::Args)]
pub struct Manual {
    directory: PathBuf,
}

impl Manual {
    pub fn run(self) -> Result<ExitCode> {
        let mut command = crate::Arguments::command();
        std::fs::create_dir_all(&self.directory)?;
        clap_mangen::generate_to(command.clone(), &self.directory)?;
        for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
            clap_complete::generate_to(shell, &mut command, "rdmaresolve", &self.directory)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
