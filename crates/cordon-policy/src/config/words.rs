//! Splits a command line into words as a shell would, and refuses what only a shell could do.

use crate::api::{Code, Result};

pub fn split_words(line: &str) -> Result<Vec<String>> {
    let line = line.trim();
    if let Some(operator) = first_operator(line) {
        let error = Code::InvalidArgument.because(format_args!(
            "system_run uses no shell, so it can't act on {operator:?}"
        ));
        return Err(error.fix("use exec with `script`, or put it in quotes if it is plain text"));
    }
    match shlex::split(line) {
        Some(words) if words.is_empty() => {
            Err(Code::InvalidArgument.because("the command is empty"))
        }
        Some(words) => Ok(words),
        None => Err(Code::InvalidArgument
            .because("the command ends inside a quotation or after a backslash")),
    }
}

/// The first unquoted character that a shell would act on, where passing it on as text would
/// mislead.
fn first_operator(line: &str) -> Option<char> {
    let mut characters = line.chars().peekable();
    let mut quote = None;
    let mut starts_word = true;
    while let Some(character) = characters.next() {
        match (quote, character) {
            (None | Some('"'), '\\') => drop(characters.next()),
            (Some(open), _) if character == open => quote = None,
            (Some(_), _) => {}
            (None, '"' | '\'') => quote = Some(character),
            (None, '|' | '&' | ';' | '<' | '>' | '(' | ')' | '`' | '\n') => return Some(character),
            (None, '$') if characters.peek().is_some_and(|next| !next.is_whitespace()) => {
                return Some(character);
            }
            (None, '#') if starts_word => return Some(character),
            (None, _) => {}
        }
        starts_word = character.is_whitespace();
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_operator_is_text() {
        let words = split_words(r#"grep -e 'a|b' "$(x); \" >" \& end$ a#b"#).unwrap();
        assert_eq!(
            words,
            ["grep", "-e", "a|b", "$(x); \" >", "&", "end$", "a#b"]
        );
    }

    #[test]
    fn an_unquoted_operator_points_to_exec() {
        for line in [
            "a|b", "a && b", "a; b", "a >f", "a <f", "a `b`", "a $(b)", "a $HOME", "a\nb", "a #b",
            r"a '\' ;",
        ] {
            assert!(
                split_words(line).unwrap_err().message.contains("use exec"),
                "{line}"
            );
        }
    }
}
