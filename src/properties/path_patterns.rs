//! The paths of a credential.

use cordon_policy::config::{PathPattern, PlainPath};
use percent_encoding::percent_decode;

use super::fields;

const FOLDERS: &[&str] = &["/me", "/app", "/@me"];
const PIECES: &[&str] = &[
    "/", "/", "/", "app", "-x", "x", "..", ".", "%2e", "%2E", "%2f", "%5c", "\\", "%25", "2e", ";",
    "%20", "%00", "%3f", "%c0%ae", "@",
];

/// Whichever way a server reads a path that matches `FOLDER/*`, it stays beneath that folder.
/// Returns whether it matched.
pub fn path_patterns(input: &[u8]) -> bool {
    let [folder, first, second] = fields(input, [FOLDERS, PIECES, PIECES]);
    let Ok(pattern) = format!("{folder}/*").parse::<PathPattern>() else {
        return false;
    };
    let path = format!("{folder}{first}{second}");
    if !PlainPath::new(&path).is_some_and(|path| pattern.matches(&path)) {
        return false;
    }
    // The operator's own text has to mean one thing.
    if !folder
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"/@".contains(&byte))
    {
        return false;
    }
    for decodings in 1..=3 {
        for separators in [&b"/"[..], b"/\\"] {
            let read = as_a_server_reads(&path, decodings, separators);
            assert!(
                read.starts_with(&as_a_server_reads(&folder, 0, b"/")),
                "{path} left {folder}"
            );
        }
    }
    true
}

/// The segments that are left when parameters, padding and steps upwards have been taken out.
fn as_a_server_reads(path: &str, decodings: usize, separators: &[u8]) -> Vec<Vec<u8>> {
    let mut path = path.as_bytes().to_vec();
    for _ in 0..decodings {
        path = percent_decode(&path).collect();
    }
    let mut segments = Vec::new();
    for segment in path.split(|byte| separators.contains(byte)) {
        let name = segment.split(|byte| b";?#\0".contains(byte)).next();
        match name.unwrap_or_default().trim_ascii() {
            b"" | b"." => {}
            b".." => drop(segments.pop()),
            name => segments.push(name.to_vec()),
        }
    }
    segments
}
