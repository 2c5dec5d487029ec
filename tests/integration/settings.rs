//! A run gets the settings of the user's package managers, and none of the tokens in them.

use crate::support::{Host, Outcome};

/// Each file, its text, and what its copy must hold. Every secret is spelled `hunter2`.
const FILES: [(&str, &str, &[&str]); 13] = [
    (
        "miniconda3/.condarc",
        "channels:\n- https://conda.example.com/t/hunter2/own\n",
        &["https://conda.example.com/own"],
    ),
    (
        ".npmrc",
        "registry = https://npm.example.com/ ; hunter2\n@auth:registry=https://me:hunter2@npm.example.com/a\n\
         //npm.example.com/:_authToken=hunter2\n  _AUTH = hunter2\n;_password=hunter2\nkey=\"hunter2\"\nsave-exact=true\nignore-scripts\n",
        &[
            "registry=https://npm.example.com/\n",
            "@auth:registry=https://npm.example.com/a\n",
            "save-exact=true\nignore-scripts\n",
        ],
    ),
    (
        ".config/pnpm/rc",
        "registry=https://npm.example.com/\n//npm.example.com/:_auth=hunter2",
        &["store-dir=", "npm.example.com"],
    ),
    (
        ".yarnrc",
        "registry \"https://npm.example.com/\"\n\"//npm.example.com/:_authToken\" hunter2\n_authToken \"hunter2\"\n",
        &["registry \"https://npm.example.com/\""],
    ),
    (
        ".yarnrc.yml",
        "npmRegistryServer: https://npm.example.com\nnpmAuthToken: hunter2 # hunter2\nnpmScopes:\n  compass:\n    \
         npmRegistryServer: 'https://own.example.com'\n    npmAuthIdent: me:hunter2\n",
        &["https://npm.example.com", "https://own.example.com"],
    ),
    (
        ".bunfig.toml",
        "[install]\nregistry = { url = 'https://npm.example.com', token = 'hunter2' }\nscopes.own = 'https://me:hunter2@own.example.com'",
        &["https://npm.example.com", "https://own.example.com"],
    ),
    (
        ".config/pip/pip.conf",
        "[global]\nindex-url: https://me:hun@hunter2@pypi.example.com/simple\nextra-index-url =\n    https://hunter2@a.example.com/\n\
         \thttps://b.example.com/?key=hunter2\nfind-links = https://me:a/hunter2@c.example.com\n[install]\ntrusted-host = pypi.example.com\n",
        &[
            "[global]\nindex-url=https://pypi.example.com/simple\n",
            "\n    https://a.example.com/\n    https://b.example.com/\n",
            "[install]",
        ],
    ),
    (
        ".config/uv/uv.toml",
        "[[index]]\nurl = 'https://me:hunter2@pypi.example.com/simple'\ndefault = true",
        &["[[index]]", "https://pypi.example.com/simple"],
    ),
    (
        ".cargo/config.toml",
        "[registries.own]\nindex = 'sparse+https://crates.example.com/'\ntoken = 'hunter2'\n[registry]\ntoken = 'hunter2'\n\
         [env]\nOWN_KEY = { value = 'hunter2' }\n[patch.own]\ncookie.git = 'ssh://git@example.com/a'",
        &[
            "sparse+https://crates.example.com/",
            "ssh://git@example.com/a",
        ],
    ),
    (
        ".config/go/env",
        "GOPROXY=https://me:hunter2@go.example.com,https://hunter2@b.example.com|direct\nGOPRIVATE=example.com/*\nGOAUTH=echo hunter2\n",
        &[
            "GOPROXY=https://go.example.com,https://b.example.com|direct\n",
            "GOPRIVATE=example.com/*",
        ],
    ),
    (
        ".m2/settings.xml",
        "<?xml version='1.0' encoding='UTF-8'?>\n<settings xmlns='http://maven.apache.org/SETTINGS/1.0.0'><!-- hunter2 -->\n\
         <servers><server><id>own</id><configuration><a>hunter2</a></configuration></server></servers>\n\
         <mirrors><mirror><url>https://me:hunter2@maven.example.com/</url></mirror></mirrors>\n\
         <profiles><profile><properties><gpg.passphrase><![CDATA[hunter2]]></gpg.passphrase></properties></profile></profiles></settings>",
        &["<url>https://maven.example.com/</url>"],
    ),
    (
        ".gradle/gradle.properties",
        "org.gradle.parallel=true\nrepoUrl : https\\://me:hunter2@maven.example.com\nnexusPassword=a\\\n  hunter2\nsigning=hunter2\n\
         org.gradle.jvmargs=-Xmx1g -Dstore.password=hunter2\n",
        &[
            "org.gradle.parallel=true",
            "repoUrl : https://maven.example.com",
        ],
    ),
    (
        ".gradle/init.d/own.gradle",
        "def word = 'hunter2' // hunter2\nrepositories { maven { name = 'own'\nurl \"https://maven.example.com/\"\n\
         credentials { username 'me'; password word } } }",
        &["name = 'own'", "url \"https://maven.example.com/\""],
    ),
];

#[test]
fn each_package_manager_gets_its_registry_and_not_its_token() {
    let as_saved: [fn(&str) -> String; 2] = [str::to_owned, |text| {
        format!("\u{feff}{}", text.replace('\n', "\r\n"))
    }];
    for save in as_saved {
        let host = Host::new();
        for (file, text, _) in FILES {
            host.write(&format!("~/{file}"), save(text));
        }
        let mut client = host.serve();
        for (file, _, kept) in FILES {
            let run = client.exec(&format!("cat ~/{file}"));
            let copy = run["stdout"].as_str().unwrap();
            assert!(
                !copy.contains("hunter2") && run["notes"].is_null(),
                "{file}: {run}"
            );
            assert!(
                kept.iter().all(|part| copy.contains(part)),
                "{file}: {copy}"
            );
        }
    }
}

#[test]
fn settings_are_found_where_the_user_has_moved_them() {
    let host = Host::new();
    host.write("~/.elsewhere/uv/uv.toml", "offline = true");
    host.write("/data/cargo/config.toml", "[net]\nretry = 7");
    host.write("/data/cargo/bin/tool", "");
    host.write("~/own-npmrc", "fund=false");
    host.outside("ln -s ../data/cargo ~/.cargo").succeeds();
    let mut run = host.cordon([
        "run",
        "sh",
        "-c",
        "cat ~/.config/uv/uv.toml ~/.cargo/config.toml ~/.npmrc; echo $GOPROXY $NPM_TOKEN",
    ]);
    run.env("XDG_CONFIG_HOME", host.path("~/.elsewhere"))
        .env("NPM_CONFIG_USERCONFIG", host.path("~/own-npmrc"));
    run.env("GOPROXY", "https://me:hunter2@go.example.com")
        .env("NPM_TOKEN", "hunter2");
    Outcome::of(&mut run)
        .succeeds_with("offline = true\n[net]\nretry = 7\nfund=false\nhttps://go.example.com");
}

#[test]
fn a_file_that_can_not_be_parsed_or_that_a_run_could_have_chosen_is_left_out_with_a_note() {
    let host = Host::new();
    host.write("~/.cargo/config.toml", "token = 'hunter2");
    host.write("~/.private", "a=hunter2");
    host.outside("ln -s ~/.private planted; ln -s Work/project/planted ~/.npmrc")
        .succeeds();
    let run = host
        .serve()
        .exec("cat ~/.cargo/config.toml ~/.npmrc")
        .to_string();
    assert!(
        !run.contains("hunter2")
            && run.contains("can't be parsed")
            && run.contains("through a link"),
        "{run}"
    );
}

#[test]
fn a_profile_can_add_a_file_hide_one_or_pass_one_whole() {
    let host = Host::new();
    host.write("~/.npmrc", "_auth=hunter2\n");
    host.write("~/.yarnrc", "a b\n");
    host.write("~/.own", "a = 1\nb = 2\nc = 3\n");
    host.profile(
        "command",
        "extends = 'command'\nfiles = { read = ['~/.npmrc'], hide = ['~/.yarnrc'] }\n\
         [settings]\nsecret = [' C ']\nfiles.'~/.own' = { format = 'ini', drop = ['b'] }",
    );
    host.inside("cat ~/.npmrc ~/.own; test ! -e ~/.yarnrc")
        .succeeds_with("_auth=hunter2\na=1");
    host.profile("command", "[settings.files]\n'~/../x' = { format = 'ini' }");
    host.inside("true").fails_with("have no `..`");
}

#[test]
fn npms_global_settings_and_a_companys_authority_arrive_without_their_secrets() {
    let host = Host::new();
    let certificate = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----";
    let authority = host.write("~/certs/ca.pem", format!("hunter2\n{certificate}\n"));
    host.script("~/.nvm/v22/bin/node", "");
    host.write(
        "~/.nvm/v22/etc/npmrc",
        format!("cafile={authority}\n_auth=hunter2\n"),
    );
    let script = format!(
        "grep -c ^prefix= $NPM_CONFIG_GLOBALCONFIG; tail -qn 1 $NPM_CONFIG_GLOBALCONFIG ~/.nvm/v22/etc/npmrc; cat {authority}"
    );
    host.outside(&format!(
        "PATH=~/.nvm/v22/bin:$PATH; $CORDON run sh -c '{script}'"
    ))
    .succeeds_with(&format!(
        "1\ncafile={authority}\ncafile={authority}\n{certificate}"
    ));
}

#[test]
fn edits_at_the_same_time_are_all_kept() {
    let host = Host::new();
    let edits = "for n in 1 2 3 4 5 6; do
        $CORDON allow host$n.example.com both.example.com & $CORDON setup --root ~/root$n &
    done; wait";
    host.outside(edits).succeeds();
    let profile = host.read("~/.config/cordon/profiles/command.toml");
    let config = host.read("~/.config/cordon/config.toml");
    for n in 1..=6 {
        assert!(profile.contains(&format!("host{n}.")), "{profile}");
        assert!(config.contains(&format!("/root{n}")), "{config}");
    }
    assert_eq!(profile.matches("both.").count(), 1);
}
