//! `cordon run` on a terminal, under a real shell's job control.

use crate::support::{Host, Terminal, eventually};

#[test]
fn the_command_gets_a_terminal_of_its_own_and_ours_is_restored() {
    let host = Host::new();
    let terminal = Terminal::new(&host);
    terminal.press("$CORDON run -- sh -c 'stty -echo; ls /dev/pts | xargs; tty; read line < /dev/tty; echo got-$line; kill -KILL $$'\n");
    terminal.expect("0 ptmx\r\n/dev/pts/0");
    eventually("the terminal is raw", || terminal.is_raw());
    terminal.press("text\r");
    terminal.expect("got-text");
    terminal.expect("prompt> ");
    assert!(!terminal.is_raw());
}

#[test]
fn a_resize_reaches_the_command() {
    let host = Host::new();
    let terminal = Terminal::new(&host);
    terminal.press(
        "$CORDON run -- sh -c 'trap \"stty size; exit\" WINCH; stty size; sleep 30 & wait'\n",
    );
    terminal.expect("24 80");
    terminal.resize(50, 132);
    terminal.expect("50 132");
}

#[test]
fn ctrl_c_is_the_commands_to_handle() {
    let host = Host::new();
    let terminal = Terminal::new(&host);
    terminal.press("$CORDON run -- sh -c 'trap \"echo caught-$((1 + 1))\" INT; echo up-$((1 + 1)); sleep 30 & wait; exec sleep 30'; echo code-$?\n");
    terminal.expect("up-2");
    terminal.press("\x03");
    terminal.expect("caught-2");
    eventually("the second Ctrl-C ends it", || {
        terminal.press("\x03");
        !terminal.is_raw()
    });
}

#[test]
fn ctrl_z_suspends_the_job_and_fg_resumes_it() {
    let host = Host::new();
    let terminal = Terminal::new(&host);
    terminal.press("$CORDON run -- sh -c 'echo up-$((1 + 1)); read line; echo got-$line'\n");
    terminal.expect("up-2");
    terminal.press("\x1a");
    terminal.expect("Stopped");
    terminal.expect("prompt> ");
    assert!(!terminal.is_raw());

    terminal.press("fg\n");
    eventually("the terminal is raw again", || terminal.is_raw());
    terminal.press("text\r");
    terminal.expect("got-text");
}

#[test]
fn a_pipe_stays_a_pipe_beside_a_terminal() {
    let host = Host::new();
    let terminal = Terminal::new(&host);
    terminal.press(
        "$CORDON run -- sh -c 'test -t 0 && test ! -t 1 && echo up-$((1 + 1)) >&2 && cat' > typed; echo code-$?\n",
    );
    terminal.expect("up-2");
    terminal.press("one\n\x04");
    terminal.expect("code-0");
    assert_eq!(host.read("typed"), "one\n");
}

#[test]
fn a_background_run_leaves_the_terminal_to_the_shell() {
    let host = Host::new();
    let terminal = Terminal::new(&host);
    terminal.press(
        "$CORDON run -- sh -c 'echo up-$((1 + 1)); until test -e go; do sleep 0.05; done' &\n",
    );
    terminal.expect("up-2");
    assert!(!terminal.is_raw());
    terminal.press("touch go; wait $!; echo code-$?\n");
    terminal.expect("code-0");
}

#[test]
fn serve_on_a_terminal_says_how_to_connect() {
    let host = Host::new();
    let terminal = Terminal::new(&host);
    terminal.press("$CORDON serve\n");
    terminal.expect(&format!(
        "claude mcp add cordon -- cordon serve --root {}",
        host.project
    ));
    terminal.press("\x03");
    terminal.expect("prompt> ");
}
