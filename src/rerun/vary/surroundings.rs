//! The factors that describe what surrounds a command: its files' times and order, its host, user and cores.

use super::{
    factors::{FactorCatalogue, FactorVariant, RerunFactor, thread_counts},
    remedies::{PinSetting, Remedy},
};
use crate::{
    base::text,
    host::{
        environment,
        environment::pins,
        runners::intercept::{ListingOrder, Pretence},
    },
    rerun::mirror::InputTimes,
};

const FILE_TIME: &str = "file-time";
const LISTING_ORDER: &str = "listing-order";
const HOST_NAME: &str = "host-name";
const USER_NAME: &str = "user-name";
pub const CPU_COUNT: &str = "cpu-count";

const OTHER_HOST: &str = "another-host";
const OTHER_USER: &str = "another-user";
/// A time in February 2015, in seconds since 1970.
const LONG_AGO_S: i64 = 1_423_456_789;
/// The kernel's limit on the name of a host.
const LONGEST_HOST_NAME_BYTES: usize = 64;

impl FactorCatalogue<'_> {
    pub fn file_time(&self) -> RerunFactor {
        if self.trials.run.started.inputs.is_empty() && self.base.supplies.is_empty() {
            return RerunFactor::Unchangeable { name: FILE_TIME, reason: "it has no inputs" };
        }
        let is_outside = self.trials.run.started.inputs.iter().any(|input| !input.path.is_inside());
        if self.trials.run.spec().no_store && is_outside {
            let reason = "an input that was not stored is read in place, and keeps its times";
            return RerunFactor::Unchangeable { name: FILE_TIME, reason };
        }
        let mut variants = Vec::new();
        // A zip keeps times in steps of two seconds.
        for (words, step_s) in
            [("with older inputs", 2), ("with older inputs, of which the first is the newest", -2)]
        {
            let mut variant = self.variant(words);
            variant.conditions.input_times = Some(InputTimes { first_s: LONG_AGO_S, step_s });
            variants.push(variant);
        }
        let remedy = Remedy::by_hand("leave the times of files out, as with tar --mtime=@0 and gzip -n")
            .or(vec![PinSetting::source_date()])
            .or_volatile();
        RerunFactor::Free { name: FILE_TIME, variants, remedy }
    }

    pub fn listing_order(&self) -> RerunFactor {
        let mut variants = Vec::new();
        for (words, order) in [
            ("with folders listed from A to Z", ListingOrder::Ascending),
            ("with folders listed from Z to A", ListingOrder::Descending),
        ] {
            variants.push(pretending(self.variant(words), |pretence| pretence.listing_order = Some(order)));
        }
        let remedy = Remedy::by_hand("sort the listing, as with sorted(…), `| sort` or tar --sort=name");
        self.if_pretence_is_possible(LISTING_ORDER, variants, remedy)
    }

    pub fn host_name(&self) -> RerunFactor {
        let recorded = self.trials.run.started.environment.host.as_str();
        let name =
            if recorded != environment::host() && is_host_name(recorded) { recorded } else { OTHER_HOST };
        let variant = FactorVariant { may_fail: true, ..self.variant(format!("on a host named {name}")) };
        let variant = pretending(variant, |pretence| pretence.host_name = Some(name.to_owned()));
        let remedy = Remedy::by_hand("leave the name of the host out").or_volatile();
        self.if_pretence_is_possible(HOST_NAME, vec![variant], remedy)
    }

    pub fn user_name(&self) -> RerunFactor {
        let variables = pins::set([("USER", OTHER_USER), ("LOGNAME", OTHER_USER)]);
        let words = format!("as a user named {OTHER_USER}");
        let variant = FactorVariant { may_fail: true, ..self.variant_with(words, variables) };
        let variant = pretending(variant, |pretence| pretence.user_name = Some(OTHER_USER.to_owned()));
        let remedy = Remedy::by_hand("leave the name of the user out, as with tar --owner=0 --numeric-owner")
            .or(vec![PinSetting::variables(&[("USER", "user"), ("LOGNAME", "user")])])
            .or_volatile();
        self.if_pretence_is_possible(USER_NAME, vec![variant], remedy)
    }

    pub fn cpu_count(&self) -> RerunFactor {
        let recorded = (self.trials.run.started.environment.threads as usize).clamp(1, 256);
        let present = std::thread::available_parallelism().map_or(1, usize::from);
        let mut variants = Vec::new();
        for count in thread_counts(recorded, present) {
            let words = format!("with {}", text::count(count, "core"));
            let variant = FactorVariant { may_fail: true, ..self.variant(words) };
            variants.push(pretending(variant, |pretence| pretence.cores = Some(count)));
        }
        let settings = vec![
            PinSetting::variables(&[("OMP_NUM_THREADS", "1")]),
            PinSetting::variables(&[("PYTHON_CPU_COUNT", "1")]),
        ];
        let remedy = Remedy::by_hand("give the program a fixed number of workers").or(settings);
        self.if_pretence_is_possible(CPU_COUNT, variants, remedy)
    }

    fn if_pretence_is_possible(
        &self,
        name: &'static str,
        variants: Vec<FactorVariant>,
        remedy: Remedy,
    ) -> RerunFactor {
        match self.base.pretence {
            Some(_) => RerunFactor::Free { name, variants, remedy },
            None => RerunFactor::Unchangeable { name, reason: self.why_no_pretence },
        }
    }
}

/// Changes the pretence of a variant, if it has one.
fn pretending(mut variant: FactorVariant, change: impl FnOnce(&mut Pretence)) -> FactorVariant {
    if let Some(pretence) = &mut variant.conditions.pretence {
        change(pretence);
    }
    variant
}

/// Says whether a name, which may come from someone else's ledger, is fit to be given to a command as its host's.
fn is_host_name(name: &str) -> bool {
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    is_plain && (1..=LONGEST_HOST_NAME_BYTES).contains(&name.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recorded_host_name_must_be_short_and_plain() {
        assert!(is_host_name("gpu-07.lab.example"));
        assert!(!is_host_name("") && !is_host_name("a\nb") && !is_host_name(&"a".repeat(65)));
    }
}
