//! `cordon login`: runs an agent's own login in a sandbox, and keeps what it yields.

use std::io;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::Arc;

use cordon_policy::config::{Overrides, Scope, Settings};
use cordon_sandbox::channel::Exit;

use crate::agents::{LoginFile, find_token};
use crate::api::{Code, Context, Result};
use crate::cli::output::print;
use crate::cli::session::{LoggedIn, Session};
use crate::cli::{open_store, small_runtime};
use crate::run::Runner;

#[derive(clap::Args)]
pub struct Args {
    /// claude, codex, hermes, grok, or a profile of your own
    agent: String,
}

impl Args {
    pub fn run(self, config: Option<PathBuf>) -> Result<()> {
        let runner = Runner::for_one_run()?;
        let settings = Settings::load(
            &Overrides {
                config,
                ..Overrides::default()
            },
            Scope::Everything,
        )?;
        let profile = Arc::new(settings.profile(&self.agent)?.without_data());
        let login = profile.agent()?.login.as_ref();
        login
            .and_then(|login| login.notice.as_ref())
            .into_iter()
            .for_each(print::remark);
        let store = open_store()?;
        let session = Session {
            settings: &settings,
            store: &store,
            profile: Arc::clone(&profile),
            cwd: settings.roots.first(),
            also: &[],
            runner,
        };
        let LoggedIn {
            run,
            exit,
            state,
            screen,
        } = session.log_in()?;
        if exit != Exit::Code(0) {
            print::aftermath(&run);
            return Err(Code::Unavailable.because(format_args!(
                "{}'s login failed, and nothing was changed",
                profile.name
            )));
        }

        let mut keys = profile.agent()?.api.iter().flat_map(|api| &api.keys);
        match (
            keys.clone().find_map(|key| key.token_prefix.as_deref()),
            LoginFile::of(&profile.name, profile.agent()?, &store.logins()),
        ) {
            (Some(prefix), _) => store.logins().store_token(
                &profile.name,
                &find_token(&screen, prefix).map_or_else(|| ask_for_token(prefix), Ok)?,
            )?,
            (None, Some(file)) => small_runtime()?.block_on(file.adopt(&state.path, || {
                print::remark("waiting for a run that uses the old login")
            }))?,
            (None, None) => {
                return Err(Code::InvalidArgument.because(
                    "the profile names neither a `file` nor a `token_prefix` for its login",
                ));
            }
        }
        print::remark(format_args!("{} is logged in", profile.name));
        if let Some(key) = keys.find(|key| settings.secrets.get(&key.secret).is_some()) {
            print::remark(format_args!(
                "{} is set, and is used instead for as long as it is",
                key.secret
            ));
        }
        Ok(())
    }
}

fn ask_for_token(prefix: &str) -> Result<String> {
    let mut line = String::new();
    if io::stdin().is_terminal() {
        print::remark("paste the token that the login has shown, and press Enter");
        io::stdin().read_line(&mut line).cannot("read the token")?;
    }
    find_token(&line, prefix).ok_or_else(|| {
        Code::Unavailable.because(format_args!(
            "the login gave no token that begins with {prefix}"
        ))
    })
}
