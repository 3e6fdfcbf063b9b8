//! The order of the experiments.

use super::{
    FoundCause, Locales, Variation, contracts,
    control::{ControlGroup, FactorFinding},
    effect::Effect,
    factors,
    lab::{Lab, Sample},
    noise, packages,
    round::FactorRound,
    undeclared::{self, MissingInputs},
};
use crate::{
    base::error::Result,
    host::{
        environment::{pins, pins::HASH_SEED},
        runners::{
            intercept::{Pretence, SteppedClock},
            trace,
        },
    },
    rerun::{
        mirror::InputTimes,
        trial::{Conditions, PlacedScan},
    },
};

/// A program may wait for ever on a clock that ticks in steps. So an experiment may take this many times as long as
/// the longer of the record and the replay, and a minute more.
const MOST_SLOWDOWN: u64 = 50;
const GRACE_MS: u64 = 60_000;

/// Runs the experiments, and adds to what was `found` before. `replayed` is the sample of the replay itself.
pub fn run(
    lab: &Lab<'_>,
    locales: &Locales,
    replayed: &Sample,
    has_diverged: bool,
    mut found: Variation,
) -> Result<Variation> {
    let mut supplies = Vec::new();
    if has_diverged {
        packages::seek(lab, replayed, &mut found)?;
        let traced = lab.sample(&Conditions { traced: true, ..Conditions::default() })?;
        match undeclared::seek(lab, replayed, &traced)? {
            Some(MissingInputs::Lendable(lendable)) => supplies = lendable,
            Some(MissingInputs::Withheld(cause)) => found.causes.push(*cause),
            None => {}
        }
        if replayed.has_failed() && traced.has_failed() && supplies.is_empty() {
            found.skip("anything", "the rerun fails");
            return Ok(found);
        }
    }

    let HeldSample { conditions, sample, why_no_pretence } = hold_still(lab, supplies, replayed)?;
    if sample.has_failed() {
        let failure = Effect::between(lab.outputs(), replayed, &sample)?;
        if !failure.is_empty() {
            let when = "with the hash seed and the times of the inputs fixed";
            found.causes.push(FoundCause::not_established(lab, when, &failure, "the first one succeeded")?);
        }
        found.skip("anything", "the rerun fails");
        return Ok(found);
    }
    let mut control = choose_control(lab, conditions, sample, &mut found)?;

    let round = FactorRound { locales, replayed, has_diverged, why_no_pretence };
    let known_causes = found.causes.len();
    round.run(&mut control, &mut found)?;
    if let Some((quiet, mut quiet_found)) = run_again_without_race(&round, &control)? {
        // The second round has tried all factors anew, and has seen more.
        quiet_found.causes.splice(0..0, found.causes.drain(..known_causes));
        found = quiet_found;
        control = quiet;
    }
    withdraw_causes_of_noise(&control, &mut found);
    noise::report(&control, &mut found)?;

    if found.causes.is_empty() && !control.effect_of(replayed)?.is_empty() {
        found.leave_open(
            "anything",
            "the experiments agree with each other, but not with the replay's own rerun",
        );
    }
    try_contract_on_record(lab, replayed, &mut found)?;
    Ok(found)
}

/// A sample for which all that changes by itself was held still, as far as that is possible.
struct HeldSample {
    conditions: Conditions,
    sample: Sample,
    /// Why the conditions have no pretence, if they have none.
    why_no_pretence: &'static str,
}

/// Takes a sample with a stepped clock, a fixed hash seed and fixed times of the inputs.
fn hold_still(lab: &Lab<'_>, supplies: Vec<PlacedScan>, replayed: &Sample) -> Result<HeldSample> {
    let run = lab.trials.run;
    let clock = SteppedClock::starting_now();
    let mut conditions = Conditions { supplies, ..Conditions::default() };
    // Python draws a new hash seed for each process, which would hide all else.
    if factors::has_loose_seed(run) {
        conditions.variables.extend(pins::set([(HASH_SEED, "0")]));
    }
    if lab.is_command() {
        // The inputs are as fresh as in any replay, but are too old to be taken for files that the command wrote.
        let first_s = clock.new_files_since_ns / 1_000_000_000 - 1;
        conditions.input_times = Some(InputTimes { first_s, step_s: 0 });
    }

    let why_no_pretence = if !lab.trials.replayer.runs_command_on_host(run) {
        "stagelog cannot reach into a container; try `--on local`"
    } else if trace::check_allowed().is_err() {
        "this host allows no ptrace"
    } else {
        let mut held = conditions.clone();
        held.pretence = Some(Pretence::of(clock));
        held.time_limit_ms =
            Some(replayed.wall_ms.max(run.finished.evidence.wall_ms) * MOST_SLOWDOWN + GRACE_MS);
        let mut sample = lab.sample(&held)?;
        // A stage that fails now and then gets a second chance.
        if sample.has_failed() && !sample.has_timed_out {
            sample = lab.sample(&held)?;
        }
        if !sample.has_failed() {
            return Ok(HeldSample { conditions: held, sample, why_no_pretence: "" });
        }
        "it fails or hangs under a tracer with a clock that ticks in steps"
    };
    let sample = lab.sample(&conditions)?;
    Ok(HeldSample { conditions, sample, why_no_pretence })
}

/// Tests whether the files that `conditions` lend make a difference. Returns a control that has them if they do.
fn choose_control<'a>(
    lab: &'a Lab<'a>,
    conditions: Conditions,
    sample: Sample,
    found: &mut Variation,
) -> Result<ControlGroup<'a>> {
    if conditions.supplies.is_empty() {
        return ControlGroup::around(lab, conditions, sample);
    }
    let as_declared = Conditions { supplies: Vec::new(), ..conditions.clone() };
    let reference = lab.sample(&as_declared)?;
    let mut unlent = ControlGroup::around(lab, as_declared, reference)?;
    match unlent.examine(&conditions, &sample)? {
        FactorFinding::Confirmed(confirmed) => {
            let cause = undeclared::cause(lab, &conditions.supplies, &unlent.reference, &sample);
            found.causes.push(FoundCause { confirming_reruns: Some(confirmed.reruns), ..cause });
            return ControlGroup::around(lab, conditions, sample);
        }
        FactorFinding::NoEffect if unlent.noise.is_empty() => {}
        _ => found
            .leave_open(undeclared::CAUSE, "files were lent to it, but the output also changes by itself"),
    }
    if unlent.reference.has_failed() {
        return ControlGroup::around(lab, conditions, sample);
    }
    Ok(unlent)
}

/// If one thread ends some of the control's noise, tries all factors again with one thread. Returns the control of
/// that round, and what it found.
fn run_again_without_race<'a>(
    round: &FactorRound<'_>,
    control: &ControlGroup<'a>,
) -> Result<Option<(ControlGroup<'a>, Variation)>> {
    if control.unexplained_noise().is_empty() {
        return Ok(None);
    }
    let Some(one_thread) = round.catalogue(control).single_threaded() else { return Ok(None) };
    let Some(noise::ThreadRace { cause, mut quiet }) = noise::find_race(control, one_thread)? else {
        return Ok(None);
    };
    let mut found = Variation { causes: vec![cause], ..Variation::default() };
    quiet.clockwork = Effect::default();
    round.run(&mut quiet, &mut found)?;
    // The many runs of that round may have shown that the noise had only paused.
    if noise::cured_noise(control, &quiet).is_empty() {
        return Ok(None);
    }
    Ok(Some((quiet, found)))
}

/// Takes back each cause whose whole effect was later seen with nothing changed. Its test has passed by chance.
fn withdraw_causes_of_noise(control: &ControlGroup<'_>, found: &mut Variation) {
    let noise = control.unexplained_noise();
    for cause in std::mem::take(&mut found.causes) {
        let is_noise = !cause.effect.is_empty() && cause.effect.beyond(&noise).is_empty();
        if !is_noise {
            found.causes.push(cause);
        } else if cause.is_established() {
            found.leave_open(&cause.sensitivity.cause, "what changed with it also changes by itself");
        }
    }
}

/// Takes back the contract of the only cause that breaks one, unless the replay would pass under it.
fn try_contract_on_record(lab: &Lab<'_>, replayed: &Sample, found: &mut Variation) -> Result<()> {
    let mut breaking: Vec<_> =
        found.causes.iter_mut().filter(|cause| !cause.sensitivity.verdict.passes()).collect();
    if let [cause] = &mut breaking[..]
        && let Some(outputs) = &cause.looser_outputs
        && !contracts::lets_replay_pass(lab, outputs, replayed)?
    {
        cause.suggest(lab, None);
    }
    Ok(())
}
