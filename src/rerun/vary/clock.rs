//! Finds out whether the outputs depend on the time. The control has a clock that ticks in fixed steps, and an
//! experiment has one that is set back and runs fast.

use ledger_schema::body::Verdict;

use super::{
    FoundCause, Variation,
    control::{ControlGroup, FactorFinding},
    effect::{Effect, SpotChange},
    factors::FactorVariant,
    lab::Sample,
    remedies::{PinSetting, Remedy},
    round,
};
use crate::{base::error::Result, formats::diff::advice};

pub const CLOCK: &str = "clock";

/// Every field of a date differs after this shift, the day of the week too. The clock is set back and never forward,
/// so that no program takes the user's files for old ones and clears them away.
const SHIFT_S: u32 = ((401 * 24 + 13) * 60 + 37) * 60 + 11;
/// At this pace, two readings are over a second apart. So even a duration in whole seconds changes.
const FAST_PACE: u32 = 1009;
/// This pace is for a stage whose own timeouts do not bear the fast one.
const GENTLE_PACE: u32 = 31;
/// Two durations that are further apart than this, in relative terms, differ by more than rounding.
const MOST_ROUNDING: f64 = 1e-4;

/// Tries the clock as a factor, and tells the control which spots it changes. The control must have a pretence.
pub fn try_clock(control: &mut ControlGroup<'_>, found: &mut Variation) -> Result<()> {
    if control.is_all_hidden_by(&control.clockless_noise) {
        found.skip(CLOCK, round::HIDDEN_BY_NOISE);
        return Ok(());
    }
    let Some(ClockSample { variant, sample, shortfall }) = first_that_succeeds(control)? else {
        found.skip(CLOCK, "it fails with any other clock");
        return Ok(());
    };

    let finding = control.examine(&variant.conditions, &sample)?;
    let finding = match (finding, examine_jitter(control, &variant, &sample)?) {
        (FactorFinding::Confirmed(mut exact), FactorFinding::Confirmed(jittery)) => {
            exact.effect.extend(&jittery.effect);
            FactorFinding::Confirmed(exact)
        }
        (_, jittery @ FactorFinding::Confirmed(_)) => jittery,
        (finding, _) => finding,
    };
    match (finding, shortfall) {
        (FactorFinding::Confirmed(confirmed), _) => {
            let mut remedy =
                Remedy::by_hand("leave the time out of the output, as with gzip -n and tar --mtime=@0")
                    .or(vec![PinSetting::source_date()]);
            remedy.allows_volatile = changes_only_times(control, &confirmed.effect)?;
            found.causes.push(FoundCause::of_factor(control, CLOCK, &variant, &confirmed, &remedy)?);
            control.clockwork = confirmed.effect;
        }
        (FactorFinding::TooRare(effect), _) => {
            round::report_rare_effect(control, found, CLOCK, &variant, &effect)?;
            control.clockwork = effect;
        }
        (_, Some(reason)) => found.skip(CLOCK, reason),
        (_, None) => found.no_effect.push(CLOCK.to_owned()),
    }
    Ok(())
}

/// A rerun that succeeded with another clock.
struct ClockSample {
    variant: FactorVariant,
    sample: Sample,
    /// What this rerun leaves untried.
    shortfall: Option<&'static str>,
}

/// Changes the clock as much as the stage bears. A certificate may not be valid yet, or a timeout may strike.
fn first_that_succeeds(control: &ControlGroup<'_>) -> Result<Option<ClockSample>> {
    for (is_shifted, pace, shortfall) in [
        (true, FAST_PACE, None),
        (true, GENTLE_PACE, None),
        (true, 1, Some("it fails with a clock that runs fast")),
        (false, GENTLE_PACE, Some("it fails with a clock that is set back")),
    ] {
        let variant = variant(control, is_shifted, pace);
        let sample = control.lab.sample(&variant.conditions)?;
        if !sample.has_failed() {
            return Ok(Some(ClockSample { variant, sample, shortfall }));
        }
    }
    Ok(None)
}

fn variant(control: &ControlGroup<'_>, is_shifted: bool, pace: u32) -> FactorVariant {
    let mut conditions = control.conditions.clone();
    if let Some(pretence) = &mut conditions.pretence {
        pretence.clock.pace = pace;
        if is_shifted {
            pretence.clock.start_ns -= i64::from(SHIFT_S) * 1_000_000_000;
        }
    }
    let words = match (is_shifted, pace) {
        (true, 1) => "with a clock that is set back",
        (true, _) => "with a clock that is set back and runs fast",
        (false, _) => "with a clock that runs fast",
    };
    FactorVariant { words: words.to_owned(), conditions, may_fail: true }
}

/// Tests whether some of the noise is the clock's work too.
///
/// Threads that wait for each other read the clock more often in one run than in another, so a duration may not
/// repeat even in steps. But unlike a random number, it grows with the pace of the clock, and a throughput shrinks.
fn examine_jitter(
    control: &mut ControlGroup<'_>,
    variant: &FactorVariant,
    sample: &Sample,
) -> Result<FactorFinding> {
    let jitter = control.noise.beyond(&control.clockless_noise);
    let suspected =
        control.whole_difference(sample)?.within(&jitter).filtered(|_, change| is_tenfold(change));
    if suspected.is_empty() {
        return Ok(FactorFinding::NoEffect);
    }
    let telling =
        |difference: &Effect| difference.within(&suspected).filtered(|_, change| is_tenfold(change));
    control.test(&variant.conditions, suspected.clone(), telling)
}

/// Says whether a number has kept its sign, and has become at least ten times as large or as small.
fn is_tenfold(change: &SpotChange) -> bool {
    relative_distance(change).is_some_and(|distance| (0.9..=1.0).contains(&distance))
}

fn relative_distance(change: &SpotChange) -> Option<f64> {
    Some(change.difference.as_ref()?.distance?.max_relative)
}

/// Says whether each value in `effect` is a date, a duration or a rate. Any other may be a result, as from a generator
/// that was seeded with the time or a search that stops when its time is up, and must not be hidden.
///
/// If the clock is only set back, a date moves with it. A duration or a rate stays, but follows the clock's pace.
fn changes_only_times(control: &ControlGroup<'_>, effect: &Effect) -> Result<bool> {
    let shifted = control.lab.sample(&variant(control, true, 1).conditions)?;
    if shifted.has_failed() {
        return Ok(false);
    }
    let moved = control.whole_difference(&shifted)?.within(effect).beyond(&control.noise);
    let moved = moved.filtered(|_, change| !is_packaging(change) && !is_rounding(change));
    let are_dates = moved.changes().all(|(_, change)| is_date(change) || has_moved_by_shift(change));
    let unmoved = effect.beyond(&moved);
    let are_durations =
        unmoved.changes().all(|(_, change)| is_packaging(change) || is_tenfold(change) || is_date(change));
    Ok(are_dates && are_durations)
}

fn is_packaging(change: &SpotChange) -> bool {
    change.verdict == Verdict::SameContent
}

fn is_rounding(change: &SpotChange) -> bool {
    relative_distance(change).is_some_and(|distance| distance < MOST_ROUNDING)
}

fn is_date(change: &SpotChange) -> bool {
    change.difference.as_ref().is_some_and(advice::is_date)
}

/// Says whether a value is a Unix time that has moved as far as the clock, give or take its rounding.
fn has_moved_by_shift(change: &SpotChange) -> bool {
    let seconds = change.difference.as_ref().and_then(advice::seconds_apart);
    seconds.is_some_and(|seconds| seconds.abs_diff(SHIFT_S.into()) <= 1)
}
