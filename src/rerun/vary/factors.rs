//! The things that can be changed about a rerun, and what would pin each.

use super::Locales;
use crate::{
    base::error::Result,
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
    rerun::trial::{Conditions, Trials},
    stage::RunOptions,
};

pub const THREADS: &str = "threads";
pub const PIN_THREADS: &str = "env = { OMP_NUM_THREADS = 1 }, or deterministic = true";
const INSTRUCTIONS: &str = "instruction-set";
const SEED: &str = "hash-seed";
const ZONE: &str = "time-zone";
const LOCALE: &str = "locale";
const UMASK: &str = "umask";
const FOLDER: &str = "folder-path";
const DEVICE: &str = "device";

pub enum Factor {
    /// The stage's spec fixes it.
    Pinned(&'static str),
    /// It cannot be changed here, for this reason.
    Fixed(&'static str, String),
    /// The variants are tried until one has an effect.
    Free { name: &'static str, variants: Vec<Variant>, pin: &'static str },
}

pub struct Variant {
    /// Such as "with TZ=UTC".
    pub words: String,
    pub conditions: Conditions,
    /// A failure shows only that the stage cannot run so.
    pub may_fail: bool,
}

struct Catalogue<'a> {
    trials: &'a Trials<'a>,
    base: &'a Conditions,
}

/// A set of two things has the same order under half of all seeds, so a suspect gets more of them.
pub fn all(
    trials: &Trials<'_>,
    locales: &Locales,
    base: &Conditions,
    seed_is_suspect: bool,
) -> Result<Vec<Factor>> {
    let of = Catalogue { trials, base };
    if !command::is(trials.run.spec()) {
        return Ok(vec![of.threads(), of.folder(), of.arithmetic(trials.job()?.declaration().computes)]);
    }
    let seeds = if seed_is_suspect { 12 } else { 2 };
    Ok(vec![
        of.threads(),
        of.instructions(),
        of.seed(seeds),
        of.zone(),
        of.locale(locales),
        of.umask(),
        of.folder(),
        of.gpu(),
    ])
}

pub fn has_loose_seed(trials: &Trials<'_>) -> bool {
    let (spec, ambient) = (trials.run.spec(), &trials.run.started.environment.variables);
    let seed = spec.variables.get(HASH_SEED).map_or(ambient.get(HASH_SEED), Option::as_ref);
    command::is(spec) && seed.is_none_or(|seed| seed.parse::<u32>().is_err())
}

/// `None` if it has one thread already, or its spec chooses.
pub fn single_threaded(trials: &Trials<'_>, base: &Conditions) -> Option<Conditions> {
    let Factor::Free { variants, .. } = (Catalogue { trials, base }).threads() else { return None };
    variants.into_iter().map(|variant| variant.conditions).find(|conditions| conditions.threads == Some(1))
}

impl Catalogue<'_> {
    fn declares(&self, name: &str) -> bool {
        self.trials.run.spec().variables.get(name).is_some_and(Option::is_some)
    }

    fn ambient(&self, name: &str) -> Option<&str> {
        self.trials.run.started.environment.variables.get(name).map(String::as_str)
    }

    fn is_contained(&self) -> bool {
        command::is(self.trials.run.spec()) && !self.trials.replayer.runs_command_on_host(self.trials.run)
    }

    fn variant(&self, words: impl ToString, change: impl FnOnce(&mut Conditions)) -> Variant {
        let mut conditions = self.base.clone();
        change(&mut conditions);
        Variant { words: words.to_string(), conditions, may_fail: false }
    }

    fn setting(&self, words: impl ToString, mut variables: Pins) -> Variant {
        variables.retain(|name, _| !self.declares(name));
        self.variant(words, |conditions| conditions.variables.extend(variables))
    }

    fn threads(&self) -> Factor {
        if self.declares(THREAD_COUNTS[0]) {
            return Factor::Pinned(THREADS);
        }
        let told = self.ambient(THREAD_COUNTS[0]).and_then(|count| count.parse().ok());
        let recorded = told.unwrap_or(self.trials.run.started.environment.threads as usize).clamp(1, 256);
        let present = self.trials.replayer.threads.or(told).unwrap_or_else(rayon::current_num_threads);
        let counts = [recorded].into_iter().chain([1, 4].into_iter().filter(|&count| count != recorded));
        let variant = |count| {
            // Left alone, MKL starts no more threads than there are cores, and PyTorch follows it.
            let variables = pins::threads(count).into_iter().chain(pins::set([("MKL_DYNAMIC", "FALSE")]));
            let mut variant = self.setting(
                format_args!("with {}", crate::base::text::count(count, "thread")),
                variables.collect(),
            );
            variant.conditions.threads = Some(count);
            variant
        };
        Factor::Free {
            name: THREADS,
            variants: counts.filter(|&count| count != present).map(variant).collect(),
            pin: PIN_THREADS,
        }
    }

    fn instructions(&self) -> Factor {
        let oldest = Instructions::Oldest.pins();
        if oldest.keys().all(|name| self.declares(name)) {
            return Factor::Pinned(INSTRUCTIONS);
        }
        let features = environment::cpu().features;
        let has = |features: &[String], start| features.iter().any(|feature| feature.starts_with(start));
        let mut variants = Vec::from_iter(
            has(&features, "avx512")
                .then(|| self.setting("with no more than AVX2", Instructions::Avx2.pins())),
        );
        // The recorded run may itself have been held back.
        if oldest.keys().any(|name| self.ambient(name).is_some()) {
            variants.push(self.setting(
                "with all vector instructions",
                oldest.keys().map(|name| (name.clone(), None)).collect(),
            ));
        }
        variants.push(self.setting("with the oldest vector instructions", oldest));
        variants.iter_mut().for_each(|variant| variant.may_fail = true);
        Factor::Free { name: INSTRUCTIONS, variants, pin: "deterministic = true" }
    }

    fn seed(&self, count: usize) -> Factor {
        if self.declares(HASH_SEED) && !has_loose_seed(self.trials) {
            return Factor::Pinned(SEED);
        }
        let seeds = (1..)
            .map(|seed: u32| seed.to_string())
            .filter(|seed| Some(seed.as_str()) != self.ambient(HASH_SEED));
        let variant = |seed: String| {
            self.variant(format_args!("with {HASH_SEED}={seed}"), |conditions| {
                conditions.variables.extend(pins::set([(HASH_SEED, seed.as_str())]))
            })
        };
        Factor::Free {
            name: SEED,
            variants: seeds.take(count).map(variant).collect(),
            pin: "sort the set, or env = { PYTHONHASHSEED = 0 }",
        }
    }

    fn zone(&self) -> Factor {
        if self.declares("TZ") {
            return Factor::Pinned(ZONE);
        }
        // Over a day apart, so that any date differs in one. The second forms need no database.
        let zones = [("Pacific/Chatham", "EAST-13:45"), ("Pacific/Pago_Pago", "WEST11")];
        let is_known =
            |name| !self.is_contained() && std::path::Path::new("/usr/share/zoneinfo").join(name).exists();
        let zones = zones.map(|(name, rule)| if is_known(name) { name } else { rule });
        let variants =
            zones.map(|zone| self.setting(format_args!("with TZ={zone}"), pins::set([("TZ", zone)])));
        Factor::Free { name: ZONE, variants: variants.into(), pin: r#"env = { TZ = "UTC" }"# }
    }

    fn locale(&self, locales: &Locales) -> Factor {
        if self.declares("LC_ALL") || self.declares("LANG") {
            return Factor::Pinned(LOCALE);
        }
        if self.is_contained() {
            return Factor::Fixed(LOCALE, "a container has only its image's".to_owned());
        }
        let recorded = ["LC_ALL", "LC_COLLATE", "LANG"].into_iter().find_map(|name| self.ambient(name));
        let Some(others) = locales.unlike(recorded) else {
            return Factor::Fixed(
                LOCALE,
                "this host has none but C, and cannot build one; install `locales`".to_owned(),
            );
        };
        let variant = |(name, folder): (String, Option<String>)| {
            let parts =
                ["LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_NUMERIC", "LC_TIME", "LANGUAGE"];
            let mut variables: Pins = parts.into_iter().map(|part| (part.to_owned(), None)).collect();
            variables.extend(pins::set(
                [("LANG", name.as_str())]
                    .into_iter()
                    .chain(folder.as_deref().map(|folder| ("LOCPATH", folder))),
            ));
            self.setting(format_args!("with LANG={name}"), variables)
        };
        Factor::Free {
            name: LOCALE,
            variants: others.into_iter().map(variant).collect(),
            pin: r#"env = { LC_ALL = "C.UTF-8" }"#,
        }
    }

    fn umask(&self) -> Factor {
        let started = &self.trials.run.started;
        if started.pinned_umask || self.is_contained() {
            return Factor::Pinned(UMASK);
        }
        let other = if started.environment.umask == 0o077 { 0o022 } else { 0o077 };
        let variant = self
            .variant(format_args!("with the umask {other:03o}"), |conditions| conditions.umask = Some(other));
        Factor::Free {
            name: UMASK,
            variants: vec![variant],
            pin: r#"umask = "022", or deterministic = true"#,
        }
    }

    fn folder(&self) -> Factor {
        if self.is_contained() {
            return Factor::Fixed(FOLDER, "a container has the recorded path".to_owned());
        }
        let variant = self.variant("in another folder", |conditions| conditions.elsewhere = true);
        Factor::Free { name: FOLDER, variants: vec![variant], pin: "write relative paths into the output" }
    }

    fn gpu(&self) -> Factor {
        let visible = gpu::visible();
        let reason = match () {
            () if self.declares("CUDA_VISIBLE_DEVICES") => return Factor::Pinned(DEVICE),
            () if visible.is_empty() => "this host has no GPU",
            () if self.is_contained() => "a container has the GPUs that it asked for",
            () => {
                let other = visible.get(1).map(|gpu| (format!("on {}", gpu.card.name), gpu.id.as_str()));
                let choices = other.into_iter().chain([("with no GPU".to_owned(), "")]);
                let variant = |(words, id)| Variant {
                    may_fail: true,
                    ..self.setting(words, pins::set([("CUDA_VISIBLE_DEVICES", id)]))
                };
                return Factor::Free {
                    name: DEVICE,
                    variants: choices.map(variant).collect(),
                    pin: "require = { gpu_model = … }, with the recorded model",
                };
            }
        };
        Factor::Fixed(DEVICE, reason.to_owned())
    }

    /// For a built-in stage.
    fn arithmetic(&self, computes: bool) -> Factor {
        let own = self.trials.replayer.run_options;
        let on = |words, backend, device| {
            let run_options = RunOptions { backend: Some(backend), device: Some(device), ..own.clone() };
            self.variant(words, |conditions| conditions.run_options = Some(run_options))
        };
        if !computes || arithmetic::find_worker().is_err() {
            return Factor::Fixed(
                DEVICE,
                if computes { "the torch worker is not installed" } else { "this kind of stage has but one" }
                    .to_owned(),
            );
        }
        let mut variants = vec![
            on("with native arithmetic", Backend::Native, Device::Cpu),
            on("with torch on the CPU", Backend::Torch, Device::Cpu),
        ];
        variants
            .extend((!gpu::visible().is_empty()).then(|| on("on a GPU", Backend::Torch, Device::Cuda(0))));
        Factor::Free {
            name: DEVICE,
            variants,
            pin: "built-in arithmetic is exact, so this is a fault in stagelog or in the device",
        }
    }
}
