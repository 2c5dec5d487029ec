//! The file tools. Each runs in a sandbox; the checks here only make the refusals clearer.

use std::borrow::Cow;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;

use super::execution::admit_limits;
use super::pipes::Pipes;
use super::site::{Site, absolute};
use super::spares::{Built, Recipe};
use super::{Call, Settings};
use crate::plan::{Access, Command, MountKind, Plan};
use crate::policy::{Flags, Purpose, Resolved};
use crate::redact::MARKER;
use crate::sandbox::{Sandbox, StartError};
use crate::wire::files::{Entry, FileAction, FileOp, Listing, Page, WriteMode};
use crate::wire::text::{KEYWORD, PAGE, abridged};
use crate::wire::{Code, Context, Result};

const TIMEOUT: Duration = Duration::from_secs(60);
/// How much of what is to be written a person is shown.
const SHOWN_BYTES: usize = 4000;

#[derive(Serialize, JsonSchema)]
pub struct FileContent {
    /// Absent for an image, which comes as an image block.
    #[schemars(extend("format" = PAGE))]
    pub content: String,
    /// "base64" if the content is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("format" = KEYWORD))]
    pub encoding: Option<String>,
    /// image/png or image/jpeg.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("format" = KEYWORD))]
    pub media_type: Option<String>,
    /// Absent for a file of more than 256 MiB.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_lines: Option<u64>,
    pub offset: u64,
    pub returned_lines: u64,
    /// Whether more follows. Ask again with offset + returned_lines.
    pub truncated: bool,
    /// True if the line was too long for a page. next_byte_offset leads to the rest of it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub line_cut: bool,
    /// Of the whole file, in bytes. Only with byte_offset, or for a line that is cut.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<u64>,
    /// Likewise, where more follows: the byte_offset of that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_byte_offset: Option<u64>,
    /// True if a secret has been replaced in content.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub redacted: bool,
}

/// A path that a file tool has been given, with the sandbox in which it is to be used.
pub(super) struct Target {
    pub path: PathBuf,
    pub plan: Plan,
}

impl Call {
    /// `action` reads lines or bytes.
    pub async fn read_file(&mut self, path: &str, action: FileAction) -> Result<FileContent> {
        let target = self.target(path, Access::Read, true, String::new).await?;
        let (offset, in_bytes) = if let FileAction::Read { offset, .. } = action { (offset, false) } else { (0, true) };
        let page: Page = self.operate(&target, action).await?;
        let bytes = self.settings.redactor.part(&page.window, page.lines.clone());
        let (redacted, size) = (bytes != page.window[page.lines], (in_bytes || page.line_cut).then_some(page.size));
        let next_byte_offset = size.and(page.truncated.then_some(page.end));
        let (content, encoding) = match String::from_utf8(bytes) {
            Ok(text) => (text, None),
            Err(binary) => (BASE64_STANDARD.encode(binary.as_bytes()), Some("base64".to_owned())),
        };
        let Page { image: media_type, total_lines, returned_lines, truncated, line_cut, .. } = page;
        Ok(FileContent {
            content,
            encoding,
            media_type,
            total_lines,
            offset,
            returned_lines,
            truncated,
            line_cut,
            size,
            next_byte_offset,
            redacted,
        })
    }

    pub async fn list_folder(&mut self, path: &str, offset: usize) -> Result<Listing> {
        let target = self.target(path, Access::Read, true, String::new).await?;
        self.operate(&target, FileAction::List { offset }).await
    }

    pub async fn stat_file(&mut self, path: &str) -> Result<Entry> {
        let target = self.target(path, Access::Read, false, String::new).await?;
        self.operate(&target, FileAction::Stat).await
    }

    /// Returns the path that was written, with links resolved, and notes.
    pub async fn write_file(
        &mut self,
        path: &str,
        content: Vec<u8>,
        mode: WriteMode,
        permissions: Option<u32>,
    ) -> Result<(PathBuf, Vec<String>)> {
        if path.ends_with('/') {
            let error = Code::InvalidArgument.because(format_args!("{path} names a folder"));
            return Err(error.fix("write a file in it, which makes the folder too"));
        }
        let describe = || format!("{mode:?} with: {:?}", abridged(&String::from_utf8_lossy(&content), SHOWN_BYTES));
        let target = self.target(path, Access::Write, true, describe).await?;
        if mode == WriteMode::Overwrite {
            self.spare_secrets(&target, &content).await?;
        }
        let notes = self.notes_on_write(&target.path, &content);
        self.operate::<()>(&target, FileAction::Write { content, mode, permissions }).await?;
        Ok((target.path, notes))
    }

    /// Returns the number of replacements, and notes.
    pub async fn edit_file(&mut self, path: &str, old: String, new: String, all: bool) -> Result<(usize, Vec<String>)> {
        let which = if all { "every" } else { "one" };
        let describe =
            || format!("Replace {which}: {:?}\nWith: {:?}", abridged(&old, SHOWN_BYTES), abridged(&new, SHOWN_BYTES));
        let target = self.target(path, Access::Write, true, describe).await?;
        self.spare_secrets(&target, new.as_bytes()).await?;
        let notes = self.notes_on_write(&target.path, if old.contains(MARKER) { &[] } else { new.as_bytes() });
        Ok((self.operate(&target, FileAction::Edit { old, new, all }).await?, notes))
    }

    fn notes_on_write(&self, path: &Path, content: &[u8]) -> Vec<String> {
        let account = &self.settings.account;
        let root = self.settings.roots.holding(path, account).unwrap_or(Path::new("/"));
        let mut notes = Vec::new();
        if Flags::new(root, account).runs_on_host(path.strip_prefix(root).unwrap_or(path)) {
            notes.push(format!("a program on the host may run or obey {} without being asked", path.display()));
        }
        if memchr::memmem::find(content, MARKER.as_bytes()).is_some() {
            notes.push(format!(
                "what was written holds {MARKER} as plain text. If that stood for a secret, the file lacks the secret; \
             copy such a file with exec"
            ));
        }
        notes
    }

    /// A client that read the file redacted must not write the marker back in a secret's place.
    async fn spare_secrets(&self, target: &Target, content: &[u8]) -> Result<()> {
        if memchr::memmem::find(content, MARKER.as_bytes()).is_none() {
            return Ok(());
        }
        match self.operate::<Vec<u8>>(target, FileAction::Load).await {
            Ok(present) if self.settings.redactor.finds_any(&present) => {
                let path = target.path.display();
                let error = format!(
                    "{path} holds a secret that was shown to you as {MARKER}, and writing that would destroy it"
                );
                Err(Code::Conflict
                    .because(error)
                    .fix("use file_edit, with `old` and `new` that leave the redacted part out"))
            }
            Err(error) if error.code != Code::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    pub(super) async fn target(
        &mut self,
        given: &str,
        access: Access,
        follow: bool,
        describe: impl FnOnce() -> String,
    ) -> Result<Target> {
        let settings = Arc::clone(&self.settings);
        let mut profile = Cow::Borrowed(self.choose_profile(&settings, None)?);
        if !profile.host.is_closed() {
            // A log is a file like any other, so what is hidden from file_read is hidden here.
            let files = settings.profile(settings.config.tool("file_read").profile.as_deref().unwrap_or("files"))?;
            profile.to_mut().files.hide.extend(files.files.hide.iter().cloned());
        }
        let profile = &*profile;
        admit_limits(&self.broker.cgroups, profile, settings.require_limits)?;
        let roots = self.roots()?;
        let given = absolute(&settings, &roots, given)?;
        let mut path = Resolved::new(&given).path;
        if !follow
            && let (Some(parent), Some(name)) = (given.parent(), given.file_name())
            && let unfollowed = Resolved::new(parent).path.join(name)
            && roots.holding(&unfollowed, &settings.account).is_some()
        {
            path = unfollowed;
        }

        let site = Site::of_file(&settings, profile, roots, &path)?;
        if access == Access::Write && profile.demands_review() {
            let error = Code::NotAllowed.because(format_args!("the profile {} writes only under review", profile.name));
            return Err(error.fix("use exec with `review`"));
        }
        let purpose = if access == Access::Write { Purpose::WriteFile(&path) } else { Purpose::ReadFile };
        let plan = site.plan(purpose)?.plan;
        check(&site, &plan, &given, &path, access)?;
        self.confirm(|| format!("Path: {path:?}\n{}", describe())).await?;
        Ok(Target { path, plan })
    }

    pub(super) async fn operate<T: DeserializeOwned>(&self, target: &Target, action: FileAction) -> Result<T> {
        let path = target.path.display();
        let operation = async {
            let _slot = self.broker.file_slots.acquire().await;
            let recipe = Recipe::without_caches(&target.plan);
            let command = Command::File(FileOp::new(&target.path, action));
            let (sandbox, Pipes { stdout: mut output, inside, .. }) = self
                .start_operation(&recipe, &target.plan, command)
                .await
                .map_err(|error| error.explain("the file operation"))?;
            drop(inside);
            let mut answer = Vec::new();
            output.read_to_end(&mut answer).await.cannot("read the file operation's answer")?;
            self.broker.replace(sandbox, Some(recipe));
            postcard::from_bytes(&answer).unwrap_or_else(|_| {
                Err(Code::Unavailable.because(format_args!(
                    "the sandbox was killed while it worked on {path}, perhaps at its memory limit"
                )))
            })
        };
        // Once begun it is not cancelled: a write that is cut short would leave its draft behind.
        tokio::time::timeout(TIMEOUT, operation).await.unwrap_or_else(|_| {
            Err(Code::Unavailable
                .because(format_args!("the work on {path} took more than {TIMEOUT:?}"))
                .fix("use exec"))
        })
    }

    async fn start_operation(
        &self,
        recipe: &Recipe,
        plan: &Plan,
        mut command: Command,
    ) -> Result<(Sandbox, Pipes), StartError> {
        if let Some(Built { sandbox, pipes, .. }) = self.broker.spares.take(recipe).await {
            match sandbox.offer(command, pipes.inside.each_ref().map(AsFd::as_fd)).await? {
                Some(unread) => command = unread,
                None => return Ok((sandbox, pipes)),
            }
        }
        let (sandbox, pipes) = (self.broker.launcher.launch(&plan.limits)?.confine(plan).await?.0, Pipes::new()?);
        sandbox.start(command, pipes.inside.each_ref().map(AsFd::as_fd)).await?;
        Ok((sandbox, pipes))
    }
}

fn check(site: &Site<'_>, plan: &Plan, given: &Path, path: &Path, access: Access) -> Result<()> {
    let Settings { account, .. } = site.settings;
    let in_roots = site.roots.holding(path, account).is_some();
    let (name, profile) = (given.display(), &site.profile.name);
    let is_in_git = path.iter().any(|part| part.eq_ignore_ascii_case(".git"));
    match plan.covering(path).map(|mount| &mount.kind) {
        Some(MountKind::Host(..)) if access == Access::Write && is_in_git => Err(Code::NotAllowed
            .because(format_args!("{name} is under .git, which file tools don't write"))
            .fix("use git, through exec")),
        Some(MountKind::Host(_, granted)) if *granted >= access => Ok(()),
        Some(MountKind::Host(..)) => {
            Err(Code::AccessDenied.because(format_args!("{name} is read-only in the profile {profile}")))
        }
        Some(MountKind::Mask { .. }) if in_roots => {
            Err(Code::AccessDenied.because(format_args!("{name} is hidden from the profile {profile}")))
        }
        // The top of a home folder that is a root. What is there to see, the sandbox shows.
        _ if in_roots && access == Access::Read => Ok(()),
        _ if in_roots => Err(Code::AccessDenied.because(format_args!("the profile {profile} can't write {name}"))),
        _ => Err(site.roots.outside(given)),
    }
}
