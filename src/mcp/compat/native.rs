//! cordon's own tools on one host, as the adapters use them.

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use cordon_policy::config::LOCAL;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::python;
use crate::api::files::{Entry, EntryKind, Listing};
use crate::api::{ByteSize, Cause, Code, Error, Result, Run, State};
use crate::broker::Call;
use crate::run::Excerpt;
use crate::tools::{FOR_EVER, Toolbox};

/// For each stream. With both, a result stays below the 1 MiB that the Python SDK takes in one
/// event.
const OUTPUT_BYTES: usize = 400 << 10;
const COPY_BYTES: usize = 64 << 20;
/// In base64 this fits in one message.
const WRITE_BYTES: usize = 8 << 20;

pub struct NativeTools<'a> {
    pub call: &'a mut Call,
    host: &'a str,
}

/// What can be read page by page.
pub enum Paged {
    File,
    JobOutput,
}

pub struct Bytes {
    pub bytes: Vec<u8>,
    pub size: u64,
    pub truncated: bool,
    pub redacted: bool,
}

impl<'a> NativeTools<'a> {
    pub fn on(call: &'a mut Call, host: &'a str) -> Self {
        Self { call, host }
    }

    pub fn here(call: &'a mut Call) -> Self {
        Self::on(call, LOCAL)
    }

    fn toolbox(&self) -> Toolbox {
        Toolbox::with_agents(self.call.settings.agents().map(|profile| &**profile))
    }

    /// It is admitted as if the client had called it.
    pub async fn tool<T: DeserializeOwned>(&mut self, name: &str, arguments: Value) -> Result<T> {
        let toolbox = self.toolbox();
        let tool = toolbox.check_name(name)?;
        let mut arguments = arguments.as_object().cloned().unwrap_or_default();
        if self.host.trim().is_empty() {
            return Err(Code::InvalidArgument.because("the machine's name is empty"));
        }
        arguments.insert("host".into(), self.host.into());
        let outcome = match self.call.become_tool(&tool.spec, &arguments).await {
            Ok(()) => tool.act(self.call, arguments).await,
            Err(refusal) => Err(refusal),
        };
        // An adapter may put the message into an ordinary result.
        let result = outcome.map_err(|error| {
            error
                .code
                .because(self.call.settings.redactor.text(&error.message))
                .caused_by(error.cause)
        })?;
        serde_json::from_value(result.into_json()).map_err(|error| Code::Internal.because(error))
    }

    /// Waits for the end. The result has more than an excerpt of the output, and its denials are in
    /// `stderr`.
    pub async fn run(&mut self, name: &str, mut arguments: Value) -> Result<Run> {
        if self.toolbox().check_name(name)?.waits {
            arguments["wait"] = FOR_EVER.into();
        }
        let mut run: Run = self.tool(name, arguments).await?;
        if run.state == State::Running {
            run = self
                .tool(
                    "job_wait",
                    json!({ "job_id": run.job_id, "wait": FOR_EVER }),
                )
                .await?;
        }
        for (stream, text) in [("stdout", &mut run.stdout), ("stderr", &mut run.stderr)] {
            // A caller that may not read a job's output still gets the excerpt.
            if run.truncated
                && run.agent.is_none()
                && let Ok(whole) = self
                    .pages(
                        Paged::JobOutput,
                        json!({ "job_id": run.job_id, "stream": stream, "max_bytes": OUTPUT_BYTES }),
                        0,
                        OUTPUT_BYTES,
                    )
                    .await
            {
                let rest = whole.size.saturating_sub(whole.bytes.len() as u64);
                let end = Excerpt::end_of(text)
                    .filter(|_| whole.truncated)
                    .map(|end| format!("\n[… up to {rest} bytes left out …]\n{end}"));
                *text = String::from_utf8_lossy(&whole.bytes).into_owned() + &end.unwrap_or_default();
            }
        }
        run.stderr.extend(
            run.denials
                .iter()
                .map(|denial| format!("cordon: {}\n", denial.hint)),
        );
        Ok(run)
    }

    pub async fn read(&mut self, path: &str, offset: u64, most: usize) -> Result<Bytes> {
        self.pages(Paged::File, json!({ "path": path }), offset, most)
            .await
    }

    /// Up to `most` bytes from `file_read` or `job_output`.
    pub async fn pages(
        &mut self,
        source: Paged,
        mut arguments: Value,
        mut offset: u64,
        most: usize,
    ) -> Result<Bytes> {
        let (tool, key, next) = match source {
            Paged::File => ("file_read", "byte_offset", "next_byte_offset"),
            Paged::JobOutput => ("job_output", "offset", "next_offset"),
        };
        let mut all = Bytes {
            bytes: Vec::new(),
            size: 0,
            truncated: true,
            redacted: false,
        };
        while all.truncated && all.bytes.len() < most {
            arguments[key] = offset.into();
            let page: Value = self.tool(tool, arguments.clone()).await?;
            let bytes = content(&page);
            all.size = page["size"].as_u64().unwrap_or(0);
            all.truncated = page["truncated"] == true;
            all.redacted |= page["redacted"] == true;
            all.bytes.extend(bytes);
            match page[next].as_u64() {
                Some(further) if further > offset => offset = further,
                _ => break,
            }
        }
        all.truncated |= all.bytes.len() > most;
        all.bytes.truncate(most);
        Ok(all)
    }

    /// The entries of a folder, and whether it has more than `most`.
    pub async fn list(&mut self, path: &str, most: usize) -> Result<(Vec<Entry>, bool)> {
        let mut all = Vec::new();
        loop {
            let Listing {
                entries, truncated, ..
            } = self
                .tool("file_list", json!({ "path": path, "offset": all.len() }))
                .await?;
            all.extend(entries);
            if !truncated || all.len() >= most {
                return Ok((all, truncated));
            }
        }
    }

    /// cordon's own write would make it.
    pub async fn require_parent(&mut self, path: &str) -> Result<()> {
        let parent = Path::new(path).parent().unwrap_or(Path::new(path));
        match self
            .tool::<Entry>("file_stat", json!({ "path": parent }))
            .await
        {
            Err(error) if error.code == Code::NotFound => Err(error),
            _ => Ok(()),
        }
    }
}

/// Copies a file, given each side's host and path.
pub async fn copy(
    call: &mut Call,
    (from_host, from): (&str, &str),
    (to_host, to): (&str, &str),
) -> Result<()> {
    let mut source = NativeTools::on(call, from_host);
    let Bytes {
        bytes,
        truncated,
        redacted,
        ..
    } = source.read(from, 0, COPY_BYTES).await?;
    if truncated {
        return Err(Code::TooLarge.because(format_args!(
            "{from} is larger than the limit of {}",
            ByteSize(COPY_BYTES as u64)
        )));
    }
    if redacted {
        return Err(Code::NotAllowed.because(format_args!(
            "{from} holds a secret, and a copy without it would be damaged"
        )));
    }
    let mode = source
        .tool::<Entry>("file_stat", json!({ "path": from }))
        .await?;
    let permissions = if mode.kind == EntryKind::File {
        &mode.mode[1..]
    } else {
        "600"
    };
    let mut destination = NativeTools::on(call, to_host);
    let mut to = PathBuf::from(to);
    let mut present = destination
        .tool::<Entry>("file_stat", json!({ "path": to }))
        .await
        .ok();
    if present
        .as_ref()
        .is_some_and(|entry| entry.kind == EntryKind::Dir)
    {
        to.push(Path::new(from).file_name().unwrap_or_default());
        present = destination
            .tool("file_stat", json!({ "path": to }))
            .await
            .ok();
    }
    // It takes several writes, and a cancel between them would leave neither the old file nor the
    // new.
    if present.is_some() && bytes.len() > WRITE_BYTES {
        return Err(Code::Conflict.because(format_args!(
            "a file above 8 MiB can't replace another; remove {} first",
            to.display()
        )));
    }
    let permissions = present.is_none().then_some(permissions);
    for (number, part) in bytes
        .chunks(WRITE_BYTES)
        .chain(bytes.is_empty().then_some(&[][..]))
        .enumerate()
    {
        let content = BASE64_STANDARD.encode(part);
        let mode = if number == 0 { "overwrite" } else { "append" };
        let arguments = json!({ "path": to, "content": content, "encoding": "base64", "mode": mode, "permissions": permissions });
        destination.tool::<Value>("file_write", arguments).await?;
    }
    Ok(())
}

/// The bytes of a page of `file_read` or `job_output`.
pub fn content(page: &Value) -> Vec<u8> {
    let text = page["content"].as_str().unwrap_or_default();
    if page["encoding"] == "base64" {
        BASE64_STANDARD.decode(text).unwrap_or_default()
    } else {
        text.into()
    }
}

/// As a shell would give it.
pub fn exit_code(run: &Run) -> i32 {
    let by_signal = signal(run).map(|signal| 128 + signal);
    run.exit_code.or(by_signal).unwrap_or(-1)
}

/// As Python would give it.
pub fn return_code(run: &Run) -> i32 {
    let by_signal = signal(run).map(|signal| -signal);
    run.exit_code.or(by_signal).unwrap_or(-1)
}

fn signal(run: &Run) -> Option<i32> {
    let signal: nix::sys::signal::Signal = run.signal.as_ref()?.parse().ok()?;
    Some(signal as i32)
}

/// The number and the text of Python's error, if the program or its folder is not there.
pub fn start_error(error: &Error, program: &str, cwd: &str) -> Option<(i32, String)> {
    let (errno, name) = match error.cause {
        Cause::NoWorkingFolder => {
            let failure = Path::new(cwd).join(".").metadata().err()?;
            (failure.raw_os_error()?, cwd)
        }
        Cause::NoProgram => (libc::ENOENT, program),
        _ => return None,
    };
    Some((errno, python::os_error(errno, name)))
}
