//! Git in a run follows the user's own config, without the tokens in it, and never waits for a
//! person.

use serde_json::json;

use crate::support::Host;

const TOKEN: &str = "made-up-token";

/// Dot files by link, with the identity in an include, and another identity for `~/Work`.
fn lived_in() -> Host {
    let host = Host::new();
    host.write(
        "~/dotfiles/git/config",
        "\u{feff}[Include]\r\n  Path = ~/dotfiles/git/user ; who I am\r\n[includeIf \"gitdir:~/Work/\"]\r\npath = .work\r\n\
         [includeIf \"gitdir:~/Other/\"]\r\npath = dotfiles/git/other\r\n[core]\r\nexcludesFile = ~/.gitignore_global\r\n\
         attributesFile = ~/dotfiles/git/attributes\r\nhooksPath = ~/dotfiles/hooks\r\n[init]\r\ntemplateDir = ~/.template\r\n",
    );
    host.write(
        "~/dotfiles/git/user",
        format!(
            "[user]\nname = Included\nemail = me@example.com\n[include]\npath = more\n# old: {TOKEN}\n[github]\nuser = me\n\
             token = {TOKEN}\n[url \"https://me:{TOKEN}@example.com/\"]\ninsteadOf = ex:\n[http \"https://example.com\"]\n\
             extraHeader = X-Own: {TOKEN}\n[credential]\nhelper = !echo {TOKEN}\n[sendemail]\nsmtpPass = {TOKEN}\n\
             [alias]\napi = !curl -H 'Authorization: Bearer {TOKEN}'\n"
        ),
    );
    host.write(
        "~/dotfiles/git/more",
        "[alias]\nsay = \"!echo \\\"a;b\\\"\"\n[color]\nui\n",
    );
    host.write("~/.work", "[user]\nemail = work@example.com\n");
    host.write(
        "~/dotfiles/git/other",
        "[user]\nemail = other@example.com\n",
    );
    host.write("~/dotfiles/git/attributes", "*.dat binary\n");
    host.write("~/dotfiles/private", TOKEN);
    host.write("~/.gitignore_global", ".env\n");
    host.write("~/.template/description", "from the template\n");
    host.script("~/dotfiles/scripts/hook", "echo hooked >> \"$1\"");
    host.outside("mkdir ~/dotfiles/hooks; ln -s ../scripts/hook ~/dotfiles/hooks/commit-msg; ln -sf dotfiles/git/config ~/.gitconfig")
        .succeeds();
    host
}

const WORK: &str = "set -e; touch .env a.dat; git add -A; git commit -qm one; git log -1 --format='%an %ae %s'; \
    git ls-files; git check-attr binary a.dat; git say; git config --bool color.ui; git config github.user; \
    git init -q new; cat new/.git/description";
const RESULT: &str = "Included work@example.com one hooked\na.dat\na.dat: binary: set\na;b\ntrue\nme\nfrom the template";

#[test]
fn all_that_the_users_config_leads_to_applies_without_its_tokens() {
    lived_in().outside(WORK).succeeds_with(RESULT);
    let host = lived_in();
    host.inside(WORK).succeeds_with(RESULT);

    let search = format!(
        "git config --list | grep {TOKEN}; grep -rsR {TOKEN} ~/.gitconfig ~/dotfiles /run/setup; true"
    );
    assert!(host.outside(&search).succeeds().contains(TOKEN));
    host.inside(&search).succeeds_with("");
    host.inside("git ls-remote --get-url ex:app")
        .succeeds_with("https://example.com/app");
    host.inside("git config --global a.b c && git config a.b")
        .succeeds_with("c");
    host.outside("git config a.b").exits(1);
}

#[test]
fn a_running_server_sees_an_edit_to_an_included_file() {
    let host = lived_in();
    let mut client = host.serve();
    for name in ["One", "Two"] {
        host.write("~/dotfiles/git/more", format!("[user]\nname = {name}\n"));
        assert_eq!(
            client.exec("git config user.name")["stdout"],
            format!("{name}\n")
        );
    }
}

#[test]
fn review_leaves_out_what_an_included_file_ignores() {
    let host = lived_in();
    host.outside("rm ~/.gitconfig").succeeds();
    host.write("~/.gitconfig", "[include]\npath = dotfiles/git/config\n");
    let view = host.serve().review("touch .env file");
    assert_eq!(
        (&view["ignored_paths"], &view["changes"][0]["path"]),
        (&json!([".env"]), &json!("file"))
    );
}

#[test]
fn a_config_that_a_run_can_write_grants_nothing_and_a_note_says_so() {
    for set_up in [
        "git config include.path ~/.private",
        "git config -f own include.path ~/.private; git config --global include.path ~/Work/project/own",
        "git config -f own include.path ~/.private; ln -sf Work/project/own ~/.gitconfig",
        "ln -s ~/.private link; git config --global include.path ~/Work/project/link",
    ] {
        let host = Host::new();
        host.write("~/.private", "[a]\nb = private\n");
        host.outside(&format!("{set_up}; git config a.b"))
            .succeeds_with("private");
        let run = host
            .serve()
            .exec("git config a.b; grep -rs private /run/setup/git/*private ~/.private");
        assert!(
            run["stdout"] == "" && run["notes"][0].as_str().unwrap().contains("does not get"),
            "{set_up}: {run}"
        );
    }
}

#[test]
fn the_config_applies_when_home_is_the_root_and_not_when_it_is_hidden() {
    let host = lived_in();
    let mut client =
        crate::support::Client::start(&mut host.cordon(["serve", "--root", &host.home]));
    let run = client
        .call(
            "exec",
            json!({ "script": "git config user.name", "cwd": "Work/project" }),
        )
        .ok();
    assert_eq!(run["stdout"], "Included\n");
    host.profile(
        "command",
        "extends = 'command'\nfiles.hide = ['~/.gitconfig']",
    );
    host.inside("git config user.name").exits(1);
}

#[test]
fn without_a_terminal_nothing_waits_for_an_editor_a_password_or_a_key() {
    for place in ["--global", "--local"] {
        let host = Host::new();
        host.script("waits", "touch waited");
        let settings = "for key in core.editor sequence.editor core.askPass core.pager; do git config $place $key $PWD/waits; done; \
            for key in tag.gpgSign tag.forceSignAnnotated commit.gpgsign; do git config $place $key true; done";
        host.outside(&format!("place={place}; {settings}; git add ."))
            .succeeds();
        host.inside("git commit").fails_with("empty commit message");
        host.inside("git commit -qm one && git tag -m x v1 && git tag v2 && git commit -q --amend && git rebase -i --root")
            .succeeds();
        host.inside("echo url=https://example.com | git credential fill")
            .fails_with("prompts disabled");
        host.inside("GIT_EDITOR='echo two >' git commit -q --amend && git log --format=%s")
            .succeeds_with("two");
        assert!(!host.exists("waited"));
        host.outside("git commit --amend; test -e waited")
            .succeeds();
    }
    let host = Host::new();
    host.inside("git commit --allow-empty")
        .fails_with("empty commit message");
    host.inside("EDITOR='echo own >' git commit -q --allow-empty && git log --format=%s")
        .succeeds_with("own");
}

#[test]
fn a_repository_with_a_filter_can_be_read_but_not_written_under_readonly() {
    for place in ["--global", "--local"] {
        let host = Host::new();
        let filter =
            "mkdir -p .git/own/tmp && cat > .git/own/tmp/$$ && tr a-z A-Z < .git/own/tmp/$$";
        host.write(".gitattributes", "*.txt filter=own\n");
        host.outside(&format!(
            "git config {place} filter.own.clean '{filter}'; git config {place} filter.own.required true; \
             echo one | tee a.txt > b.txt; git add .; git commit -qm one; echo two > a.txt; touch -d yesterday b.txt"
        ))
        .succeeds();
        let before = host.snapshot("", true);
        let read_only = |script| host.run(["--profile", "readonly", "sh", "-c", script]);
        read_only("git status --short; git diff | tail -n 2").succeeds_with(" M a.txt\n-ONE\n+TWO");
        for change in [
            "git commit -qam two",
            "git branch new",
            "git rm -q --cached b.txt",
            "git config a.b c",
        ] {
            assert_ne!(read_only(change).code, Some(0), "{change}");
        }
        assert_eq!(host.snapshot("", true), before);

        host.outside(&format!(
            "git config {place} filter.own.clean not-installed"
        ))
        .succeeds();
        assert!(read_only("git diff a.txt").succeeds().contains("+two"));
    }
    Host::new()
        .run(["--profile", "readonly", "touch", ".git/file"])
        .fails_with("Read-only");
}

#[test]
fn a_command_that_is_withheld_fails_and_a_condition_keeps_its_user() {
    let host = Host::new();
    host.write("~/.corp", "[user]\nemail = corp@example.com\n");
    host.write(".gitattributes", "*.conf filter=strip\n");
    host.write("a.conf", "password=real\n");
    host.outside(
        "git config --global filter.strip.clean \"sed 's/password=.*/password=gone/'\"; \
         git config --global alias.pat '!pwd=$(pwd); echo fine'; git config --global alias.api '!curl -u me:word'; \
         git config --global 'includeIf.hasconfig:remote.*.url:https://corp@example.com/**.path' ~/.corp; \
         git remote add origin https://corp@example.com/app",
    )
    .succeeds();
    host.inside("git add a.conf")
        .fails_with("has withheld this command");
    host.inside("git api")
        .fails_with("has withheld this command");
    host.inside("git ls-files; git pat; git config user.email")
        .succeeds_with("fine\ncorp@example.com");
}

#[test]
fn a_token_is_not_readable_in_a_folder_that_is_granted_for_its_hooks() {
    let host = lived_in();
    host.write(
        "~/dotfiles/git/more",
        "[init]\ntemplateDir = ~/dotfiles/git\n",
    );
    host.write("~/dotfiles/git/credentials", TOKEN);
    host.outside("ln -s dotfiles/git/credentials ~/.git-credentials")
        .succeeds();
    host.inside("ls ~/dotfiles/git/user").succeeds();
    host.inside(&format!("grep -rs {TOKEN} ~/dotfiles; true"))
        .succeeds_with("");
}
