//! Tells a key from a name in a program that happens to hold a key's prefix, such as
//! `highs_setDoubleOptionValueForTheSolver` or `task-ant-build-configuration-step`.

const VOWELS: &[u8] = b"aeiouyAEIOUY";
/// No key has less than this between two of its dashes.
const SHORTEST_RANDOM_RUN: usize = 16;
/// A shorter text can look like words by chance.
const SHORTEST_NAME: usize = 28;

/// How much of a text is words, as a programmer joins them.
pub struct Words {
    letters_and_digits: usize,
    in_words: usize,
    vowels: usize,
    /// Words that begin with a capital.
    humps: usize,
    longest_run: usize,
}

impl Words {
    pub fn of(text: &[u8]) -> Self {
        let runs = || text.split(|byte| !byte.is_ascii_alphanumeric());
        let goes_on =
            |last: &u8, next: &u8| last.is_ascii_alphabetic() && next.is_ascii_lowercase();
        let words = || {
            let pieces = runs().flat_map(|run| run.chunk_by(goes_on));
            pieces.filter(|piece| can_be_spoken(piece))
        };
        Self {
            letters_and_digits: runs().map(<[u8]>::len).sum(),
            in_words: words().map(<[u8]>::len).sum(),
            vowels: text.iter().filter(|byte| VOWELS.contains(byte)).count(),
            humps: words().filter(|word| word[0].is_ascii_uppercase()).count(),
            longest_run: runs().map(<[u8]>::len).max().unwrap_or(0),
        }
    }

    /// The test after a prefix that stands inside a word, where a key is unlikely.
    pub fn look_random(&self) -> bool {
        self.longest_run >= SHORTEST_RANDOM_RUN && self.percent(self.in_words) < 65
    }

    /// The test after a prefix that begins a word, where a key is likely. It is strict, so that
    /// random letters next to never pass it.
    pub fn make_a_name(&self) -> bool {
        self.letters_and_digits >= SHORTEST_NAME
            && self.percent(self.in_words) >= 93
            && self.percent(self.vowels) >= 30
            && (3..=self.in_words * 2 / 9).contains(&self.humps)
    }

    fn percent(&self, part: usize) -> usize {
        100 * part / self.letters_and_digits.max(1)
    }
}

fn can_be_spoken(piece: &[u8]) -> bool {
    let is_vowel = |letter: &u8| VOWELS.contains(letter);
    let mut sounds = piece.chunk_by(|one, next| is_vowel(one) == is_vowel(next));
    sounds.clone().count() >= 2 && sounds.all(|sound| sound.len() <= 4)
}
