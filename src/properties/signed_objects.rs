//! What a run asks to have signed.

use bstr::ByteSlice;

use super::{SEPARATOR, spell};
use crate::signing::{Object, without_signature};

const STARTS: &[&str] = &[
    "tree 4b825dc642cb6eb9a060e54bf8d69288fbee4904\nauthor A <a@example.com> 1 +0000\ncommitter A <a@example.com> 1 +0000",
    "object 4b825dc642cb6eb9a060e54bf8d69288fbee4904\ntype commit\ntag v1\ntagger A <a@example.com> 1 +0000",
];
const LINES: &[&str] = &[
    "\ncommitter B <b@example.com> 1 +0000",
    "\ntagger B <b@example.com> 1 +0000",
    "\nencoding x",
    "\nmergetag x",
    "\n ",
    "\ngpgsig x",
    "\n\n",
    "\r",
];

/// What is accepted names one signer, and a commit's signature comes off without a trace. Returns
/// whether it was accepted.
pub fn signed_objects(input: &[u8]) -> bool {
    let mut fields = input.split(|byte| *byte == SEPARATOR);
    let [start, lines, signature] =
        [STARTS, LINES, LINES].map(|words| spell(fields.next().unwrap_or_default(), words));
    let text = [&start[..], &lines, b"\n\nsubject\n"].concat();
    let Some(object) = Object::parse(&text) else {
        return false;
    };
    let header = text.split_str("\n").take_while(|line| !line.is_empty());
    let signers = header.filter_map(|line| {
        line.strip_prefix(b"committer ")
            .or(line.strip_prefix(b"tagger "))
    });
    let [signer] = <[_; 1]>::try_from(Vec::from_iter(signers)).unwrap();
    assert!(signer.starts_with(object.signer));
    if object.kind == "commit" {
        let signed = object.with_signature(&signature);
        assert!(Object::parse(&signed).is_none());
        assert_eq!(without_signature(&signed), text);
    }
    true
}
