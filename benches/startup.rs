//! How long it takes to run `true`: bare, under cordon and under bubblewrap, taking turns in one run.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const ROUNDS: usize = 500;
/// Lets the kernel finish tearing one sandbox down before the next is timed.
const PAUSE: Duration = Duration::from_millis(20);

const BUBBLEWRAP: &str = "bwrap --unshare-all --die-with-parent --ro-bind /usr /usr --ro-bind /etc /etc \
    --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64 --proc /proc --dev /dev --tmpfs /tmp";

fn main() -> std::io::Result<()> {
    let top = tempfile::tempdir()?;
    let (home, project) = (top.path().join("home"), top.path().join("home/project"));
    std::fs::create_dir_all(&project)?;
    assert!(Command::new("git").args(["init", "-q"]).arg(&project).status()?.success());

    let cordon = std::env::var("CORDON_TEST_BINARY").unwrap_or_else(|_| env!("CARGO_BIN_EXE_cordon").to_owned());
    let workspace = project.to_string_lossy();
    let contenders: [(&str, Vec<&str>); 3] = [
        ("bare spawn", vec!["/usr/bin/true"]),
        ("cordon run", vec![&cordon, "run", "--", "/usr/bin/true"]),
        ("bubblewrap", BUBBLEWRAP.split(' ').chain(["--bind", &workspace, &workspace, "/usr/bin/true"]).collect()),
    ];

    let mut times = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        for ((name, argv), times) in contenders.iter().zip(&mut times) {
            let mut command = Command::new(argv[0]);
            command
                .args(&argv[1..])
                .current_dir(&project)
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::null());
            command.env_clear().env("HOME", &home).env("USER", "bench").env("PATH", "/usr/bin:/bin");
            std::thread::sleep(PAUSE);
            let start = Instant::now();
            assert!(command.status()?.success(), "{name} failed");
            times.push(start.elapsed().as_secs_f64() * 1e3);
        }
    }

    times.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
    println!("{:12} {:>10} {:>10} {:>14}", "", "median ms", "p99 ms", "to bubblewrap");
    for ((name, _), own) in contenders.iter().zip(&times) {
        let (median, p99) = (own[ROUNDS / 2], own[ROUNDS * 99 / 100]);
        println!("{name:12} {median:10.2} {p99:10.2} {:14.2}", median / times[2][ROUNDS / 2]);
    }
    Ok(())
}
