//! Counts the bytes that redaction looks at, so that a test can show it linear without a clock.

#[cfg(any(feature = "testing", fuzzing))]
thread_local!(static EXAMINED: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });

/// Returns `bytes`.
pub fn examined(bytes: usize) -> usize {
    #[cfg(any(feature = "testing", fuzzing))]
    EXAMINED.with(|total| total.update(|total| total + bytes));
    bytes
}

/// By this thread, so far.
#[cfg(any(feature = "testing", fuzzing))]
pub fn bytes_examined() -> usize {
    EXAMINED.get()
}
