//! Asks the person at the terminal about the hosts that a run wants.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use cordon_policy::config::{AllowScope, Settings};
use cordon_sandbox::readable;
use parking_lot::Mutex;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, InputModes, LocalModes, OptionalActions, OutputModes};

use crate::api::{Code, HostRequest};
use crate::blocking::unblock;
use crate::cli::output::print;
use crate::net::{Networks, Verdict};
use crate::operator::{Extent, allow};
use crate::store::Store;

/// Keys that were meant for the run, and the terminal's replies to it, have arrived by then.
const SETTLING_TIME: Duration = Duration::from_millis(250);
const CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// Ends any escape sequence that the run has begun, and any style that could hide the question.
const PLAIN_TEXT: &str = "\x18\x1b\\\x1b[0m\x1b(B\x0f\x1b[?7h\x1b[?25h";

/// Whoever holds it may use the terminal. A question takes it away from the run.
pub type Turn = Arc<Mutex<()>>;

pub struct Asker {
    input: File,
    output: File,
    turn: Turn,
    settings: Arc<Settings>,
}

impl Asker {
    /// `None` if this process has no terminal.
    pub fn new(settings: &Arc<Settings>, turn: &Turn) -> Option<Arc<Self>> {
        let first_terminal = |streams: &[BorrowedFd<'_>]| {
            let stream = streams.iter().find(|stream| stream.is_terminal())?;
            stream.try_clone_to_owned().ok().map(File::from)
        };
        let this = Self {
            input: first_terminal(&[stdin(), stderr()])?,
            output: first_terminal(&[stderr(), stdout(), stdin()])?,
            turn: Arc::clone(turn),
            settings: Arc::clone(settings),
        };
        Networks::of_process().attend();
        Some(Arc::new(this))
    }

    /// Asks about each request as it comes.
    pub async fn ask_all(this: Option<Arc<Self>>) -> Infallible {
        let Some(this) = this else {
            return std::future::pending().await;
        };
        loop {
            let (request, scope) = Networks::of_process().next_request().await;
            let this = Arc::clone(&this);
            unblock(move || this.settle(&request, &scope)).await;
        }
    }

    fn settle(&self, request: &HostRequest, scope: &AllowScope) {
        // A job in the background would be stopped if it read, or changed the terminal.
        while !is_foreground(&self.input) && is_open(request) {
            std::thread::sleep(CHECK_INTERVAL);
        }
        let _turn = self.turn.lock();
        let answer = self.ask(request, scope).unwrap_or_default();
        let verdict = match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Verdict::Allowed,
            "p" | "project" => self.keep(request, scope, Extent::Project),
            "a" | "always" => self.keep(request, scope, Extent::Profile),
            _ => Verdict::Denied,
        };
        Networks::of_process().answer(request.request_id, verdict);
    }

    fn ask(&self, request: &HostRequest, scope: &AllowScope) -> io::Result<String> {
        std::thread::sleep(SETTLING_TIME);
        if !is_open(request) {
            return Ok(String::new());
        }
        let before = termios::tcgetattr(&self.input)?;
        let mut by_lines = before.clone();
        by_lines.local_modes |= LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
        by_lines.input_modes |= InputModes::ICRNL;
        by_lines.output_modes |= OutputModes::OPOST | OutputModes::ONLCR;
        // What was typed ahead is no answer to a question that nobody had seen.
        termios::tcsetattr(&self.input, OptionalActions::Flush, &by_lines)?;
        let here = if scope.projects.is_empty() {
            ""
        } else {
            "always in this [p]roject, "
        };
        let answer = write!(
            &self.output,
            "{PLAIN_TEXT}\ncordon: the run wants to reach {}. Allow it? [y]es, {here}[a]lways in the \
             profile {}, [N]o: ",
            request.target, scope.profile
        )
        .and_then(|()| self.read_line(request));
        termios::tcsetattr(&self.input, OptionalActions::Drain, &before)?;
        answer
    }

    /// Gives up if the request expires or is answered elsewhere, or the run ends.
    fn read_line(&self, request: &HostRequest) -> io::Result<String> {
        while is_open(request) {
            if readable([Some(self.input.as_fd())], Some(CHECK_INTERVAL))? == [true] {
                let mut line = [0; 4096];
                let length = (&self.input).read(&mut line)?;
                return Ok(String::from_utf8_lossy(&line[..length]).into_owned());
            }
        }
        writeln!(&self.output).map(|()| String::new())
    }

    /// The run gets the host even if it can't be kept.
    fn keep(&self, request: &HostRequest, scope: &AllowScope, extent: Extent) -> Verdict {
        let add = || {
            let store = Store::without_database(&self.settings.account.state_folder)?;
            let host = request
                .target
                .parse()
                .map_err(|error| Code::Internal.because(error))?;
            allow(&self.settings.config, &store, scope, extent, &[host]).map(drop)
        };
        add().unwrap_or_else(print::remark);
        Verdict::Allowed
    }
}

fn is_open(request: &HostRequest) -> bool {
    Networks::of_process()
        .requests()
        .iter()
        .any(|(open, _)| open == request)
}

/// A terminal that is not the controlling one has no foreground, and is always ours.
pub fn is_foreground(terminal: &File) -> bool {
    termios::tcgetpgrp(terminal).map_or(true, |group| group == rustix::process::getpgrp())
}
