//! The files that a program on the host may run or obey without being asked.

use std::path::Path;

/// In lower case. A name stands for all that is beneath it too, and `*` for any text.
const NAMES: &str = "
    .claude .codex .grok .hermes .agents .cursor .cursorrules .gemini .windsurf .continue .aider* .mcp.json
    claude.md claude.local.md agents.md agents.override.md gemini.md opencode.json

    .envrc .envrc.* .env .env.* .direnv mise mise.toml mise.*.toml .mise .mise.toml .mise.*.toml mise-tasks
    .mise-tasks .tool-versions .cargo rust-toolchain rust-toolchain.toml .npmrc .yarnrc .yarnrc.yml .pnpmfile.cjs

    .vscode *.code-workspace .idea .zed .helix .devcontainer .devcontainer.json .nvim.lua .nvimrc .exrc .lazy.lua
    .dir-locals.el

    .github .gitlab .gitlab-ci.yml .gitea .forgejo .circleci .buildkite .ci .travis.yml .drone.yml .woodpecker*
    jenkinsfile azure-pipelines.yml bitbucket-pipelines.yml

    .gitmodules .gitattributes .githooks .husky .pre-commit-config.yaml lefthook.* .lefthook*
";

pub fn runs_on_host(path: &Path) -> bool {
    path.iter().map(|part| part.to_string_lossy().to_lowercase()).any(|part| {
        NAMES.split_whitespace().any(|name| match name.split_once('*') {
            Some((start, end)) => part.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
            None => part == name,
        })
    })
}
