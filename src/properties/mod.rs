//! What must hold for any input to the parts that read untrusted text, or that build the system
//! call filter.
//!
//! Each property takes bytes and panics if it fails. `cargo test` feeds it seeded ones, and
//! `fuzz/run` libFuzzer's.
#![allow(clippy::unwrap_used)]

mod agent_output;
mod command_rules;
mod dns_questions;
mod git_config;
mod git_index;
mod host_rules;
mod merges;
mod path_patterns;
mod proxy_requests;
mod redaction;
mod reftables;
mod screens;
mod seccomp;
mod signed_objects;
mod token_counts;

pub use agent_output::agent_output;
pub use command_rules::command_rules;
pub use dns_questions::dns_questions;
pub use git_config::git_config;
pub use git_index::git_index;
pub use host_rules::host_rules;
pub use merges::merges;
pub use path_patterns::path_patterns;
pub use proxy_requests::proxy_requests;
pub use redaction::redaction;
pub use reftables::reftables;
pub use screens::screens;
pub use seccomp::seccomp;
pub use signed_objects::signed_objects;
pub use token_counts::token_counts;

/// Divides an input into its fields.
const SEPARATOR: u8 = 0xff;

/// Puts a word in the place of most bytes above ASCII, so that random input comes close to making
/// sense.
fn spell(input: &[u8], words: &[&str]) -> Vec<u8> {
    let letters = |byte: &u8| match byte {
        0x80..0xf0 => words[usize::from(byte - 0x80) % words.len()]
            .as_bytes()
            .to_vec(),
        _ => vec![*byte],
    };
    input.iter().flat_map(letters).collect()
}

/// Fields that are missing are empty.
fn fields<const N: usize>(input: &[u8], words: [&[&str]; N]) -> [String; N] {
    let mut fields = input.split(|byte| *byte == SEPARATOR);
    words.map(|words| {
        String::from_utf8_lossy(&spell(fields.next().unwrap_or_default(), words)).into_owned()
    })
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed, TestRunner};

    use super::*;

    /// Tries inputs of `count` fields with up to `length` words each. `property` says whether one
    /// got past the parsers.
    fn check(property: fn(&[u8]) -> bool, cases: u32, count: usize, length: usize) {
        let byte = prop_oneof![20 => 0x80..0xf0_u8, 1 => 0..SEPARATOR];
        let config = Config {
            cases,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        };
        let telling = std::cell::Cell::new(0);
        let outcome = TestRunner::new(config).run(&vec(vec(byte, 0..=length), count), |fields| {
            telling.update(|telling| telling + u32::from(property(&fields.join(&SEPARATOR))));
            Ok(())
        });
        outcome.unwrap();
        assert!(
            telling.get() > cases / 100,
            "only {} inputs told anything",
            telling.get()
        );
    }

    #[test]
    fn host_rules_hold() {
        check(host_rules, 20_000, 3, 3);
    }

    #[test]
    fn command_rules_hold() {
        check(command_rules, 20_000, 1, 8);
    }

    #[test]
    fn proxy_requests_hold() {
        check(proxy_requests, 20_000, 4, 3);
    }

    #[test]
    fn dns_questions_hold() {
        check(dns_questions, 10_000, 3, 3);
    }

    #[test]
    fn path_patterns_hold() {
        check(path_patterns, 20_000, 3, 4);
    }

    #[test]
    fn redaction_holds() {
        check(redaction, 5000, 2, 30);
    }

    #[test]
    fn agent_output_holds() {
        check(agent_output, 2000, 2, 12);
    }

    #[test]
    fn git_config_holds() {
        check(git_config, 10_000, 1, 8);
    }

    #[test]
    fn git_index_holds() {
        check(git_index, 5_000, 3, 2);
    }

    #[test]
    fn reftables_hold() {
        check(reftables, 5_000, 2, 3);
    }

    #[test]
    fn signed_objects_hold() {
        check(signed_objects, 10_000, 3, 2);
    }

    #[test]
    fn merges_hold() {
        check(merges, 5_000, 4, 5);
    }

    #[test]
    fn token_counts_hold() {
        check(token_counts, 5_000, 3, 3);
    }

    #[test]
    fn screens_hold() {
        check(screens, 1_000, 3, 12);
    }

    #[test]
    fn seccomp_holds() {
        check(seccomp, 20_000, 1, 8);
    }
}
