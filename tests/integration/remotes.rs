//! The broker adds a git token for one repository's fetches and pushes, and for nothing else.

use crate::support::{Host, Outcome, WebServer};

const TOKEN: &str = "made-up-git-token";
/// `x-access-token:` and the token, in base 64 and then in lower case.
const HEADER: &str = "authorization: basic ec1hy2nlc3mtdg9rzw46bwfkzs11cc1naxqtdg9rzw4=";

fn run(host: &Host, web: &WebServer, flags: &[&str], script: &str) -> Outcome {
    host.profile(
        "command",
        &format!(
            "extends = 'command'\n[git.remotes]\n'http://{}/me/app' = 'GIT_TOKEN'",
            web.address
        ),
    );
    let mut command = host.cordon([&["run"], flags, &["sh", "-c", script]].concat());
    Outcome::of(command.env("GIT_TOKEN", TOKEN))
}

#[test]
fn each_address_of_the_repository_gets_the_token_and_the_run_does_not() {
    let host = Host::new();
    let web = WebServer::answering(|_| (200, String::new()));
    for address in [
        &format!("http://{}/me/app", web.address),
        "git@127.0.0.1:me/app.git",
        "ssh://git@127.0.0.1/me/app/",
    ] {
        let before = web.requests().len();
        let outcome = run(
            &host,
            &web,
            &[],
            &format!("GIT_TRACE_CURL=1 git ls-remote {address}; env; cat /proc/*/environ"),
        );
        let request = &web.requests()[before];
        assert!(
            request.starts_with("get /me/app/info/refs?service=git-upload-pack")
                && request.contains(HEADER),
            "{request}"
        );
        let seen = (outcome.stdout + &outcome.stderr).to_lowercase();
        assert!(
            seen.contains("git_config_count")
                && !seen.contains(TOKEN)
                && !seen.contains("authorization")
        );
    }
}

#[test]
fn no_other_repository_path_or_header_is_passed_on() {
    let host = Host::new().with_probe();
    let web = WebServer::start();
    let send = |line: &str| {
        let request = format!(
            r"{line} HTTP/1.1\r\nHost: x\r\nX-Original-URL: /api\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
        );
        run(
            &host,
            &web,
            &[],
            &format!("printf '%b' '{request}' | probe talk ${{HTTP_PROXY##*:}}"),
        )
        .stdout
    };
    for line in [
        "POST /git/0/me/app-docs/git-receive-pack",
        "POST /git/0/me/app/../other/git-receive-pack",
        "POST /git/0/me/app/git-receive-pack?x=1",
        "POST /git/0/me/app/info/lfs/objects/batch",
        "POST /git/0/api/v1/user",
        "POST /git/1/me/app/git-receive-pack",
        "DELETE /git/0/me/app/git-receive-pack",
        "GET /git/0/me/app/settings",
    ] {
        assert!(
            send(line).contains("cordon: ") && web.requests().is_empty(),
            "{line}"
        );
    }
    assert!(send("POST /git/0/me/app/git-receive-pack").ends_with("hello"));
    assert!(web.requests()[0].contains(HEADER) && !web.requests()[0].contains("original"));

    // A name that merely begins the same is an ordinary request, under the ordinary rules.
    let other = format!("git ls-remote http://{}/me/app-docs", web.address);
    run(&host, &web, &[], &other).fails_with("network denial");
    run(&host, &web, &["--allow-host", &web.address], &other);
    assert!(
        web.requests()[1].starts_with("get /me/app-docs/")
            && !web.requests()[1].contains("authorization")
    );
}

#[test]
fn a_refused_or_missing_token_and_a_push_under_review_are_denials() {
    let host = crate::review::repository();
    let web = WebServer::answering(|_| (401, String::new()));
    let push = "git push git@127.0.0.1:me/app";
    run(&host, &web, &["--review"], push).fails_with("a review run can't push");
    host.inside(push).fails_with("needs the secret GIT_TOKEN");
    assert!(web.requests().is_empty());
    run(&host, &web, &[], push).fails_with("refused GIT_TOKEN (HTTP 401)");
}

#[test]
fn an_echo_of_the_token_is_masked_and_a_reply_that_could_hide_one_is_withheld() {
    let host = Host::new().with_probe();
    let request = r"POST /git/0/me/app/git-upload-pack HTTP/1.1\r\nAccept-Encoding: gzip\r\nConnection: close\r\n\r\n";
    let script = format!("printf '%b' '{request}' | probe talk ${{HTTP_PROXY##*:}}");
    for (header, wanted) in [
        ("Content-Encoding: Identity", "got *****************."),
        ("Content-Encoding: gzip", "is withheld"),
        ("Content-Encoding: identity, br", "is withheld"),
        ("Transfer-Encoding: gzip", "is withheld"),
    ] {
        let web = WebServer::with_header(header, |_| (200, format!("got {TOKEN}.")));
        let reply = run(&host, &web, &[], &script).stdout;
        assert!(reply.contains(wanted) && !reply.contains(TOKEN), "{reply}");
        assert!(web.requests()[0].contains("accept-encoding: identity"));
    }
}
