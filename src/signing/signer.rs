//! Runs the user's signing program as git would, but never lets it wait for a passphrase.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use cordon_policy::config::{answer_within, output_within};
use cordon_policy::git::expand_path;
use cordon_policy::planner::PlanContext;

use super::config::SigningConfig;
use super::object::Object;
use crate::api::text::abridged;
use crate::api::{Code, Context, Error, Result};

/// Long enough to touch a hardware key.
const TIMEOUT: Duration = Duration::from_secs(20);

impl SigningConfig {
    /// The caller must have checked whose it is. It blocks.
    pub fn sign(&self, context: &PlanContext, object: &Object<'_>) -> Result<Vec<u8>> {
        const STEP: &str = "prepare a signature";
        self.require_own_key()?;
        let state = &context.account().state_folder;
        // No run can reach this folder.
        let folder = tempfile::tempdir_in(state).cannot(STEP)?;
        let [input, errors] = ["object", "errors"].map(|name| folder.path().join(name));
        fs::write(&input, object.text).cannot(STEP)?;
        let format = self.get("gpg.format").unwrap_or("openpgp");
        let mut command = match format {
            "ssh" => self.ssh_command(context, &input)?,
            _ => self.gpg_command(context, format)?,
        };
        command
            .current_dir("/")
            .stderr(File::create(&errors).cannot(STEP)?);
        let output = answer_within(
            &mut command,
            File::open(&input).cannot(STEP)?.into(),
            TIMEOUT,
        );
        let output = output.map_err(|error| failure(&command, &error.to_string()))?;
        let signature = fs::read(input.with_extension("sig")).unwrap_or(output.stdout);
        if !output.status.success() || !signature.starts_with(b"-----BEGIN ") {
            let errors = fs::read_to_string(errors).unwrap_or_default();
            let said = Vec::from_iter(errors.lines().filter(|it| !it.starts_with("[GNUPG:]")));
            return Err(failure(&command, &said.join(" ")));
        }
        Ok(signature
            .into_iter()
            .filter(|byte| *byte != b'\r')
            .collect())
    }

    fn gpg_command(&self, context: &PlanContext, format: &str) -> Result<Command> {
        let (usual, general) = match format {
            "x509" => ("gpgsm", None),
            _ => ("gpg", self.get("gpg.program")),
        };
        let name = self.get(&format!("gpg.{format}.program")).or(general);
        let program = trusted(context, name.unwrap_or(usual))?;
        let mut command = Command::new(&program);
        if program
            .file_name()
            .is_some_and(|it| it.as_encoded_bytes().starts_with(b"gpg"))
        {
            command.args(["--batch", "--no-tty", "--pinentry-mode", "error"]);
        }
        let key = self
            .get("user.signingkey")
            .map(String::from)
            .or(self.identity());
        command.args(["--status-fd=2", "-bsau"]).args(key);
        Ok(command)
    }

    fn ssh_command(&self, context: &PlanContext, input: &Path) -> Result<Command> {
        let program = trusted(context, self.get("gpg.ssh.program").unwrap_or("ssh-keygen"))?;
        let mut command = Command::new(program);
        command.args(["-Y", "sign", "-n", "git", "-f"]);
        let key = self
            .get("user.signingkey")
            .map_or_else(|| self.default_key(context), |it| Ok(it.into()))?;
        match key
            .strip_prefix("key::")
            .or(key.starts_with("ssh-").then_some(&key))
        {
            Some(public) => {
                let file = input.with_file_name("key");
                fs::write(&file, public).cannot("prepare a signature")?;
                command.arg(file).arg("-U")
            }
            None => command.arg(beyond_roots(context, &key)?),
        };
        // It would otherwise ask on the terminal.
        command
            .env("SSH_ASKPASS_REQUIRE", "force")
            .env("SSH_ASKPASS", "false");
        command.arg(input);
        Ok(command)
    }

    fn default_key(&self, context: &PlanContext) -> Result<String> {
        let words = self.get("gpg.ssh.defaultkeycommand").and_then(shlex::split);
        let Some((program, args)) = words.as_deref().and_then(<[_]>::split_first) else {
            let error = Code::Unavailable.because("the user's own git config names no signing key");
            return Err(
                error.fix("set `user.signingKey` in ~/.gitconfig, or in a file that it includes")
            );
        };
        let mut command = Command::new(trusted(context, program)?);
        let output = output_within(command.args(args).current_dir("/"), TIMEOUT);
        let output = output.cannot(format_args!("run {program}"))?;
        let listing = String::from_utf8_lossy(&output.stdout);
        Ok(format!(
            "key::{}",
            listing
                .lines()
                .next()
                .unwrap_or_default()
                .trim_start_matches("key::")
        ))
    }
}

fn trusted(context: &PlanContext, program: &str) -> Result<PathBuf> {
    if program.contains('/') {
        return beyond_roots(context, program);
    }
    let missing = || Code::Unavailable.because(format_args!("there is no {program} to sign with"));
    context.trusted_program(program).ok_or_else(missing)
}

fn beyond_roots(context: &PlanContext, text: &str) -> Result<PathBuf> {
    let path = expand_path(text.as_bytes(), &context.account().home.path);
    if context.is_trusted_folder(&path) {
        return Ok(path);
    }
    let error = format!("git's config names {text} for signing, which a run could replace");
    Err(Code::NotAllowed
        .because(error)
        .fix("move it out of the roots, and name it by its whole path"))
}

fn failure(command: &Command, said: &str) -> Error {
    let name = Path::new(command.get_program())
        .file_name()
        .unwrap_or_default();
    let error = format!(
        "{} did not sign: {}",
        name.display(),
        abridged(said.trim(), 400)
    );
    Code::Unavailable.because(error).fix(
        "if the key is locked, the operator can unlock it on the host: with `ssh-add`, or by signing something with gpg",
    )
}
