#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    cordon::properties::git_index(input);
});
