//! Reads install scripts for the links that `update-alternatives` would make, and runs nothing.
//!
//! It follows plain variables and `for` loops, and takes every condition for true.

use std::collections::BTreeMap;
use std::path::PathBuf;

const MAX_READINGS: usize = 256;

/// Each link, with the priority and the target of the best offer.
#[derive(Default)]
pub struct Alternatives(BTreeMap<PathBuf, (i64, PathBuf)>);

/// A loop's variable has several values.
type Variables = BTreeMap<String, Vec<String>>;

impl Alternatives {
    pub fn read(&mut self, script: &str) {
        let mut variables = Variables::new();
        for line in script.replace("\\\n", " ").lines() {
            for words in readings(line, &variables)
                .iter()
                .filter_map(|it| shlex::split(it))
            {
                match &Vec::from_iter(words.iter().map(|it| it.trim_end_matches(';')))[..] {
                    [only] if let Some((name, value)) = only.split_once('=') => {
                        variables.insert(name.into(), vec![value.into()]);
                    }
                    ["for", name, "in", values @ ..] => {
                        let values = values.iter().take_while(|it| **it != "do");
                        variables.insert((*name).into(), values.map(|it| (*it).into()).collect());
                    }
                    words if words.iter().any(|it| it.ends_with("update-alternatives")) => {
                        self.offer(words)
                    }
                    _ => {}
                }
            }
        }
    }

    /// Each link with its target.
    pub fn chosen(self) -> impl Iterator<Item = (PathBuf, PathBuf)> {
        self.0.into_iter().map(|(link, (_, target))| (link, target))
    }

    fn offer(&mut self, command: &[&str]) {
        let priority = command.windows(5).find_map(|words| match words {
            ["--install", _, _, _, priority] => priority.parse().ok(),
            _ => None,
        });
        for words in command.windows(4) {
            if let (["--install" | "--slave", link, _, target], Some(priority)) = (words, priority)
                && !link.contains('$')
                && !target.contains('$')
            {
                let offer = (priority, PathBuf::from(target));
                let best = self.0.entry(link.into()).or_insert_with(|| offer.clone());
                *best = offer.max(best.clone());
            }
        }
    }
}

/// `line` with each choice of values for its variables.
fn readings(line: &str, variables: &Variables) -> Vec<String> {
    let mut lines = vec![line.to_owned()];
    // Backwards, so that `$dirs` comes before `$dir`.
    for (name, values) in variables.iter().rev() {
        let [braced, bare] = [format!("${{{name}}}"), format!("${name}")];
        if lines
            .iter()
            .any(|it| it.contains(&braced) || it.contains(&bare))
        {
            let pairs = lines
                .iter()
                .flat_map(|line| values.iter().map(move |value| (line, value)));
            let filled =
                pairs.map(|(line, value)| line.replace(&braced, value).replace(&bare, value));
            lines = filled
                .filter(|it| it.len() < 1 << 16)
                .take(MAX_READINGS)
                .collect();
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_offer_for_each_link_is_chosen() {
        let mut alternatives = Alternatives::default();
        alternatives.read(
            "update-alternatives --install /a a /a1 10
             # update-alternatives --install /a a /commented 99
             if true; then update-alternatives --quiet --install /a a '/a2' 20 \\
                 --slave /b b /b2; fi
             update-alternatives --install /a a /a3 -5
             update-alternatives --install /$unknown c /c 30
             base=/jvm
             basedir=$base/bin
             tools='jar javac'
             for i in $tools; do
                 update-alternatives --install /$i $i $basedir/${i} 17
             done",
        );
        let wanted = [
            ("/a", "/a2"),
            ("/b", "/b2"),
            ("/jar", "/jvm/bin/jar"),
            ("/javac", "/jvm/bin/javac"),
        ];
        assert_eq!(
            Vec::from_iter(alternatives.chosen()),
            wanted.map(|(link, target)| (link.into(), target.into()))
        );
    }
}
