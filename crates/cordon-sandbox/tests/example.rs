//! Runs `examples/confine.rs`, which `cargo test` builds beside this test.
#![allow(clippy::unwrap_used)]

use std::process::{Command, Output};

#[test]
fn the_example_writes_its_own_folder_and_no_other() {
    let test = std::env::current_exe().unwrap();
    let example = test.ancestors().nth(2).unwrap().join("examples/confine");
    let [own, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let touch = |folder: &tempfile::TempDir| -> Output {
        let mut command = Command::new(&example);
        command.env_clear().current_dir(&own).arg("touch");
        command.arg(folder.path().join("file")).output().unwrap()
    };

    let allowed = touch(&own);
    assert!(allowed.status.success(), "{allowed:?}");
    assert!(own.path().join("file").exists());

    let denied = touch(&other);
    let message = String::from_utf8_lossy(&denied.stderr);
    assert!(message.contains("No such file or directory"), "{message}");
    assert!(!other.path().join("file").exists());
}
