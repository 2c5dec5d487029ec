//! Links the binary for a quick cold start. Each step is taken only where it is known to work.

use std::fs;
use std::path::Path;
use std::process::Command;

const HOT_FUNCTIONS: &str = "src/hot-functions.txt";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-changed={HOT_FUNCTIONS}");
    if variable("HOST") != variable("TARGET") || variable("CARGO_CFG_TARGET_ENV") != "gnu" {
        return;
    }
    // With the unwinder linked in, libgcc_s need not be loaded.
    let unwinder = ask("cc", "-print-file-name=libgcc_eh.a");
    if Path::new(&unwinder).is_absolute() {
        println!("cargo::rustc-link-arg-bins=-Wl,--whole-archive,{unwinder},--no-whole-archive");
    }
    // Packed relocations are a thirtieth of the size.
    if ask("getconf", "GNU_LIBC_VERSION").strip_prefix("glibc 2.").and_then(|minor| minor.parse().ok()) >= Some(36) {
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
    // With the functions that a start needs side by side, it faults in far fewer pages.
    if variable("PROFILE") == "release" {
        let argument = format!("-T{}", write_linker_script());
        if links_with(&argument) {
            println!("cargo::rustc-link-arg-bins={argument}");
        }
    }
}

/// Returns its path. A pattern that matches no function does nothing.
fn write_linker_script() -> String {
    let list = fs::read_to_string(HOT_FUNCTIONS).expect("the list is part of the source");
    let patterns = list.lines().filter(|line| !line.starts_with('#'));
    let sections: String = patterns.map(|pattern| format!("*(.text*.{pattern}*)\n")).collect();
    let (path, script) = (out("hot.ld"), format!("SECTIONS {{ .text.hot : {{\n{sections}}} }} INSERT BEFORE .text;\n"));
    fs::write(&path, script).expect("cargo's folder is writable");
    path
}

/// Tries an empty program. lld and GNU ld take such a script, but not every linker does.
fn links_with(argument: &str) -> bool {
    fs::write(out("probe.rs"), "fn main() {}").expect("cargo's folder is writable");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args([out("probe.rs"), "-o".into(), out("probe"), format!("-Clink-arg={argument}")]);
    rustc.args(variable("CARGO_ENCODED_RUSTFLAGS").split_terminator('\x1f'));
    rustc.args(std::env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    let succeeds = |command: &mut Command| command.output().is_ok_and(|output| output.status.success());
    succeeds(&mut rustc) && succeeds(&mut Command::new(out("probe")))
}

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

fn out(name: &str) -> String {
    format!("{}/{name}", variable("OUT_DIR"))
}

fn ask(program: &str, question: &str) -> String {
    let output = Command::new(program).arg(question).output();
    output.map(|output| String::from_utf8_lossy(&output.stdout).trim().to_owned()).unwrap_or_default()
}
