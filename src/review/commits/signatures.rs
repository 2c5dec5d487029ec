//! Signs the commits that are about to land, if git's config asks for that.

use std::collections::HashMap;

use bstr::ByteSlice;
use cordon_policy::planner::PlanContext;
use tokio::task::block_in_place;

use super::git::{Place, lines, text};
use crate::api::{Error, Result};
use crate::signing::{Object, SigningConfig, without_signature};

/// Whether whoever applies may have commits signed.
#[derive(Clone, Copy)]
pub enum Signing<'a> {
    /// The context says where no signing program may lie.
    Allowed(&'a PlanContext),
    /// Not with this profile.
    Refused(&'a str),
}

/// What has come of signing some commits.
#[derive(Default)]
pub struct Signed {
    pub tip: String,
    /// The subject of each that has got a signature.
    pub subjects: Vec<String>,
    pub note: Option<String>,
}

impl Place<'_> {
    /// Those that lead to `tip`, and neither to one of `known` nor to a remote's branch.
    pub(super) async fn sign_all(
        &self,
        tip: String,
        known: impl Iterator<Item = &String>,
        signing: Signing<'_>,
    ) -> Result<Signed> {
        let known = lines("^", known);
        let unsigned = |why: &dyn std::fmt::Display| Signed {
            tip: tip.clone(),
            subjects: Vec::new(),
            note: Some(format!(
                "git's config asks for signatures, but the commits are unsigned; {why}"
            )),
        };
        let config = block_in_place(|| SigningConfig::read(&self.context, Some(&self.git_dir)))?;
        match signing {
            _ if !config.asks_for("commit") => Ok(Signed {
                tip,
                ..Signed::default()
            }),
            Signing::Refused(profile) => Ok(unsigned(&format_args!(
                "the operator's own apply signs them, and so does `sign = true` under [git] in the profile {profile}"
            ))),
            Signing::Allowed(context) => {
                match self.rewrite(&known, &tip, &config, context).await {
                    // The user may have no key but the one that the repository names.
                    Err(error) if !config.is_users_wish() => Ok(unsigned(&error.summary())),
                    other => other.map_err(|error| Error {
                        message: format!("nothing was changed, since {}", error.message),
                        ..error
                    }),
                }
            }
        }
    }

    async fn rewrite(
        &self,
        known: &str,
        tip: &str,
        config: &SigningConfig,
        context: &PlanContext,
    ) -> Result<Signed> {
        let script = r#"git rev-list --reverse --topo-order --ignore-missing "$1" --stdin --not --remotes --"#;
        let commits = text(&self.run(script, &[tip], known.as_bytes()).await?);
        let identity = config.identity().unwrap_or_default();
        let mut copies = HashMap::<String, String>::new();
        let mut signed = Signed::default();
        let mut of_others = 0;
        for id in commits.lines() {
            let original = self.run(r#"git cat-file commit "$1""#, &[id], &[]).await?;
            let bare = without_signature(&original);
            let mut copy = with_parents(&bare, &copies);
            if copy == bare && bare != original {
                continue;
            }
            match Object::parse(&copy).filter(|it| it.is_by(&identity)) {
                Some(object) => {
                    signed.subjects.push(text(object.subject));
                    copy =
                        object.with_signature(&block_in_place(|| config.sign(context, &object))?);
                }
                None => of_others += 1,
            }
            let stored = self
                .run("git hash-object -t commit -w --stdin", &[], &copy)
                .await?;
            copies.insert(id.to_owned(), text(&stored));
        }
        signed.tip = copies.remove(tip).unwrap_or_else(|| tip.to_owned());
        signed.note = (of_others > 0).then(|| {
            format!("{of_others} of the commits are unsigned, since their committer is not the one in the user's own git config")
        });
        Ok(signed)
    }
}

fn with_parents(commit: &[u8], copies: &HashMap<String, String>) -> Vec<u8> {
    let (header, message) = commit.split_at(commit.find("\n\n").unwrap_or(commit.len()));
    let replace = |line: &[u8]| {
        let copy = copies.get(&text(line.strip_prefix(b"parent ")?))?;
        Some(format!("parent {copy}\n").into_bytes())
    };
    let lines = header
        .lines_with_terminator()
        .map(|line| replace(line).unwrap_or_else(|| line.into()));
    bstr::concat(lines.chain([message.to_vec()]))
}
