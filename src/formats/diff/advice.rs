//! What a comparison suggests: the least loosening that would cover it, and whether it looks like a clock's work.

use ledger_schema::body::{Contract, Difference, Tolerance, Verdict};

use super::{Comparison, Terms};

/// Past these, two numbers differ by more than rounding, and a tolerance would only hide that.
const MOST_ULP: f64 = 64.0;
const MOST_RELATIVE: f64 = 1e-3;

/// The keys, as a pipeline file has them, of the strictest terms that hold. `None` if `terms` do, or none would.
pub fn loosening(found: &Comparison, terms: Terms<'_>) -> Option<String> {
    if terms.contract.accepts(found.verdict) {
        return None;
    }
    if found.verdict == Verdict::SameContent {
        return Some(r#"compare = "content""#.to_owned());
    }
    if let Some(tolerance) = tolerance(found).filter(|_| !is_clockwork(found)) {
        return Some(format!("compare = {tolerance}"));
    }
    // To set a result aside would be no cure.
    let pointers = found
        .pointers
        .as_ref()
        .filter(|_| gravest(found).all(|found| is_time(found) || is_circumstance(found)))?;
    let pointers: Vec<_> =
        terms.volatile.iter().chain(pointers).map(|pointer| format!("{pointer:?}")).collect();
    let contract = if terms.contract == Contract::Bytes { r#"compare = "content", "# } else { "" };
    Some(format!("{contract}volatile = [{}]", pointers.join(", ")))
}

/// The word of a name that says what its value is: `loss` in `time_steps_loss`, and `created` in `created_at`.
fn last_word(name: &str) -> String {
    let words = name.split(|c: char| !c.is_alphabetic()).map(str::to_lowercase);
    words
        .rev()
        .find(|word| !["", "at", "s", "sec", "us", "ns", "utc", "name"].contains(&word.as_str()))
        .unwrap_or_default()
}

/// A value that says where or by whom a run was made.
fn is_circumstance(difference: &Difference) -> bool {
    let words = ["id", "uuid", "pid", "host", "hostname", "user", "path", "dir", "cwd"];
    let is_path = |text: &String| text.starts_with(['"', '…']) && text.matches('/').count() > 1;
    words.contains(&last_word(&difference.place).as_str()) || difference.values.iter().flatten().any(is_path)
}

fn gravest(found: &Comparison) -> impl Iterator<Item = &Difference> {
    found.differences.iter().filter(|difference| difference.verdict == found.verdict)
}

fn tolerance(found: &Comparison) -> Option<Tolerance> {
    let distance = found.distance().filter(|distance| distance.incomparable == 0 && !found.has_others)?;
    // Integers are counts, ids and labels, which no rounding touches.
    let ulp = distance.max_ulp.filter(|_| !found.numbers.has_integers)?;
    // By way of text, so that it is the very number that the user will type.
    let round_up = |limit: f64| format!("1e{}", (limit * 1.001).log10().ceil()).parse().ok();
    Some(match Tolerance::builder() {
        limits if ulp <= MOST_ULP => limits.ulp((ulp as u32).next_power_of_two()).build(),
        limits if distance.max_relative <= MOST_RELATIVE => {
            limits.rtol(round_up(distance.max_relative)?).build()
        }
        // Sums that nearly cancel are far apart in relative terms.
        limits if distance.max_absolute <= MOST_RELATIVE * found.numbers.scale => {
            limits.atol(round_up(distance.max_absolute)?).build()
        }
        _ => return None,
    })
}

/// Whether the gravest differences all look like times or durations.
pub fn is_clockwork(found: &Comparison) -> bool {
    gravest(found).next().is_some() && gravest(found).all(is_time)
}

fn is_time(difference: &Difference) -> bool {
    const WORDS: [&str; 12] = [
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
    /// From 2001 to 2096, in seconds.
    const EPOCH: std::ops::Range<u64> = 1_000_000_000..4_000_000_000;

    let has_word = |text: &str| {
        text.to_lowercase().split(|c: char| !c.is_alphabetic()).any(|word| WORDS.contains(&word))
    };
    let Some(values) = &difference.values else { return false };
    let has_form = |text: &String| {
        let form: String = text.chars().map(|c| if c.is_ascii_digit() { '0' } else { c }).collect();
        form.contains("00:00:00") || form.contains("0000-00-00")
    };
    // In seconds, or down to nanoseconds.
    let [a, b] = values.each_ref().map(|text| {
        let mut numbers = text
            .split(|c: char| !c.is_ascii_digit() && c != '.')
            .filter_map(|number| number.split('.').next());
        let digits = numbers.find(|digits| matches!(digits.len(), 10 | 13 | 16 | 19))?;
        digits[..10].parse().ok().filter(|seconds| EPOCH.contains(seconds))
    });
    let are_instants = a.zip(b).is_some_and(|(a, b): (u64, u64)| a.abs_diff(b) < 10_000_000);
    has_word(&last_word(&difference.place))
        || are_instants
        || values.iter().all(|text| has_form(text) || has_word(text))
}
