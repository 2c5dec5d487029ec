//! The copy as hostile input. `tests/integration/git_copies.rs` has real git write it.

use std::cell::Cell;
use std::fs;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;

const BEFORE: &str = "# Mine\n[core]\n\tbare = false\n[remote \"origin\"]\n\turl = /srv/app.git\n";

/// The host's file after a run has added `added` to its copy, and the host `meanwhile` to its
/// own.
fn carried(added: &str, meanwhile: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().canonicalize().unwrap().join("config");
    fs::write(&path, format!("{BEFORE}{meanwhile}")).unwrap();
    let parse = |text: &str| Entry::parse_all(text.as_bytes());
    if let Some(after) = parse(&format!("{BEFORE}{added}")) {
        Changes::between(parse(BEFORE).unwrap(), after)
            .carry_to(&path, &[remote_url(b"global")])
            .unwrap();
    }
    fs::read_to_string(path).unwrap()
}

#[test]
fn only_https_and_ssh_addresses_of_other_machines_are_taken() {
    let taken = "https://example.com/a.git https://me@example.com:8443/a/b git@example.com:me/a.git \
        ssh://git@example.com:22/~me/a example.com:a ssh://192.0.2.1/a https://127.0.0.1/a";
    for address in taken.split_whitespace() {
        assert!(is_network_address(address), "{address}");
    }
    let refused = "/srv/a ../a ./a:b a file:///a ext::sh fd::3 http://example.com/a git://example.com/a \
        HTTPS://example.com/a https://me:word@example.com/a ssh://-oProxyCommand=x/a -oX@example.com:a \
        example.com:-a ssh://example.com/$(x) ssh://%2Dx/a localhost:/a ssh://127.0.0.2/a me@127.1:a \
        0x7f000001:a 0:a ssh://[::1]/a a.LOCALHOST.:a https://example.com https:///a";
    for address in refused.split_whitespace() {
        assert!(!is_network_address(address), "{address}");
    }
}

#[test]
fn nothing_is_carried_that_could_redirect_the_host_or_run_there() {
    for added in [
        "[CORE]\nFSMonitor = x",
        "[core \"x\"]\nsparseCheckout = true",
        "[core]\nsparseCheckout = \"true\\n[core]\\npager = x\"",
        "[include]\npath = ../x",
        "[extensions]\nworktreeConfig",
        "[remote \"origin\"]\nurl = https://example.com/a",
        "[remote.ORIGIN]\nurl = https://example.com/a",
        "[remote \"origin\"]\npushurl = https://example.com/a\npush = +HEAD:main\nuploadpack = x",
        "[remote \"origin\"]\nfetch = +refs/heads/*:refs/heads/*",
        "[remote \"origin\"]\nfetch = +refs/heads/*:refs/remotes/origin/../../heads/*",
        "[remote \"origin\"]\nfetch = +refs/heads/*:refs/remotes/other/*",
        "[remote \"global\"]\nurl = https://example.com/a",
        "[remote \"https://example.com/mine\"]\nurl = https://example.org/a",
        "[remote \"two\"]\nurl = https://example.com/a\nurl = /srv/a",
        "[remote \"a\"]\nurl = ./a\n[branch \"main\"]\nremote = a\nmerge = refs/heads/main",
        "[branch \"main\"]\nremote = https://example.com/a\nmerge = refs/heads/main",
        "[branch \"main\"]\nremote = origin\nmerge = --upload-pack=x",
        "[branch \"main\"]\npushRemote = origin",
        "[submodule \"../../hooks\"]\nurl = https://example.com/a\nactive = true",
        "[submodule \"a\"]\nupdate = !x",
    ] {
        assert_eq!(carried(added, ""), BEFORE, "{added}");
    }
}

#[test]
fn where_both_have_changed_a_key_the_hosts_value_stays() {
    let added = "[remote \"fork\"]\nurl = https://example.com/run\n[branch \"a\"]\nremote = \
                 fork\nmerge = refs/heads/a";
    let meanwhile = "[remote \"fork\"]\n\turl = https://example.com/host\n";
    assert_eq!(carried(added, meanwhile), format!("{BEFORE}{meanwhile}"));
    let unrelated = carried(added, "[user]\n\tname = Host");
    assert!(
        unrelated.starts_with(BEFORE) && unrelated.contains("name = Host\n"),
        "{unrelated}"
    );
    assert!(unrelated.contains("example.com/run") && unrelated.contains("remote = fork"));
}

#[test]
fn whatever_the_copy_holds_the_host_gains_only_listed_keys() {
    let pieces = [
        "\n[remote \"a\"]\n",
        "\n[branch \"a\"]\n",
        "\n[submodule \"a\"]\n",
        "\n[core]\n",
        "[remote \"a\\\"]\"]",
        "\nurl = https://example.com/a",
        "\nremote = origin\nmerge = refs/heads/a",
        "\nsparseCheckout",
        "\npager = x",
        "\nfetch = a:refs/remotes/a/b",
        "\\\n",
        "\\n",
        "\"",
        "\r",
        "\0",
        ";",
        "#",
        " ",
    ];
    let listed = [
        "[remote \"a\"]",
        "[branch \"a\"]",
        "[submodule \"a\"]",
        "\turl = https://example.com/a",
        "\tremote = origin",
        "\tmerge = ",
        "\tsparseCheckout = true",
        "\tfetch = ",
    ];
    let gained = Cell::new(0);
    let config = Config {
        cases: 1000,
        failure_persistence: None,
        rng_seed: RngSeed::Fixed(1),
        ..Config::default()
    };
    let copies = prop::collection::vec(select(pieces.to_vec()), 0..10);
    let outcome = TestRunner::new(config).run(&copies, |copy| {
        let text = carried(&copy.concat(), "");
        prop_assert!(text.starts_with("# Mine\n") && text.contains("\turl = /srv/app.git\n"));
        for line in text.lines().filter(|line| !BEFORE.contains(line)) {
            gained.update(|count| count + 1);
            let is_listed = listed.iter().any(|start| line.starts_with(start));
            prop_assert!(is_listed && !line.contains(['\\', '\r', '\0']), "{text:?}");
        }
        Ok(())
    });
    outcome.unwrap();
    assert!(gained.get() > 20, "{gained:?}");
}
