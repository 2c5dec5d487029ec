//! What a release has stored opens whole, and what it has offered is still there.
//! `tests/releases/pin` records both.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::{Client, Host, HttpServer};

/// What `pin` was given and has recorded.
struct Release {
    format: u32,
    home: &'static [u8],
    interface: &'static str,
    config: &'static str,
    hosts: &'static str,
    profile: &'static str,
}

macro_rules! release {
    ($format:literal) => {
        Release {
            format: $format,
            home: include_bytes!(concat!("../releases/format-", $format, "/home.tar.gz")),
            interface: include_str!(concat!("../releases/format-", $format, "/interface.txt")),
            config: include_str!(concat!("../releases/format-", $format, "/config.toml")),
            hosts: include_str!(concat!("../releases/format-", $format, "/hosts.toml")),
            profile: include_str!(concat!("../releases/format-", $format, "/profile.toml")),
        }
    };
}

static RELEASES: [Release; 3] = [release!(1), release!(2), release!(3)];
/// Where the home folder was when it was recorded.
const TOP: &str = "/tmp/cordon-release";
const STATE: &str = "~/.local/state/cordon";

struct Released {
    host: Host,
    names: Value,
}

impl Released {
    fn each() -> impl Iterator<Item = Self> {
        RELEASES.iter().map(Self::new)
    }

    /// Unpacks it, and changes nothing but the absolute paths.
    fn new(release: &Release) -> Self {
        println!("format {}", release.format);
        let host = Host::new();
        let top = host.path("/").trim_end_matches('/').to_owned();
        host.write("/home.tar.gz", release.home);
        let unpack = "rm -r home && tar -xzpf home.tar.gz --xattrs --xattrs-include='user.*' --no-same-owner";
        let texts = format!("grep -rlIZ {TOP} printed home/.local/state");
        host.outside(&format!(
            "cd {top} && {unpack} && {texts} | xargs -0 sed -i 's|{TOP}|{top}|g'"
        ))
        .succeeds();
        let relocate = format!(
            "UPDATE jobs SET owner = replace(owner, '{TOP}', '{top}'), cwd = replace(cwd, '{TOP}', '{top}');
            UPDATE audit SET owner = replace(owner, '{TOP}', '{top}'), arguments = replace(arguments, '{TOP}', '{top}');
            UPDATE tokens SET grant = replace(grant, '{TOP}', '{top}');"
        );
        host.database().execute_batch(&relocate).unwrap();
        let hash: String = Sha256::digest(&host.project)[..16]
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        host.outside(&format!("cd {STATE}/caches/kept && mv * {hash}"))
            .succeeds();
        let names = serde_json::from_str(&host.read("/printed/names.json")).unwrap();
        Self { host, names }
    }

    fn name(&self, name: &str) -> &str {
        self.names[name].as_str().unwrap()
    }

    fn printed(&self, name: &str) -> Value {
        serde_json::from_str(&self.host.read(&format!("/printed/{name}.json"))).unwrap()
    }
}

/// Everything in `old` is in `new`, but that a view without changes may be `clean` now.
#[track_caller]
fn assert_kept(old: &Value, new: &Value) {
    match old {
        Value::Object(fields) => fields
            .iter()
            .for_each(|(key, field)| assert_kept(field, &new[key])),
        Value::Array(items) => {
            assert_eq!(items.len(), new.as_array().unwrap().len(), "{new:#}");
            items
                .iter()
                .enumerate()
                .for_each(|(position, item)| assert_kept(item, &new[position]));
        }
        _ if old == "pending" && new == "clean" => {}
        _ => assert_eq!(old, new),
    }
}

#[test]
fn records_read_as_they_did() {
    for released in Released::each() {
        let host = &released.host;
        assert_kept(
            &released.printed("tokens"),
            &host.cli(["token", "list", "--json"]).json(),
        );
        assert_kept(
            &released.printed("jobs"),
            &host.cli(["job", "list", "--json"]).json(),
        );
        let audit = host
            .cli(["audit", "--json"])
            .stdout
            .lines()
            .take(released.printed("audit").as_array().unwrap().len())
            .map(|line| line.parse::<Value>().unwrap())
            .collect();
        assert_kept(&released.printed("audit"), &audit);
        for name in [
            "finished",
            "applied",
            "pending",
            "conversation",
            "interrupted",
        ] {
            let shown = host
                .cli(["job", "show", "--json", released.name(name)])
                .json();
            assert_kept(&released.printed(name), &shown);
            assert_eq!(shown["review"], released.printed(name)["review"]);
        }
        host.cli([
            "job",
            "output",
            released.name("finished"),
            "--stream",
            "stderr",
        ])
        .succeeds_with("err");

        let mut command = host.cordon(["serve", "--root", &host.root, "--http", "127.0.0.1:0"]);
        let server = HttpServer::start(host, &mut command, released.name("token"));
        let cached = json!({ "script": "cat ~/.cache/pip/wheel", "cwd": "project" });
        assert_eq!(
            server.call_as(&server.token, "exec", cached).ok()["stdout"],
            "wheel\n"
        );
    }
}

#[test]
fn views_are_applied_and_undone() {
    for released in Released::each() {
        let host = &released.host;
        let pending = released.name("pending");
        fs::remove_dir_all(host.path(&format!("{STATE}/views/{pending}/diffs"))).unwrap();
        assert_eq!(
            host.cli(["job", "diff", pending]).stdout,
            host.read("/printed/pending.diff")
        );
        host.cli(["job", "apply", pending]).succeeds();
        host.outside("cat edited docs/*; test ! -e removed")
            .succeeds_with("pending\nnew");
        host.outside(&format!("git log -1 --format=%s refs/cordon/{pending}"))
            .succeeds_with("second");
        host.cli(["job", "undo", released.name("applied")])
            .succeeds();
        host.outside("cat kept; test ! -e added")
            .succeeds_with("kept");
        for name in ["unchanged", "only_ignored"] {
            assert_eq!(
                host.cli(["job", "diff", "--json", released.name(name)])
                    .json()["review"],
                "clean"
            );
            assert_eq!(
                host.cli(["job", "show", "--json", released.name(name)])
                    .json()["review"],
                "clean"
            );
        }
    }
}

#[test]
fn half_applied_views_are_finished_or_taken_back() {
    for released in RELEASES[1..].iter().map(Released::new) {
        let host = &released.host;
        let [partial, torn] = ["partial", "torn"].map(|name| released.name(name));
        host.outside("cat torn-1; test ! -e torn-2")
            .succeeds_with("torn");
        host.cli(["job", "diff", torn]).succeeds();
        host.outside("cat torn-*; test ! -e .cordon-*")
            .succeeds_with("torn-1\ntorn-2");
        host.cli(["job", "apply", torn]).succeeds();
        host.outside("cat torn-*").succeeds_with("torn\ntorn");

        host.outside("cat chosen left")
            .succeeds_with("partial\nleft");
        host.cli(["job", "apply", partial]).succeeds();
        host.outside("cat chosen left")
            .succeeds_with("partial\npartial");
        host.cli(["job", "undo", partial]).succeeds();
        host.outside("cat chosen left")
            .succeeds_with("chosen\nleft");
    }
}

#[test]
fn the_state_is_not_migrated_under_an_older_server() {
    for Released { host, .. } in Released::each() {
        let fifo = host.path(&format!("{STATE}/servers/1"));
        host.outside(&format!("mkdir -p {STATE}/servers; mkfifo {fifo}"))
            .succeeds();
        let older = std::fs::File::options()
            .read(true)
            .write(true)
            .open(fifo)
            .unwrap();
        let login = format!("{STATE}/jobs/j-00000001/agent/shared/nous_auth.json");
        host.write(&login, "made-up");
        host.cli(["job", "list"]).fails_with("cordon drain --all");
        assert!(host.exists(&login));
        drop(older);
        // Another test's child may have a copy of that for a moment.
        crate::support::eventually("it is migrated", || {
            host.cli(["job", "list"]).stdout.contains("j-")
        });
        assert!(!host.exists(&login));
    }
}

#[test]
fn a_conversation_goes_on_with_its_login() {
    for released in Released::each() {
        let prompt = "cat ~/.mine/notes; grep -c made-up ~/.mine/auth.json";
        let resumed = json!({ "prompt": prompt, "resume": released.name("conversation") });
        assert_eq!(
            released.host.serve().call("mine_execute", resumed).ok()["agent"]["answer"],
            "remembered\n1"
        );
    }
}

#[test]
fn records_from_before_the_upgrade_are_spared_until_their_server_has_had_its_say() {
    let released = Released::new(&RELEASES[0]);
    let host = &released.host;
    host.config("jobs.keep = 0.001\naudit.keep = 0.001");
    let before = host.jobs();
    host.cli(["doctor"]);
    assert_eq!(host.jobs(), before);
    assert!(host.cli(["audit"]).succeeds().contains("mine_execute"));

    host.database()
        .execute("UPDATE inherited SET until = 0", [])
        .unwrap();
    host.cli(["doctor"]);
    // The interrupted job still has the login on loan.
    assert_eq!(
        host.jobs(),
        ["interrupted", "pending"].map(|name| released.name(name))
    );
    assert!(!host.cli(["audit"]).succeeds().contains("mine_execute"));
}

#[test]
fn its_views_outlive_a_damaged_database() {
    for released in Released::each() {
        let host = &released.host;
        fs::remove_file(host.path(&format!("{STATE}/cordon.db"))).unwrap();
        host.cli(["job", "apply", released.name("pending")])
            .succeeds();
        assert_eq!(host.read("edited"), "pending\n");
    }
}

fn add_commands(host: &Host, command: &str, lines: &mut BTreeSet<String>) {
    lines.insert(command.to_owned());
    let help = host
        .cli(command.split(' ').skip(1).chain(["--help"]))
        .stdout;
    for line in help.lines() {
        let flags = line
            .split_whitespace()
            .take_while(|word| word.starts_with('-'));
        lines.extend(flags.map(|flag| format!("{command} {}", flag.trim_end_matches(','))));
    }
    let listed = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .map_while(|line| line.split_whitespace().next());
    for name in listed.filter(|name| *name != "help") {
        add_commands(host, &format!("{command} {name}"), lines);
    }
}

fn add_fields(path: &str, schema: &Value, lines: &mut BTreeSet<String>) {
    if !schema.is_object() {
        return;
    }
    lines.insert(format!(
        "{path} {}",
        schema["type"].as_str().unwrap_or("any")
    ));
    lines.extend(words(&schema["enum"]).map(|variant| format!("{path} = {variant}")));
    for (key, field) in schema["properties"].as_object().into_iter().flatten() {
        add_fields(&format!("{path}.{key}"), field, lines);
    }
    for inner in ["items", "additionalProperties"] {
        add_fields(&format!("{path}[]"), &schema[inner], lines);
    }
}

fn words(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
}

#[test]
fn the_interface_only_grows() {
    RELEASES.iter().for_each(assert_still_offered);
}

fn assert_still_offered(release: &Release) {
    // These have every key of the release, so the servers below start only if all are still known.
    let host = Host::new();
    host.config(release.config);
    host.write("~/.config/cordon/hosts.toml", release.hosts);
    host.profile("mine", release.profile);
    host.write("~/.config/cordon/key", "made-up-key");
    host.write(
        "~/.config/cordon/corp-ca.pem",
        include_str!("../releases/format-3/corp-ca.pem"),
    );

    let mut lines = BTreeSet::new();
    add_commands(&host, "cordon", &mut lines);
    for server in ["own", "stoat", "sympathy", "command-server"] {
        let flags = ["--compat", server].into_iter().filter(|_| server != "own");
        let listed = Client::start(&mut host.cordon(["serve"].into_iter().chain(flags)))
            .request("tools/list", json!({}));
        for tool in listed["result"]["tools"].as_array().unwrap() {
            let name = format!("{server} {}", tool["name"].as_str().unwrap());
            add_fields(
                &format!("{name} arguments"),
                &tool["inputSchema"],
                &mut lines,
            );
            add_fields(&format!("{name} result"), &tool["outputSchema"], &mut lines);
            for required in
                words(&tool["inputSchema"]["required"]).map(|key| format!("{name} requires {key}"))
            {
                let is_released_tool = release.interface.contains(&format!("{name} arguments"));
                assert!(
                    !is_released_tool || release.interface.contains(&required),
                    "{required}"
                );
            }
        }
    }
    let lost: Vec<_> = release
        .interface
        .lines()
        .filter(|line| !line.contains(" requires ") && !lines.contains(*line))
        .collect();
    assert_eq!(lost, [""; 0]);
}
