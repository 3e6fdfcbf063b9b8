//! Drives a project through random sequences of what users do, and checks after each step that stagelog has said
//! nothing false and lost nothing.
//!
//! `project.rs` has the project, and works out by itself what a clean run of it gives. `steps.rs` has what can
//! happen to it, and `checks.rs` what must hold. A sequence depends only on its seed, apart from the order in which
//! threads reach the call at which a command is killed.

mod checks;
mod project;
mod steps;
mod tree;

use std::{
    collections::BTreeMap,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use fastrand::Rng;

use self::{project::World, steps::Step};
use crate::effort;

const QUICK_SEQUENCES: u64 = 24;
const LONG_SEQUENCES: u64 = 10_000;
const STEPS_PER_SEQUENCE: std::ops::RangeInclusive<usize> = 3..=9;

/// Commands also wait for clocks and locks, so it pays to have more sequences under way than there are cores.
const SEQUENCES_PER_CORE: usize = 3;

fn number_in(variable: &str) -> Option<u64> {
    Some(std::env::var(variable).ok()?.parse().expect("it is a number"))
}

#[test]
fn random_sequences_keep_every_promise() {
    // Sequence number N has the seed of the first plus N, so any one can be repeated by itself.
    let first_seed = number_in("STAGELOG_SEED").unwrap_or(1);
    let usual = if effort::is_long() { LONG_SEQUENCES } else { QUICK_SEQUENCES };
    let sequences = number_in("STAGELOG_SEQUENCES").unwrap_or(usual);

    let beginnings = [World::new(), World::after_one_run()];
    let next = AtomicU64::new(0);
    let has_failed = AtomicBool::new(false);
    let taken = Mutex::new(BTreeMap::new());
    let work = || {
        loop {
            let number = next.fetch_add(1, Ordering::Relaxed);
            if number >= sequences || has_failed.load(Ordering::Relaxed) {
                break;
            }
            let mut sequence =
                Sequence { seed: first_seed + number, story: Vec::new(), has_failed: &has_failed };
            for step in sequence.play(&beginnings) {
                *taken.lock().unwrap().entry(step).or_insert(0_u64) += 1;
            }
            if (number + 1).is_multiple_of(500) {
                effort::report(format_args!("sequences so far: {}", number + 1));
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..SEQUENCES_PER_CORE * std::thread::available_parallelism().unwrap().get() {
            scope.spawn(work);
        }
    });

    let taken = taken.into_inner().unwrap();
    effort::report(format_args!("sequences: {sequences}, steps: {}, {taken:?}", taken.values().sum::<u64>()));
}

/// One sequence. If it fails, it prints how to repeat it, and what had happened.
struct Sequence<'a> {
    seed: u64,
    story: Vec<String>,
    has_failed: &'a AtomicBool,
}

impl Sequence<'_> {
    fn play(&mut self, beginnings: &[World; 2]) -> Vec<Step> {
        let mut random = Rng::with_seed(self.seed);
        // Most of what can go wrong needs an earlier run.
        let has_run = random.u8(..8) > 0;
        self.story.push(if has_run { "(the pipeline has run once)" } else { "(nothing has run)" }.to_owned());
        let mut world = beginnings[usize::from(has_run)].copy();

        let mut steps = Vec::new();
        for _ in 0..random.usize(STEPS_PER_SEQUENCE) {
            let step = Step::choose(&mut random);
            step.take(&mut world, &mut random, &mut self.story);
            checks::check_all(&mut world, &mut random);
            steps.push(step);
        }
        steps
    }
}

impl Drop for Sequence<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.has_failed.store(true, Ordering::Relaxed);
            println!(
                "STAGELOG_SEED={} STAGELOG_SEQUENCES=1 repeats this:\n{}",
                self.seed,
                self.story.join("\n")
            );
        }
    }
}
