//! Asks one of the operator's own programs a question, outside any sandbox, and does not wait for
//! ever.

use std::io;
use std::io::{IsTerminal, Read};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use cordon_sandbox::readable;
use rustix::process::{Pid, PidfdFlags, Signal};

const MAX_OUTPUT_BYTES: usize = 1 << 20;

/// Gives it no input, and returns its standard output.
pub fn output_within(command: &mut Command, timeout: Duration) -> io::Result<Output> {
    answer_within(command, Stdio::null(), timeout)
}

/// The same with `input`.
pub fn answer_within(command: &mut Command, input: Stdio, timeout: Duration) -> io::Result<Output> {
    // In a group of its own, all that it starts can be ended. But it could then not ask on the
    // terminal.
    let has_own_group = !io::stderr().is_terminal();
    if has_own_group {
        command.process_group(0);
    }
    let mut child = command.stdin(input).stdout(Stdio::piped()).spawn()?;
    let stdout = read_until_exit(&mut child, timeout);
    if stdout.is_err() {
        if has_own_group {
            let _ = rustix::process::kill_process_group(Pid::from_child(&child), Signal::KILL);
        }
        let _ = child.kill();
    }
    let status = child.wait()?;
    Ok(Output {
        status,
        stdout: stdout?,
        stderr: Vec::new(),
    })
}

/// The end of the pipe is not waited for: a password manager may leave its agent running with it.
fn read_until_exit(child: &mut Child, timeout: Duration) -> io::Result<Vec<u8>> {
    let deadline = Instant::now() + timeout;
    let exit = rustix::process::pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
    let mut pipe = child.stdout.take();
    let mut output = Vec::new();
    while output.len() <= MAX_OUTPUT_BYTES {
        let Some(left) = deadline.checked_duration_since(Instant::now()) else {
            let error = format!("it gave no answer within {} s", timeout.as_secs());
            return Err(io::Error::other(error));
        };
        let sources = [Some(exit.as_fd()), pipe.as_ref().map(AsFd::as_fd)];
        let [has_exited, has_output] = readable(sources, Some(left))?;
        if !has_exited && !has_output {
            continue;
        }
        let Some(reader) = pipe.as_mut().filter(|_| has_output) else {
            return Ok(output);
        };
        let mut chunk = [0; 4096];
        match reader.read(&mut chunk)? {
            0 => pipe = None,
            length => output.extend_from_slice(&chunk[..length]),
        }
    }
    Err(io::Error::other("it printed more than 1 MiB"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ask(script: &str, timeout: Duration) -> io::Result<Vec<u8>> {
        output_within(
            Command::new("sh")
                .args(["-c", script])
                .stderr(Stdio::null()),
            timeout,
        )
        .map(|output| output.stdout)
    }

    #[test]
    fn a_program_that_hangs_or_floods_is_ended_and_its_daemon_is_not_waited_for() {
        let long = Duration::from_secs(60);
        assert_eq!(
            ask("echo key; (sleep 1; echo late) &", long).unwrap(),
            b"key\n"
        );
        assert!(ask("yes", long).unwrap_err().to_string().contains("1 MiB"));
        for script in ["exec sleep 60", "exec sleep 60 >&-"] {
            assert!(
                ask(script, Duration::from_millis(50))
                    .unwrap_err()
                    .to_string()
                    .contains("no answer")
            );
        }
    }
}
