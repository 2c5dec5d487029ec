//! `cordon run` as a launcher: streams, exit codes, and ordinary programs at work.

use serde_json::json;

use crate::support::Host;

#[test]
fn streams_pass_through_unchanged() {
    let host = Host::new();
    let bytes: Vec<u8> = (0..=255).cycle().take(1 << 20).collect();
    host.write("input", &bytes);
    host.outside("cat input | $CORDON run -- cat | cmp - input")
        .succeeds();
    let outcome = host.inside("echo out > /dev/stdout; echo err > /dev/stderr");
    assert!(
        outcome.stdout == "out\n" && outcome.stderr.ends_with("err\n"),
        "{outcome:?}"
    );
    host.outside("$CORDON run -- yes | head -n 1")
        .succeeds_with("y");
}

#[test]
fn the_exit_code_tells_what_happened() {
    let host = Host::new();
    host.write("plain", "not a program");
    host.inside("exit 7").exits(7);
    host.inside("kill -USR1 $$").exits(138);
    host.run(["--timeout", "0.2", "sleep", "30"])
        .fails_with("time-out")
        .exits(124);
    host.run(["--cwd", "absent", "true"])
        .fails_with("absent")
        .exits(125);
    host.run(["--read", "absent", "true"])
        .fails_with("absent: No such file")
        .exits(125);
    host.run(["--memory", "lots", "true"])
        .fails_with("is not a size")
        .exits(125);
    host.outside("$CORDON run -- true < .")
        .fails_with("a standard stream is a folder")
        .exits(125);
    host.run(["./plain"])
        .fails_with("Permission denied")
        .exits(126);
    host.run(["no-such-program"])
        .fails_with("can't run no-such-program")
        .exits(127);
}

#[test]
fn json_gives_the_run_and_what_was_enforced() {
    let outcome = Host::new().run([
        "--json",
        "sh",
        "-c",
        r"printf '\033[31mred\033[0m\377'; echo bad >&2; exit 3",
    ]);
    let run = outcome.exits(3).json();
    assert_eq!(
        [&run["state"], &run["stdout"], &run["stderr"]],
        ["exited", "red\u{fffd}", "bad\n"]
    );
    assert_eq!(
        (&run["exit_code"], &run["sandbox"]["profile"]),
        (&json!(3), &json!("command"))
    );
    assert_eq!(
        run["sandbox"]["enforced"].as_array().unwrap()[..3],
        ["namespaces", "landlock", "seccomp"]
    );
    assert!(run["sandbox"]["landlock_abi"].as_u64() >= Some(3) && run.get("job_id").is_none());
}

#[test]
fn a_run_opens_no_database() {
    let host = Host::new();
    host.inside("true").succeeds();
    assert!(!host.exists("~/.local/state/cordon/cordon.db"));
}

#[test]
fn the_workspace_is_the_repository_around_the_start_folder() {
    let host = Host::new();
    host.write("src/deep/file", "");
    host.run(["--cwd", "src/deep", "sh", "-c", "touch ../../top && pwd"])
        .succeeds_with(&host.path("src/deep"));
    assert!(host.exists("top"));
}

#[test]
fn odd_names_and_arguments_arrive_intact() {
    let script = r#"odd=$(printf '../a b\377$(x)'); mkdir "$odd" && cd "$odd" && $CORDON run -- touch -- "-$(printf '\376')" && ls | od -An -tx1"#;
    Host::new().outside(script).succeeds_with(" 2d fe 0a");
}

#[test]
fn the_system_looks_as_it_does_outside() {
    let host = Host::new();
    let script = "readlink /bin /lib64; cat /etc/os-release; nproc; id -un; head -c 4 /dev/urandom | wc -c; ulimit -n";
    host.inside(script)
        .succeeds_with(host.outside(script).succeeds());
}

#[test]
fn files_can_be_locked_and_moved_as_programs_expect() {
    let script = "mkdir a b && touch a/f && probe rename a/f b/f && ln b/f a/g && \
        cd && mkdir .tool.lock && rmdir .tool.lock && echo 1 > t && probe rename t .tool.json";
    Host::new()
        .with_probe()
        .inside(script)
        .succeeds_with("ok\nok");
}

#[test]
fn a_compiler_works() {
    let host = Host::new();
    host.write(
        "main.c",
        "#include <stdio.h>\nint main(void) { puts(\"built\"); }",
    );
    host.inside("cc main.c && ./a.out").succeeds_with("built");
}

#[test]
fn a_stream_that_is_a_file_elsewhere_can_be_opened_by_name() {
    let host = Host::new();
    let input = host.write("/outside/input", "text");
    let log = host.path("/outside/log");
    host.outside(&format!(
        "$CORDON run -- sh -c 'cat /dev/stdin > /dev/stdout' < {input} > {log}"
    ))
    .succeeds();
    assert_eq!(host.read("/outside/log"), "text");
}

#[test]
fn a_closed_stream_is_as_good_as_dev_null() {
    let host = Host::new();
    host.outside("sh -c 'cat || echo failed > seen' <&- 2>&-; cat seen")
        .succeeds_with("failed");
    host.outside(
        "$CORDON run -- sh -c 'cat && echo lost && echo fine > seen' <&- >&- 2>&-; cat seen",
    )
    .succeeds_with("fine");
}

#[test]
fn a_reader_that_has_gone_does_not_kill_cordon_before_its_command_ends() {
    let host = Host::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    // cordon itself passes standard error on, so it is the one that meets the broken pipe.
    let script = "trap '' PIPE; while echo more >&2; do :; done; exit 7";
    let status = host
        .cordon(["run", "--", "sh", "-c", script])
        .stderr(writer)
        .status()
        .unwrap();
    assert_eq!(status.code(), Some(7));
}

#[test]
fn a_run_that_is_short_of_descriptors_says_so_at_whichever_step() {
    let host = Host::new().with_probe();
    let run = |spare| {
        host.outside(&format!(
            "timeout -s KILL 60 probe leave-descriptors {spare} $CORDON run -- true"
        ))
    };
    run(100).succeeds();
    for outcome in (4..40).map(run).filter(|outcome| outcome.code != Some(0)) {
        outcome.exits(125).fails_with("Too many open files");
    }
    run(4).exits(125);
}
