//! The things that can be changed about a rerun, and what would pin each. `surroundings` has those that describe the
//! host, and `clock` has the clock.

use std::path::Path;

use stagelog_replay::history::Success;

use super::{
    Locales,
    remedies::{PinSetting, Remedy},
};
use crate::{
    base::{error::Result, text},
    host::{
        arithmetic,
        arithmetic::Backend,
        environment,
        environment::{
            gpu,
            gpu::Device,
            pins,
            pins::{HASH_SEED, Instructions, Pins, THREAD_COUNTS},
        },
    },
    kinds::command,
    rerun::trial::{self, Conditions, Trials},
    stage::RunOptions,
};

pub const THREADS: &str = "threads";
pub const INSTRUCTIONS: &str = "instruction-set";
const SEED: &str = "hash-seed";
const ZONE: &str = "time-zone";
const LOCALE: &str = "locale";
const UMASK: &str = "umask";
const FOLDER: &str = "folder-path";
pub const DEVICE: &str = "device";

/// Each of these variables would override `LANG`.
const LOCALE_OVERRIDES: [&str; 7] =
    ["LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_NUMERIC", "LC_TIME", "LANGUAGE"];

/// Something about a rerun that might change its outputs.
pub enum RerunFactor {
    /// The stage's spec fixes the factor.
    Pinned { name: &'static str },
    /// The factor cannot be changed on this host.
    Unchangeable { name: &'static str, reason: &'static str },
    /// The variants are tried until one has an effect.
    Free { name: &'static str, variants: Vec<FactorVariant>, remedy: Remedy },
}

/// One way to change a factor.
pub struct FactorVariant {
    /// The change in words, such as "with TZ=UTC".
    pub words: String,
    pub conditions: Conditions,
    /// Whether a failure shows only that the stage cannot run in this way, and so is no effect.
    pub may_fail: bool,
}

/// Says how the user could take away the effect of threads.
pub fn threads_remedy() -> Remedy {
    let settings =
        vec![PinSetting::variables(&THREAD_COUNTS.map(|name| (name, "1"))), PinSetting::deterministic()];
    Remedy::by_hand("fix the number of threads in the program, or join their results in one order")
        .or(settings)
}

/// Says whether Python would draw a new hash seed each time that the stage runs.
pub fn has_loose_seed(run: &Success) -> bool {
    let seed = match run.spec().variables.get(HASH_SEED) {
        Some(declared) => declared.as_ref(),
        None => run.started.environment.variables.get(HASH_SEED),
    };
    let is_fixed = seed.is_some_and(|seed| seed.parse::<u32>().is_ok());
    command::is(run.spec()) && !is_fixed
}

/// Returns the thread counts to try: the recorded one, then 1 and 4, but never the one that the control has.
pub fn thread_counts(recorded: usize, present: usize) -> Vec<usize> {
    let mut counts = Vec::new();
    for count in [recorded, 1, 4] {
        if count != present && !counts.contains(&count) {
            counts.push(count);
        }
    }
    counts
}

/// Makes each factor of one stage, with variants that differ from `base` in that factor alone.
pub struct FactorCatalogue<'a> {
    pub trials: &'a Trials<'a>,
    pub base: &'a Conditions,
    /// Why `base` has no pretence, if it has none.
    pub why_no_pretence: &'static str,
}

impl FactorCatalogue<'_> {
    /// Returns the factors of the stage other than the clock, in the order in which they are tried.
    pub fn all(&self, locales: &Locales, seed_is_suspect: bool) -> Result<Vec<RerunFactor>> {
        if !command::is(self.trials.run.spec()) {
            let computes = trial::job(self.trials.run)?.declaration().computes;
            return Ok(vec![self.threads(), self.folder(), self.arithmetic(computes)]);
        }
        // A set of two things has the same order under half of all seeds, so a suspect gets more seeds.
        let seeds = if seed_is_suspect { 12 } else { 2 };
        Ok(vec![
            self.threads(),
            self.instructions(),
            self.seed(seeds),
            self.zone(),
            self.locale(locales),
            self.umask(),
            self.folder(),
            self.file_time(),
            self.listing_order(),
            self.host_name(),
            self.user_name(),
            self.cpu_count(),
            self.gpu(),
        ])
    }

    /// Returns the base with one thread on one core, or `None` if the stage's spec chooses the count of threads.
    pub fn single_threaded(&self) -> Option<Conditions> {
        if self.declares(THREAD_COUNTS[0]) {
            return None;
        }
        Some(Conditions { one_core: true, ..self.with_threads(1).conditions })
    }

    /// Says whether the stage's spec gives a variable a value.
    fn declares(&self, name: &str) -> bool {
        matches!(self.trials.run.spec().variables.get(name), Some(Some(_)))
    }

    /// Returns the value that a variable had in the recorded environment.
    fn recorded_variable(&self, name: &str) -> Option<&str> {
        self.trials.run.started.environment.variables.get(name).map(String::as_str)
    }

    fn is_in_container(&self) -> bool {
        command::is(self.trials.run.spec()) && !self.trials.replayer.runs_command_on_host(self.trials.run)
    }

    /// Returns a variant that has the base conditions, for the caller to change.
    pub fn variant(&self, words: impl ToString) -> FactorVariant {
        FactorVariant { words: words.to_string(), conditions: self.base.clone(), may_fail: false }
    }

    /// Returns a variant that sets variables, except those that the stage's spec sets.
    pub fn variant_with(&self, words: impl ToString, mut variables: Pins) -> FactorVariant {
        variables.retain(|name, _| !self.declares(name));
        let mut variant = self.variant(words);
        variant.conditions.variables.extend(variables);
        variant
    }

    fn threads(&self) -> RerunFactor {
        let chief_variable = THREAD_COUNTS[0];
        if self.declares(chief_variable) {
            return RerunFactor::Pinned { name: THREADS };
        }
        let from_variable: Option<usize> =
            self.recorded_variable(chief_variable).and_then(|count| count.parse().ok());
        let recorded_cores = self.trials.run.started.environment.threads as usize;
        let recorded = from_variable.unwrap_or(recorded_cores).clamp(1, 256);
        let present =
            self.trials.replayer.threads.or(from_variable).unwrap_or_else(rayon::current_num_threads);

        let variants =
            thread_counts(recorded, present).into_iter().map(|count| self.with_threads(count)).collect();
        RerunFactor::Free { name: THREADS, variants, remedy: threads_remedy() }
    }

    fn with_threads(&self, count: usize) -> FactorVariant {
        let mut variables = pins::threads(count);
        // Left alone, MKL starts no more threads than there are cores, and PyTorch follows it.
        variables.extend(pins::set([("MKL_DYNAMIC", "FALSE")]));
        let mut variant = self.variant_with(format!("with {}", text::count(count, "thread")), variables);
        variant.conditions.threads = Some(count);
        variant
    }

    fn instructions(&self) -> RerunFactor {
        let oldest = Instructions::Oldest.pins();
        if oldest.keys().all(|name| self.declares(name)) {
            return RerunFactor::Pinned { name: INSTRUCTIONS };
        }
        let mut variants = Vec::new();
        if environment::cpu().features.iter().any(|feature| feature.starts_with("avx512")) {
            let mut avx2 = Instructions::Avx2.pins();
            if let Some(version) = self.trials.run.started.environment.packages.get("numpy") {
                avx2.extend(pins::numpy_avx2(version));
            }
            variants.push(self.variant_with("with no more than AVX2", avx2));
        }
        // The recorded run may itself have been held back.
        if oldest.keys().any(|name| self.recorded_variable(name).is_some()) {
            let unset = oldest.keys().map(|name| (name.clone(), None)).collect();
            variants.push(self.variant_with("with all vector instructions", unset));
        }
        variants.push(self.variant_with("with the oldest vector instructions", oldest));
        for variant in &mut variants {
            variant.may_fail = true;
        }
        let remedy = Remedy::by_hand("hold the program to one set of instructions")
            .or(vec![PinSetting::deterministic()]);
        RerunFactor::Free { name: INSTRUCTIONS, variants, remedy }
    }

    fn seed(&self, count: usize) -> RerunFactor {
        if self.declares(HASH_SEED) && !has_loose_seed(self.trials.run) {
            return RerunFactor::Pinned { name: SEED };
        }
        let recorded = self.recorded_variable(HASH_SEED);
        let other_seeds =
            (1_u32..).map(|seed| seed.to_string()).filter(|seed| Some(seed.as_str()) != recorded);
        let mut variants = Vec::new();
        for seed in other_seeds.take(count) {
            // A spec that declares the seed as `random` does not pin it, so this overrides the spec.
            let mut variant = self.variant(format!("with {HASH_SEED}={seed}"));
            variant.conditions.variables.extend(pins::set([(HASH_SEED, seed.as_str())]));
            variants.push(variant);
        }
        let remedy = Remedy::by_hand("sort the set").or(vec![PinSetting::variables(&[(HASH_SEED, "0")])]);
        RerunFactor::Free { name: SEED, variants, remedy }
    }

    fn zone(&self) -> RerunFactor {
        if self.declares("TZ") {
            return RerunFactor::Pinned { name: ZONE };
        }
        let mut variants = Vec::new();
        // These zones are over a day apart, so any date differs in one of them. A rule needs no database.
        for (name, rule) in [("Pacific/Chatham", "EAST-13:45"), ("Pacific/Pago_Pago", "WEST11")] {
            let is_known = !self.is_in_container() && Path::new("/usr/share/zoneinfo").join(name).exists();
            let zone = if is_known { name } else { rule };
            variants.push(self.variant_with(format!("with TZ={zone}"), pins::set([("TZ", zone)])));
        }
        let remedy = Remedy::by_hand("write times in UTC").or(vec![PinSetting::variables(&[("TZ", "UTC")])]);
        RerunFactor::Free { name: ZONE, variants, remedy }
    }

    fn locale(&self, locales: &Locales) -> RerunFactor {
        if self.declares("LC_ALL") || self.declares("LANG") {
            return RerunFactor::Pinned { name: LOCALE };
        }
        if self.is_in_container() {
            return RerunFactor::Unchangeable { name: LOCALE, reason: "a container has only its image's" };
        }
        let recorded =
            ["LC_ALL", "LC_COLLATE", "LANG"].into_iter().find_map(|name| self.recorded_variable(name));
        let Some(choices) = locales.choices(recorded) else {
            let reason = "this host has none but C, and cannot build one; install `locales`";
            return RerunFactor::Unchangeable { name: LOCALE, reason };
        };
        let mut variants = Vec::new();
        for locale in choices {
            let mut variables: Pins =
                LOCALE_OVERRIDES.into_iter().map(|name| (name.to_owned(), None)).collect();
            variables.insert("LANG".to_owned(), Some(locale.name.clone()));
            if let Some(folder) = locale.folder {
                variables.insert("LOCPATH".to_owned(), Some(folder));
            }
            variants.push(self.variant_with(format!("with LANG={}", locale.name), variables));
        }
        let settings = vec![PinSetting::variables(&[("LC_ALL", "C.UTF-8")])];
        let remedy = Remedy::by_hand("set the locale in the program").or(settings);
        RerunFactor::Free { name: LOCALE, variants, remedy }
    }

    fn umask(&self) -> RerunFactor {
        let started = &self.trials.run.started;
        if started.pinned_umask || self.is_in_container() {
            return RerunFactor::Pinned { name: UMASK };
        }
        let other = if started.environment.umask == 0o077 { 0o022 } else { 0o077 };
        let mut variant = self.variant(format!("with the umask {other:03o}"));
        variant.conditions.umask = Some(other);
        let remedy =
            Remedy::by_hand("set the modes of the files that it writes").or(vec![PinSetting::umask()]);
        RerunFactor::Free { name: UMASK, variants: vec![variant], remedy }
    }

    fn folder(&self) -> RerunFactor {
        if self.is_in_container() {
            return RerunFactor::Unchangeable { name: FOLDER, reason: "a container has the recorded path" };
        }
        let mut variant = self.variant("in another folder");
        variant.conditions.elsewhere = true;
        let remedy = Remedy::by_hand("write relative paths into the output").or_volatile();
        RerunFactor::Free { name: FOLDER, variants: vec![variant], remedy }
    }

    /// Returns the device as a factor of a command.
    fn gpu(&self) -> RerunFactor {
        let visible = gpu::visible();
        if self.trials.run.finished.exact.is_some() && !visible.is_empty() {
            return self.device_of_exact_stage();
        }
        if self.declares("CUDA_VISIBLE_DEVICES") {
            return RerunFactor::Pinned { name: DEVICE };
        }
        if visible.is_empty() {
            return RerunFactor::Unchangeable { name: DEVICE, reason: "this host has no GPU" };
        }
        if self.is_in_container() {
            return RerunFactor::Unchangeable {
                name: DEVICE,
                reason: "a container has the GPUs that it asked for",
            };
        }
        let seeing_only = |words: &str, id: &str| FactorVariant {
            may_fail: true,
            ..self.variant_with(words, pins::set([("CUDA_VISIBLE_DEVICES", id)]))
        };
        let mut variants = Vec::new();
        if let Some(second) = visible.get(1) {
            variants.push(seeing_only(&format!("on {}", second.card.name), &second.id));
        }
        variants.push(seeing_only("with no GPU", ""));
        let remedy = Remedy::by_hand("require = { gpu_model = … }, with the recorded model");
        RerunFactor::Free { name: DEVICE, variants, remedy }
    }

    /// An exact stage may be placed, and then takes no notice of which cards are visible. So it is moved as `--device`
    /// does.
    fn device_of_exact_stage(&self) -> RerunFactor {
        let mut variants = Vec::new();
        for device in [Device::Cpu, Device::Cuda(0)] {
            let own = self.trials.replayer.run_options.clone();
            let mut variant = self.variant(format!("with --device {device}"));
            variant.conditions.run_options = Some(RunOptions { device: Some(device), ..own });
            variant.may_fail = true;
            variants.push(variant);
        }
        let remedy = Remedy::by_hand("keep the device out of the outputs, and compute only with torch");
        RerunFactor::Free { name: DEVICE, variants, remedy }
    }

    /// Returns the device as a factor of a built-in stage. `computes` says whether its kind has a choice of them.
    fn arithmetic(&self, computes: bool) -> RerunFactor {
        if !computes {
            return RerunFactor::Unchangeable { name: DEVICE, reason: "this kind of stage has but one" };
        }
        if arithmetic::find_worker().is_err() {
            return RerunFactor::Unchangeable { name: DEVICE, reason: "the torch worker is not installed" };
        }
        let computing_on = |words: &str, backend, device| {
            let own = self.trials.replayer.run_options.clone();
            let mut variant = self.variant(words);
            variant.conditions.run_options =
                Some(RunOptions { backend: Some(backend), device: Some(device), ..own });
            variant
        };
        let mut variants = vec![
            computing_on("with native arithmetic", Backend::Native, Device::Cpu),
            computing_on("with torch on the CPU", Backend::Torch, Device::Cpu),
        ];
        if !gpu::visible().is_empty() {
            variants.push(computing_on("on a GPU", Backend::Torch, Device::Cuda(0)));
        }
        let remedy =
            Remedy::by_hand("built-in arithmetic is exact, so this is a fault in stagelog or in the device");
        RerunFactor::Free { name: DEVICE, variants, remedy }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rerun::fixtures::success;

    #[test]
    fn the_recorded_thread_count_is_tried_first_and_none_is_tried_twice() {
        assert_eq!(thread_counts(16, 2), [16, 1, 4]);
        assert_eq!(thread_counts(4, 2), [4, 1]);
        assert_eq!(thread_counts(1, 1), [4]);
    }

    #[test]
    fn only_a_number_fixes_the_hash_seed_and_the_spec_has_the_last_word() {
        let mut run = success("train", 1, &[], &[]);
        assert!(has_loose_seed(&run));
        run.started.environment.variables.insert(HASH_SEED.into(), "7".into());
        assert!(!has_loose_seed(&run));
        for declared in [None, Some("random".to_owned())] {
            run.started.spec.variables.insert(HASH_SEED.into(), declared);
            assert!(has_loose_seed(&run));
        }
    }
}
