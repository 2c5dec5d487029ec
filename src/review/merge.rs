//! Merges a file that both the host and a view have changed, line by line.

use std::fs::File;
use std::io;
use std::io::Read;

use similar::TextMerge;

use super::View;
use super::diff::MAX_TEXT_BYTES;
use super::journal::Step;
use super::tree::{Node, Tree, digest, is_folder};

impl View {
    /// What to do in the place of `step`, whose path the host has changed. `None` if the two
    /// changes can't both be had.
    pub(super) fn merge(&self, host: &Tree, step: &Step) -> io::Result<Option<Step>> {
        let path = &step.path.0;
        let ours = self.keep(host, path)?;
        let merged = |to| Step {
            path: step.path.clone(),
            from: ours.clone(),
            to,
            is_merged: true,
            removed_attributes: None,
        };
        if ours == step.to && !is_folder(ours.as_ref()) {
            return Ok(Some(merged(ours.clone())));
        }
        // What the run started from is not known.
        if self.manifest.paths[path.as_path()].doubtful {
            return Ok(None);
        }
        let [Some(base), Some(ours), Some(theirs)] = [
            Version::read(&step.from, |name| File::open(self.blob(name)))?,
            Version::read(&ours, |name| File::open(self.blob(name)))?,
            Version::read(&step.to, |_| self.tree("upper")?.file(path))?,
        ] else {
            return Ok(None);
        };
        let Some(Version { mode, text }) = base.merge(&ours, &theirs)? else {
            return Ok(None);
        };
        let content = digest(&*text, &mut self.draft()?)?;
        let file = Node::File { mode, content };
        self.keep_draft(file.digest().unwrap_or_default())?;
        Ok(Some(merged(Some(file))))
    }
}

/// A text file, in any encoding that has ASCII's line feed.
struct Version {
    mode: u32,
    text: Vec<u8>,
}

impl Version {
    /// `None` for anything else, and for a file of which no whole copy is kept.
    fn read(
        node: &Option<Node>,
        open: impl FnOnce(&str) -> io::Result<File>,
    ) -> io::Result<Option<Self>> {
        let Some(node @ Node::File { mode, content }) = node else {
            return Ok(None);
        };
        let Some(Ok(file)) = node.digest().map(open) else {
            return Ok(None);
        };
        let mut text = Vec::new();
        let is_whole = digest(file.take(MAX_TEXT_BYTES as u64), &mut text)? == *content;
        Ok((is_whole && !text.contains(&0)).then_some(Self { mode: *mode, text }))
    }

    fn merge(&self, ours: &Self, theirs: &Self) -> io::Result<Option<Self>> {
        let lines = TextMerge::from_lines(&*self.text, &*ours.text, &*theirs.text);
        if lines.is_conflicted() {
            return Ok(None);
        }
        let mut text = Vec::new();
        lines.to_writer(&mut text)?;
        // Each bit that either has changed.
        let mode = self.mode ^ ((self.mode ^ ours.mode) | (self.mode ^ theirs.mode));
        Ok(Some(Self { mode, text }))
    }
}
