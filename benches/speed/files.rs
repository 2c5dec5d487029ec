//! Searching many files, and moving a large one.

use serde_json::json;

use crate::client::{Piped, Secure};
use crate::machine::{Machine, run};
use crate::report::{milliseconds, race};
use crate::scale::{GIBIBYTE, megabytes};

pub fn search() {
    let machine = Machine::new("search");
    let source = include_str!("report.rs");
    for number in 0..50_000 {
        let rare = if number % 500 == 0 {
            "fn rare_thing_7() {}\n"
        } else {
            ""
        };
        machine.write(
            &format!("Work/project/{}/{}/{number}.rs", number / 1000, number / 50),
            &format!("{source}{rare}"),
        );
    }
    machine.write("Work/project/.gitignore", "target/\n*.log\n");
    machine.shell("sync");
    let mut client = Piped::cordon(&machine);
    for pattern in ["rare_thing", r"fn \w+_\d\("] {
        println!("{pattern}");
        let mut search = || {
            let found = client.call("file_search", json!({ "pattern": pattern }));
            assert_eq!(found["matches"].as_array().unwrap().len(), 100);
        };
        race(
            15,
            &mut [
                ("rg", 1, &mut || {
                    run(&mut machine.command(&["/usr/bin/rg", "-n", pattern]))
                }),
                ("file_search", 1, &mut search),
            ],
        );
    }
}

pub fn transfer() {
    let machine = Machine::new("transfer");
    machine.shell("head -c 2G /dev/urandom > ~/sent");
    let mut client = Secure::start(&machine);
    for (direction, flags) in [("upload", "-T ~/sent"), ("download", "-o ~/received")] {
        let time = milliseconds(|| {
            let link = client.call(
                "file_transfer",
                json!({ "path": "data", "direction": direction }),
            );
            machine.shell(&format!(
                "curl -sSf --cacert ~/.config/cordon/tls/ca.pem {flags} {}",
                link["url"]
            ));
        });
        println!(
            "2 GiB, {direction}: {:.0} MB/s; the server's peak is {:.1} MB",
            2.0 * GIBIBYTE as f64 / time / 1e3,
            megabytes(client.server.0.id(), "status", "VmHWM:")
        );
    }
    machine.shell("cmp ~/sent ~/received");
}
