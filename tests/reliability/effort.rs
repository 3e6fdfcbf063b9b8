//! How much is tried, and from which seed.

use std::io::Write as _;

use fastrand::Rng;
use rayon::prelude::*;

pub fn is_long() -> bool {
    std::env::var_os("STAGELOG_LONG").is_some()
}

/// Seeded by `STAGELOG_SEED`. A test that fails shows the seed.
pub fn random() -> Rng {
    let seed = std::env::var("STAGELOG_SEED").map_or(1, |seed| seed.parse().expect("the seed is a number"));
    println!("STAGELOG_SEED={seed}");
    Rng::with_seed(seed)
}

/// Tries all cases in the long form, and otherwise `quick` of them. Says how many.
pub fn try_cases<T: Sync>(what: &str, mut cases: Vec<T>, quick: usize, each: impl Fn(&T) + Sync) {
    assert!(!cases.is_empty(), "there is nothing to try");
    random().shuffle(&mut cases);
    cases.truncate(if is_long() { usize::MAX } else { quick });
    // The harness captures what a thread prints for the test that started the thread.
    rayon::ThreadPoolBuilder::new().build().unwrap().install(|| cases.par_iter().for_each(&each));
    report(format_args!("{what}: {}", cases.len()));
}

/// Prints a count of the long form, past the harness's capture.
pub fn report(count: impl std::fmt::Display) {
    if is_long() {
        std::io::stderr().write_all(format!("COUNT {count}\n").as_bytes()).unwrap();
    }
}
