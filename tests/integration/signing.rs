//! Commits and tags that the broker signs, and the word on those that stay unsigned.

use serde_json::json;

use crate::support::Host;

const COMMIT: &str = "echo line >> a; git add a; git commit -qm work";
/// Whether the commit `$it` has the stand-in's signature.
const COUNT: &str = "git cat-file commit $it | grep -c '^ by-the-user' || true";

/// A user who signs every commit, with a stand-in for gpg.
fn signing_user() -> Host {
    let host = Host::new();
    host.outside("git commit -q --allow-empty -m first; git tag first")
        .succeeds();
    let program = host.script(
        "~/.keys/signer",
        "cat >> ~/.keys/signed; test ! -e ~/.keys/locked || { echo 'the key is locked' >&2; exit 2; }
         printf -- '-----BEGIN PGP SIGNATURE-----\\n\\nby-the-user\\n-----END PGP SIGNATURE-----\\n'
         printf '\\n[GNUPG:] SIG_CREATED \\n' >&2",
    );
    host.outside(&format!(
        "git config --global gpg.program {program}; git config --global commit.gpgsign true"
    ))
    .succeeds();
    host
}

fn let_runs_sign(host: &Host) {
    host.profile("command", "extends = 'command'\ngit.sign = true");
}

fn signatures(host: &Host, tip: &str) -> String {
    let script = format!("for it in $(git rev-list first..{tip}); do {COUNT}; done");
    host.outside(&script).succeeds().replace('\n', "")
}

fn audited(host: &Host) -> Vec<serde_json::Value> {
    let log = host.cli(["audit", "--json"]).stdout;
    let records = log
        .lines()
        .map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    records.filter(|it| it["tool"] == "sign").collect()
}

#[test]
fn a_runs_commits_tags_and_rebases_are_signed_and_audited() {
    let host = signing_user();
    let_runs_sign(&host);
    let run = host.serve().exec(&format!(
        "set -e; {COMMIT}; {COMMIT}; git rebase -qf first; git tag -sm release v1; ls ~/.keys"
    ));
    assert!(
        run["stderr"]
            .as_str()
            .unwrap()
            .contains(".keys': No such file"),
        "{run}"
    );
    assert!(run["notes"].is_null(), "{run}");
    assert_eq!(signatures(&host, "HEAD"), "11");
    host.outside("git cat-file tag v1 | grep by-the-user")
        .succeeds();
    let records = audited(&host);
    let kinds = Vec::from_iter(
        records
            .iter()
            .map(|it| it["arguments"]["kind"].as_str().unwrap()),
    );
    assert_eq!(kinds, ["commit", "commit", "commit", "commit", "tag"]);
    assert_eq!(
        (&records[0]["job_id"], &records[0]["outcome"]),
        (&run["job_id"], &json!("ok"))
    );
    host.inside(COMMIT).succeeds();
    assert_eq!(
        (signatures(&host, "HEAD"), audited(&host).len()),
        ("111".into(), 6)
    );
}

#[test]
fn nothing_but_the_users_own_commit_or_tag_is_signed() {
    let host = signing_user();
    let_runs_sign(&host);
    for (script, why) in [
        (
            "GIT_COMMITTER_EMAIL=other@example.com git commit --allow-empty -m x",
            "other@example.com",
        ),
        ("git -c user.name=Other tag -sm x v1", "is by Other"),
        (
            "echo 'I owe you' | $(git config gpg.program) -bsau key",
            "only a commit or a tag",
        ),
    ] {
        host.inside(script).fails_with(why);
    }
    assert!(!host.exists("~/.keys/signed"));
    assert!(
        audited(&host)
            .iter()
            .all(|it| it["outcome"] == "not_allowed")
            && audited(&host).len() == 3
    );
    host.inside("git commit --allow-empty --author 'Other <other@example.com>' -m x")
        .succeeds();
}

#[test]
fn the_signer_is_the_one_in_the_users_config_for_that_repository() {
    let host = signing_user();
    let_runs_sign(&host);
    let planted = host.script("planted", "touch ~/planted-ran");
    host.write("~/.work", "[user]\nemail = work@example.com\n");
    host.outside(&format!(
        "git config gpg.program {planted}; git config --global 'includeIf.gitdir:~/Work/.path' ~/.work"
    ))
    .succeeds();
    host.inside(COMMIT).succeeds();
    host.run(["--review", "sh", "-c", &format!("{COMMIT} --no-gpg-sign")])
        .succeeds();
    host.cli(["job", "apply", "last", "--commits"]).succeeds();
    assert_eq!(signatures(&host, "HEAD"), "11");
    assert!(
        host.read("~/.keys/signed")
            .contains("committer Test <work@example.com>")
    );

    host.outside(&format!("git config --global gpg.program {planted}"))
        .succeeds();
    host.inside(COMMIT).fails_with("a run could replace");
    assert!(!host.exists("~/planted-ran"));
}

#[test]
fn without_sign_a_note_says_that_commits_are_unsigned_and_only_then() {
    let host = signing_user();
    let mut client = host.serve();
    for quiet in ["true", "echo x > a; git add a; git stash -q; git status"] {
        assert!(client.exec(quiet)["notes"].is_null(), "{quiet}");
    }
    for run in [client.review(COMMIT), client.exec(COMMIT)] {
        let notes = run["notes"].to_string();
        assert!(
            notes.contains("unsigned") && notes.contains("`sign = true`"),
            "{run}"
        );
    }
    assert_eq!(signatures(&host, "HEAD"), "0");
    assert!(
        client.exec("git tag -sm x v1")["denials"]
            .to_string()
            .contains("`sign = true`")
    );
    host.outside("git config commit.gpgsign false").succeeds();
    assert!(client.exec(COMMIT)["notes"].is_null());
    assert!(!host.exists("~/.keys/signed"));
}

#[test]
fn the_operators_apply_signs_and_a_clients_only_with_sign() {
    let host = signing_user();
    let mut client = host.serve();
    let run = client.review(&format!("{COMMIT}; {COMMIT}; touch uncommitted"));
    let branch = |name| json!({ "job_id": run["job_id"], "branch": name });
    assert!(
        client.call("job_apply", branch("clients")).ok()["notes"]
            .to_string()
            .contains("unsigned")
    );
    assert_eq!(signatures(&host, "clients"), "000");

    let id = run["job_id"].as_str().unwrap();
    let lock = host.write("~/.keys/locked", "");
    host.cli(["job", "apply", id, "--commits"])
        .fails_with("the key is locked")
        .fails_with("nothing was changed");
    assert!(!host.exists("a"));
    std::fs::remove_file(lock).unwrap();
    host.cli(["job", "apply", id, "--branch", "operators"])
        .succeeds();
    assert_eq!(
        (signatures(&host, "operators"), audited(&host).len()),
        ("111".into(), 3)
    );

    host.config("[projects.'~/Work/project']\ngit.sign = true");
    host.serve().call("job_apply", branch("allowed")).ok();
    assert_eq!(signatures(&host, "allowed"), "111");
    host.outside("git fsck --strict").succeeds();
}

#[test]
#[ignore = "needs ssh-keygen, ssh-agent and gpg"]
fn real_keys_give_signatures_that_git_verifies_and_a_locked_one_an_error() {
    let ssh = "ssh-keygen -qt ed25519 -N \"$PHRASE\" -f ~/.key; echo \"test@example.com $(cat ~/.key.pub)\" > ~/.signers
               git config --global gpg.format ssh; git config --global gpg.ssh.allowedSignersFile ~/.signers";
    let with_agent = format!(
        "{ssh}; eval $(ssh-agent -s) > /dev/null; trap 'kill $SSH_AGENT_PID' EXIT; test \"$PHRASE\" || ssh-add -q ~/.key
         git config --global user.signingKey \"key::$(cat ~/.key.pub)\""
    );
    let with_file = format!("{ssh}; git config --global user.signingKey '~/.key'");
    let gpg = "trap 'gpgconf --kill all' EXIT
               gpg -q --batch --passphrase \"$PHRASE\" --quick-generate-key 'Test <test@example.com>' ed25519; gpgconf --kill all";
    for keys in [&with_file, &with_agent, gpg] {
        for phrase in ["", "made-up phrase"] {
            let host = Host::new();
            let_runs_sign(&host);
            let outcome = host.outside(&format!(
                "set -e; PHRASE='{phrase}'; {keys}; git config --global commit.gpgsign true
                 $CORDON run sh -ec '{COMMIT}; git tag -sm release v1'
                 $CORDON run --review sh -ec '{COMMIT} --no-gpg-sign'; $CORDON job apply last --commits
                 git verify-commit HEAD HEAD^; git verify-tag v1"
            ));
            if phrase.is_empty() {
                outcome.succeeds();
            } else {
                outcome.fails_with("if the key is locked");
            }
        }
    }
}

#[test]
fn a_submodules_commit_a_nested_ones_and_a_tag_get_the_note_too() {
    let host = signing_user();
    host.outside("git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib; git commit -qm lib").succeeds();
    let mut client = host.serve();
    let mut is_noted = |cwd: &str, script: &str| {
        let run = client
            .call("exec", json!({ "cwd": cwd, "script": script }))
            .ok();
        assert_eq!(run["exit_code"], 0, "{run}");
        run["notes"].to_string().contains("unsigned")
    };
    assert!(is_noted("project", &format!("cd lib; {COMMIT}")));
    assert!(is_noted(".", &format!("cd lib; {COMMIT}")));
    assert!(!is_noted("project", "git tag -am one v1"));
    host.outside("git config tag.gpgsign true").succeeds();
    assert!(is_noted("project", "git tag -am two v2"));
}

#[test]
fn where_a_repository_names_another_key_none_is_used() {
    let host = signing_user();
    let_runs_sign(&host);
    host.inside(COMMIT).succeeds();
    host.outside("git config user.signingkey work").succeeds();
    host.inside(COMMIT).fails_with("sets user.signingkey");
    host.run(["--review", "sh", "-c", &format!("{COMMIT} --no-gpg-sign")])
        .succeeds();
    let applied = host.cli(["job", "apply", "last", "--branch", "fix"]);
    assert!(
        format!("{applied:?}").contains("sets user.signingkey"),
        "{applied:?}"
    );
    assert_eq!(signatures(&host, "fix"), "01");
}
