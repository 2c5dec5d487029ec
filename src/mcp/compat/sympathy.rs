//! Sympathy-MCP's tools for work inside a machine. Each returns a string, and a failure's begins
//! with `ERROR`.

use cordon_policy::config::LOCAL;
use serde_json::{Value, json};

use super::native::{NativeTools, copy, exit_code};
use super::{Listing, adapter};
use crate::api::{Cause, Code, Error, State};
use crate::tools::{Entry, list_hosts};

pub const TOOLS: &[Listing] = &[
    ("vm_exec", "exec", Entry::drop_in::<Exec>),
    ("vm_list", "host_list", Entry::drop_in::<List>),
    ("vm_file_read", "file_read", Entry::drop_in::<Read>),
    ("vm_file_write", "file_write", Entry::drop_in::<Write>),
    ("vm_file_push", "file_write", Entry::drop_in::<Push>),
    ("vm_file_pull", "file_write", Entry::drop_in::<Pull>),
];
const READ_BYTES: usize = 4 << 20;

fn top() -> String {
    "/".into()
}

fn two_minutes() -> u64 {
    120
}

adapter! {
    /// Runs a shell command in a sandbox on a machine of vm_list. The workdir / stands for its
    /// first root.
    Exec { vm: String, command: String, #[serde(default = "top")] workdir: String, #[serde(default = "two_minutes")] timeout: u64 }
    Runs, |call| -> String {
        if command.trim().is_empty() {
            return Err(Code::InvalidArgument.because("Command cannot be empty"));
        }
        let arguments = json!({ "script": command, "cwd": if matches!(&*workdir, "" | "/") { "." } else { &workdir }, "timeout": timeout });
        let run = NativeTools::on(call, &vm).run("exec", arguments).await?;
        if run.state == State::TimedOut {
            return Ok(format!("ERROR: SSH command timed out after {timeout}s on {vm}"));
        }
        let streams = [("STDOUT", &run.stdout), ("STDERR", &run.stderr)].into_iter().filter(|(_, text)| !text.is_empty());
        Ok(streams.map(|(name, text)| format!("{name}:\n{text}\n")).chain([format!("EXIT CODE: {}", exit_code(&run))]).collect())
    }
}

adapter! {
    /// Lists the machines.
    List {}
    Reads, |call| -> String {
        let row = |name: &str, status: &str, kind: &str, address: &str| format!("{name:20} {status:12} {kind:18} {address:16}");
        let rows = list_hosts(call).into_iter().map(|host| {
            let address = host.address.as_deref().and_then(|address| address.rsplit('@').next()).unwrap_or("-");
            row(&host.name, if host.connected { "Running" } else { "Unknown" }, &host.kind, address)
        });
        Ok([row("Name", "Status", "Type", "IPv4"), "-".repeat(66)].into_iter().chain(rows).collect::<Vec<_>>().join("\n"))
    }
}

adapter! {
    /// Returns the text of a file within that machine's roots.
    Read { vm: String, path: String }
    Reads, |call| -> String {
        let failure = prefixed(format!("ERROR: Failed to read {path} from {vm}"));
        match NativeTools::on(call, &vm).read(&path, 0, READ_BYTES).await {
            Ok(file) if file.truncated => Err(failure(Code::TooLarge.because("it is larger than 4 MiB"))),
            other => other.map(|file| String::from_utf8_lossy(&file.bytes).into_owned()).map_err(failure),
        }
    }
}

adapter! {
    /// Replaces a file within that machine's roots. Its folder must exist.
    Write { vm: String, path: String, content: String }
    Changes, |call| -> String {
        let mut own = NativeTools::on(call, &vm);
        let write = async {
            own.require_parent(&path).await?;
            own.tool::<Value>("file_write", json!({ "path": path, "content": content })).await
        };
        write.await.map_err(prefixed(format!("ERROR: Failed to write {path} on {vm}")))?;
        Ok(format!("Successfully wrote {} bytes to {vm}:{path}", content.len()))
    }
}

adapter! {
    /// Copies a file from this server's roots to that machine's.
    Push { vm: String, local_path: String, remote_path: String }
    Changes, |call| -> String {
        copy(call, (LOCAL, &local_path), (&vm, &remote_path)).await.map_err(prefixed("ERROR pushing file".into()))?;
        Ok(format!("Successfully pushed {local_path} -> {vm}:{remote_path}"))
    }
}

adapter! {
    /// Copies a file from that machine's roots to this server's, and makes its folders.
    Pull { vm: String, remote_path: String, local_path: String }
    Changes, |call| -> String {
        copy(call, (&vm, &remote_path), (LOCAL, &local_path)).await.map_err(prefixed("ERROR pulling file".into()))?;
        Ok(format!("Successfully pulled {vm}:{remote_path} -> {local_path}"))
    }
}

fn prefixed(prefix: String) -> impl Fn(Error) -> Error {
    move |error| {
        error
            .code
            .because(format_args!("{prefix}: {error}"))
            .caused_by(Cause::Reworded)
    }
}
