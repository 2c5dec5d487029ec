//! The text of a commit or a tag, as git has it signed. Nothing else gets a signature.

use bstr::ByteSlice;

pub struct Object<'a> {
    pub text: &'a [u8],
    /// `commit` or `tag`.
    pub kind: &'static str,
    /// The commit's tree, or what the tag names.
    pub target: &'a [u8],
    /// The committer or tagger, as `Name <address>`.
    pub signer: &'a [u8],
    pub time: i64,
    pub subject: &'a [u8],
}

impl<'a> Object<'a> {
    /// `None` also for one that is signed already.
    pub fn parse(text: &'a [u8]) -> Option<Self> {
        let (header, message) = text.split_once_str("\n\n").filter(|_| !text.contains(&0))?;
        // A line that starts with a space continues the one before.
        let mut lines = header.split_str("\n").peekable();
        let mut take = |name: &str| {
            let line = lines.next_if(|line| {
                line.split_once_str(" ")
                    .is_some_and(|it| it.0 == name.as_bytes())
            })?;
            Some(&line[name.len() + 1..])
        };
        let (kind, target, person) = match take("tree") {
            Some(tree) => {
                while let Some(parent) = take("parent") {
                    is_id(parent).then_some(())?;
                }
                take("author")?;
                let committer = take("committer")?;
                while take("encoding").is_some() {}
                while take("mergetag").is_some() {
                    while take("").is_some() {}
                }
                ("commit", tree, committer)
            }
            None => {
                let object = take("object")?;
                take("type").and_then(|_| take("tag"))?;
                ("tag", object, take("tagger")?)
            }
        };
        (lines.next().is_none() && is_id(target)).then_some(())?;
        let (signer, date) = person.split_at(person.find_byte(b'>')? + 1);
        let [time, _zone] =
            <[_; 2]>::try_from(Vec::from_iter(date.to_str().ok()?.split_whitespace())).ok()?;
        Some(Self {
            text,
            kind,
            target,
            signer,
            time: time.parse().ok()?,
            subject: message.lines().next().unwrap_or_default(),
        })
    }

    /// Git takes letter case in an address as it comes.
    pub fn is_by(&self, identity: &str) -> bool {
        self.signer.eq_ignore_ascii_case(identity.as_bytes())
    }

    /// The text of a commit that has `signature`.
    pub fn with_signature(&self, signature: &[u8]) -> Vec<u8> {
        let (header, message) = self.text.split_once_str("\n\n").unwrap_or_default();
        let name = if self.target.len() == 64 {
            "gpgsig-sha256"
        } else {
            "gpgsig"
        };
        let folded = signature.trim_ascii_end().replace("\n", "\n ");
        [
            header,
            b"\n",
            name.as_bytes(),
            b" ",
            &folded,
            b"\n\n",
            message,
        ]
        .concat()
    }
}

/// The text of a commit as it was before it was signed.
pub fn without_signature(commit: &[u8]) -> Vec<u8> {
    let end = commit.find("\n\n").map_or(commit.len(), |end| end + 1);
    let mut is_in_signature = false;
    let kept = commit[..end].lines_with_terminator().filter(|line| {
        is_in_signature =
            line.starts_with(b"gpgsig") || (is_in_signature && line.starts_with(b" "));
        !is_in_signature
    });
    bstr::concat(kept.chain([&commit[end..]]))
}

fn is_id(text: &[u8]) -> bool {
    matches!(text.len(), 40 | 64) && text.iter().all(u8::is_ascii_hexdigit)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "4b825dc642cb6eb9a060e54bf8d69288fbee4904";
    const ME: &str = "Test <test@example.com> 1 +0000";

    #[test]
    fn only_a_plain_commit_or_tag_with_one_signer_is_taken() {
        let commit = |rest: &str| {
            format!("tree {ID}\nparent {ID}\nauthor {ME}\ncommitter {ME}\n{rest}\nsubject\n")
        };
        let tag = format!("object {ID}\ntype commit\ntag v1\ntagger {ME}\n\nsubject\n");
        for text in [
            commit(""),
            commit("encoding latin1\nmergetag object\n \n more\n"),
            tag,
        ] {
            let object = Object::parse(text.as_bytes()).unwrap();
            assert!(object.is_by("Test <Test@example.com>") && object.subject == b"subject");
        }
        for text in [
            "a letter\n\n".into(),
            format!("certificate version 0.1\npusher {ME}\n\n"),
            commit("committer Other <other@example.com> 1 +0000\n"),
            commit(" Other <other@example.com> 1 +0000\n"),
            commit("gpgsig x\n"),
            commit("").replace("> 1", "> Other <other@example.com> 1"),
            commit("").replace(ID, "x"),
        ] {
            assert!(Object::parse(text.as_bytes()).is_none(), "{text}");
        }
    }

    #[test]
    fn a_signature_is_added_and_taken_off() {
        let text = format!("tree {ID}\nauthor {ME}\ncommitter {ME}\n\ngpgsig in the message\n");
        let signed = Object::parse(text.as_bytes())
            .unwrap()
            .with_signature(b"a\n\nb\n");
        assert!(signed.contains_str("+0000\ngpgsig a\n \n b\n\ngpgsig in"));
        assert_eq!(without_signature(&signed), text.as_bytes());
    }
}
