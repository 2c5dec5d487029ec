//! Keeps a run from choosing what later runs get.
//!
//! The user's settings and tool folders are often links into a folder of dot files. A run that
//! works there could name any file in the git config, or put a link to it in a folder's place. A
//! later run elsewhere would be given that file.

use std::path::PathBuf;

use cordon_sandbox::plan::Access;

use super::TreeBuilder;
use crate::paths::Resolved;
use crate::planner::context::Purpose;
use crate::planner::guards::{Guard, Guards, Rule};
use crate::planner::user_config::Dotfiles;

impl TreeBuilder<'_> {
    /// Returns the places that are absent, and so can't be covered.
    pub(super) fn guard_sources(
        &mut self,
        dotfiles: &Dotfiles,
        guards: &mut Guards,
    ) -> Vec<PathBuf> {
        let context = self.context;
        let of_file_tool;
        let settings = match context.purpose {
            // Under review, a person sees the change first.
            Purpose::Program if context.view.is_none() => &dotfiles.sources,
            Purpose::WriteFile(_) => {
                of_file_tool =
                    Dotfiles::get(context, &crate::planner::trust::Writable::of(context));
                &of_file_tool.sources
            }
            _ => return Vec::new(),
        };
        let folders = std::mem::take(&mut self.users_folders);
        let settings = settings.iter().map(|setting| (setting, true));
        let mut absent = Vec::new();
        for (source, is_setting) in settings.chain(folders.iter().map(|folder| (folder, false))) {
            source
                .links
                .iter()
                .for_each(|(link, _)| self.layout.pin(link));
            if self.layout.access(&source.path) != Some(Access::Write) {
                continue;
            }
            // A remembered one may have been replaced since.
            let target = Resolved::new(&source.path);
            if target.inode.is_none() {
                absent.push(target.path);
            } else if is_setting && !context.works_in(&target.path) {
                self.layout.protect(&target);
                guards.all.push(Guard {
                    target,
                    rule: Rule::UsersSetting,
                });
            } else if !source.links.is_empty() || context.account().is_dot_path(&source.path) {
                self.layout.pin(&target.path);
            }
        }
        absent
    }
}
