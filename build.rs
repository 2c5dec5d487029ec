//! Trims the dynamic loader's work, which is a fifth of a cold start. Each step is taken only where it is known to work.

use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let variable = |name| std::env::var(name).unwrap_or_default();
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
}

fn ask(program: &str, question: &str) -> String {
    let output = Command::new(program).arg(question).output();
    output.map(|output| String::from_utf8_lossy(&output.stdout).trim().to_owned()).unwrap_or_default()
}
