//! What a comparison suggests: the least loosening that would cover it, and whether it looks like a clock's work.

use std::ops::Range;

use ledger_schema::body::{Contract, Difference, Tolerance, Verdict};

use super::{FileComparison, Terms};

// Past these limits, two numbers differ by more than rounding, and a tolerance would only hide that.
const MOST_ULP: f64 = 64.0;
const MOST_RELATIVE: f64 = 1e-3;

const TIME_WORDS: [&str; 12] = [
    "time",
    "timestamp",
    "date",
    "elapsed",
    "duration",
    "seconds",
    "ms",
    "took",
    "started",
    "finished",
    "created",
    "runtime",
];
const CIRCUMSTANCE_WORDS: [&str; 9] = ["id", "uuid", "pid", "host", "hostname", "user", "path", "dir", "cwd"];
/// These may end a name without saying what its value is.
const FILLER_WORDS: [&str; 8] = ["", "at", "s", "sec", "us", "ns", "utc", "name"];

/// The years from 2001 to 2096, in Unix time.
const PLAUSIBLE_SECONDS: Range<u64> = 1_000_000_000..4_000_000_000;
/// Two numbers are taken for the times of two runs if they are closer than this, which is about four months.
const MOST_SECONDS_BETWEEN_RUNS: u64 = 10_000_000;

/// Returns the strictest terms that hold, as the keys of a pipeline file. Returns `None` if `terms` already hold,
/// or if no sensible ones would.
pub fn loosening(found: &FileComparison, terms: Terms<'_>) -> Option<String> {
    if terms.contract.accepts(found.verdict) {
        return None;
    }
    if found.verdict == Verdict::SameContent {
        return Some(r#"compare = "content""#.to_owned());
    }
    if !is_clockwork(found)
        && let Some(tolerance) = covering_tolerance(found)
    {
        return Some(format!("compare = {tolerance}"));
    }
    // Only times and circumstances may be called volatile. To set a result aside would be no cure.
    if !gravest(found).all(|difference| is_time(difference) || is_circumstance(difference)) {
        return None;
    }
    let pointers = terms.volatile.iter().chain(found.pointers.as_ref()?);
    let quoted: Vec<_> = pointers.map(|pointer| format!("{pointer:?}")).collect();
    let contract = if terms.contract == Contract::Bytes { r#"compare = "content", "# } else { "" };
    Some(format!("{contract}volatile = [{}]", quoted.join(", ")))
}

/// Whether the gravest differences all look like times or durations.
pub fn is_clockwork(found: &FileComparison) -> bool {
    gravest(found).next().is_some() && gravest(found).all(is_time)
}

/// Returns the differences that decide the verdict.
fn gravest(found: &FileComparison) -> impl Iterator<Item = &Difference> {
    found.differences.iter().filter(|difference| difference.verdict == found.verdict)
}

/// Returns a tolerance that covers all differences, if rounding could explain them.
fn covering_tolerance(found: &FileComparison) -> Option<Tolerance> {
    let distance = found.distance()?;
    // Integers are counts, ids and labels, which no rounding touches.
    if distance.incomparable > 0 || found.has_non_numeric || found.numbers.has_integers {
        return None;
    }
    let ulp = distance.max_ulp?;
    if ulp <= MOST_ULP {
        return Some(Tolerance::builder().ulp((ulp as u32).next_power_of_two()).build());
    }
    if distance.max_relative <= MOST_RELATIVE {
        return Some(Tolerance::builder().rtol(power_of_ten_above(distance.max_relative)?).build());
    }
    // Sums that nearly cancel are far apart in relative terms.
    if distance.max_absolute <= MOST_RELATIVE * found.numbers.scale {
        return Some(Tolerance::builder().atol(power_of_ten_above(distance.max_absolute)?).build());
    }
    None
}

fn power_of_ten_above(limit: f64) -> Option<f64> {
    let exponent = (limit * 1.001).log10().ceil();
    // It is made by way of text, so that it is the very number that the user will type.
    format!("1e{exponent}").parse().ok()
}

/// Returns the word of a name that says what its value is: `loss` in `time_steps_loss`, and `created` in
/// `created_at`.
fn telling_word(name: &str) -> String {
    let mut words = name.rsplit(|c: char| !c.is_alphabetic()).map(str::to_lowercase);
    words.find(|word| !FILLER_WORDS.contains(&word.as_str())).unwrap_or_default()
}

/// Whether the value that differs says where or by whom a run was made.
fn is_circumstance(difference: &Difference) -> bool {
    CIRCUMSTANCE_WORDS.contains(&telling_word(&difference.place).as_str())
        || difference.values.iter().flatten().any(|value| is_path(value))
}

/// Whether a value, which may be cut to an excerpt, is a string with several slashes.
fn is_path(value: &str) -> bool {
    value.starts_with(['"', '…']) && value.matches('/').count() > 1
}

/// Whether the value that differs is a time or a duration, by its name or by its looks.
fn is_time(difference: &Difference) -> bool {
    let Some(values) = &difference.values else { return false };
    has_time_word(&telling_word(&difference.place))
        || are_unix_times(&values[0], &values[1])
        || values.iter().all(|value| has_date_or_clock_time(value) || has_time_word(value))
}

fn has_time_word(text: &str) -> bool {
    text.to_lowercase().split(|c: char| !c.is_alphabetic()).any(|word| TIME_WORDS.contains(&word))
}

fn has_date_or_clock_time(text: &str) -> bool {
    let form: String = text.chars().map(|c| if c.is_ascii_digit() { '0' } else { c }).collect();
    form.contains("00:00:00") || form.contains("0000-00-00")
}

fn are_unix_times(a: &str, b: &str) -> bool {
    match (unix_seconds(a), unix_seconds(b)) {
        (Some(a), Some(b)) => a.abs_diff(b) < MOST_SECONDS_BETWEEN_RUNS,
        _ => false,
    }
}

/// Reads the first number in `text` that is as long as a Unix time in seconds, or in units down to nanoseconds.
fn unix_seconds(text: &str) -> Option<u64> {
    let numbers = text.split(|c: char| !c.is_ascii_digit() && c != '.');
    let mut whole_parts = numbers.filter_map(|number| number.split('.').next());
    let digits = whole_parts.find(|digits| matches!(digits.len(), 10 | 13 | 16 | 19))?;
    let seconds = digits[..10].parse().ok()?;
    PLAUSIBLE_SECONDS.contains(&seconds).then_some(seconds)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::diff::compare_bytes;

    fn advice(a: &str, b: &str) -> Option<String> {
        loosening(&compare_bytes("a.json", a, b), Terms { contract: Contract::Bytes, volatile: &[] })
    }

    #[test]
    fn packaging_and_times_are_set_aside() {
        assert_eq!(advice("[1]", "[ 1 ]").unwrap(), r#"compare = "content""#);
        assert_eq!(
            advice(r#"[{"created_at": 1}]"#, r#"[{"created_at": 2}]"#).unwrap(),
            r#"compare = "content", volatile = ["/*/created_at"]"#
        );
    }

    #[test]
    fn a_tolerance_is_offered_only_for_rounding() {
        assert!(advice("[0.3]", "[0.30000000000000004]").unwrap().contains("ulp"));
        assert_eq!(advice("[0.3]", "[0.4]"), None);
        assert_eq!(advice("[100000]", "[100001]"), None);
    }

    #[test]
    fn a_unix_time_may_have_any_unit_but_no_implausible_year() {
        assert!(are_unix_times("at 1700000000.5", "at 1700000060123"));
        assert!(!are_unix_times("9700000000", "9700000001"));
    }
}
