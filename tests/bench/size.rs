//! How much work the measures do.

/// `full`, unless `TAILPOST_BENCH_QUICK` is set.
pub fn sized<T>(full: T, quick: T) -> T {
    if std::env::var_os("TAILPOST_BENCH_QUICK").is_some() { quick } else { full }
}

/// How often a long measure is taken.
pub fn runs() -> usize {
    sized(3, 1)
}

/// How often something that takes milliseconds is timed.
pub fn samples() -> usize {
    sized(41, 3)
}
