//! Finding records by the words in them, in any order and letter case.

/// An SQL condition: `text` has each word of the parameter `words`, which comes from [`patterns`].
pub(super) fn has_all(text: &str, words: &str) -> String {
    format!("NOT EXISTS (SELECT 1 FROM json_each({words}) WHERE NOT {text} GLOB value)")
}

/// SQLite knows the cases of ASCII only, so each letter is spelled in both.
pub(super) fn patterns(words: &str) -> String {
    let either_case = |letter: char| match letter {
        '*' | '?' | '[' => format!("[{letter}]"),
        _ if letter.is_alphabetic() => format!(
            "[{letter}{}{}]",
            letter.to_lowercase(),
            letter.to_uppercase()
        ),
        _ => letter.into(),
    };
    let pattern = |word: &str| {
        format!(
            "*{}*",
            String::from_iter(word.chars().take(1000).map(either_case))
        )
    };
    serde_json::Value::from_iter(words.split_whitespace().map(pattern)).to_string()
}
