//! What a comparison suggests: the least loosening that would cover it.
//!
//! Invariant: a value's name is never a reason to set the value aside. `wait_time` may well be a result.

use std::ops::Range;

use ledger_schema::body::{Difference, Tolerance, Verdict};

use super::{FileComparison, Terms};

// Past these limits, two numbers differ by more than rounding, and a tolerance would only hide that.
pub(super) const MOST_ULP: f64 = 64.0;
const MOST_RELATIVE: f64 = 1e-3;

const UNORDERED_KEY: &str = "unordered = true";

/// The forms of a date or a time of day, with 0 for any digit.
const TIME_FORMS: [&str; 5] =
    ["0:00:00", "0000-00-00", "00000000-000000", "00000000_000000", "00000000T000000"];

/// The years from 2001 to 2096, in Unix time.
const PLAUSIBLE_SECONDS: Range<u64> = 1_000_000_000..4_000_000_000;

/// Returns the strictest terms that hold, as a line of a pipeline file. Returns `None` if `terms` already hold,
/// or if no sensible ones would.
pub fn loosening(found: &FileComparison, terms: Terms<'_>) -> Option<String> {
    if terms.contract.accepts(found.verdict) {
        return None;
    }
    if terms.members.is_empty()
        && let Some(key) = one_key(found, terms)
    {
        return Some(key);
    }
    let entries = found.member_entries.as_ref().filter(|entries| !entries.is_empty())?;
    let comment = if terms.members.is_empty() { "" } else { " # put these before its other members" };
    Some(format!("members = [{}]{comment}", entries.join(", ")))
}

/// Returns the entry of `members` that would cover what was `found` in one member, which has `terms`.
pub(super) fn member_entry(name: &str, found: &FileComparison, terms: Terms<'_>) -> Option<String> {
    let new_key = one_key(found, terms)?;
    // The entry takes the place of the member's terms, so it must repeat what those allow already.
    let mut keys = vec![format!("pattern = {}", toml_string(&format!("./{}", globset::escape(name))))];
    if let Some(tolerance) = terms.tolerance()
        && !new_key.starts_with("compare")
    {
        keys.push(format!("compare = {tolerance}"));
    }
    if !terms.volatile.is_empty() && !new_key.starts_with("volatile") {
        keys.push(volatile_key(terms.volatile));
    }
    if terms.unordered {
        keys.push(UNORDERED_KEY.to_owned());
    }
    keys.push(new_key);
    Some(format!("{{ {} }}", keys.join(", ")))
}

/// Returns the one key that would cover all that was `found`, if there is a sensible one.
fn one_key(found: &FileComparison, terms: Terms<'_>) -> Option<String> {
    if found.has_only_reordered_tables() {
        return Some(UNORDERED_KEY.to_owned());
    }
    if found.verdict == Verdict::SameContent {
        return Some(r#"compare = "content""#.to_owned());
    }
    // Two Unix times are close in relative terms, but no rounding has moved them.
    if !found.has_harmless
        && let Some(tolerance) = covering_tolerance(found)
    {
        return Some(format!("compare = {tolerance}"));
    }
    // Only times and paths have pointers here. To set a result aside would be no cure.
    Some(volatile_key(terms.volatile.iter().chain(found.pointers.as_ref()?)))
}

/// Returns the TOML that makes these values volatile. It needs no `compare` beside it, because it implies `content`.
pub fn volatile_key<'a>(pointers: impl IntoIterator<Item = &'a String>) -> String {
    let quoted: Vec<_> = pointers.into_iter().map(|pointer| toml_string(pointer)).collect();
    format!("volatile = [{}]", quoted.join(", "))
}

/// Quotes a text for TOML, on one line.
pub fn toml_string(text: &str) -> String {
    // TOML has the escapes of JSON, and needs one for DEL too.
    serde_json::Value::from(text).to_string().replace('\u{7f}', "\\u007f")
}

/// Returns a tolerance that covers all differences, if rounding could explain them.
pub fn covering_tolerance(found: &FileComparison) -> Option<Tolerance> {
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

/// Whether both values are written as a date or a time of day.
pub fn is_date(difference: &Difference) -> bool {
    let Some(values) = &difference.values else { return false };
    values.iter().all(|value| has_date_or_clock_time(value))
}

fn has_date_or_clock_time(text: &str) -> bool {
    let form: String = text.chars().map(|c| if c.is_ascii_digit() { '0' } else { c }).collect();
    TIME_FORMS.iter().any(|time_form| form.contains(time_form))
}

/// Returns how far apart the values are, if both can be read as Unix times.
pub fn seconds_apart(difference: &Difference) -> Option<u64> {
    let [a, b] = difference.values.as_ref()?;
    Some(unix_seconds(a)?.abs_diff(unix_seconds(b)?))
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
    use ledger_schema::body::Contract;

    use super::*;
    use crate::formats::diff::compare_bytes;

    fn advice(a: &str, b: &str) -> Option<String> {
        loosening(&compare_bytes("a.json", a, b), Terms::new(Contract::Bytes))
    }

    #[test]
    fn packaging_and_times_are_set_aside() {
        assert_eq!(advice("[1]", "[ 1 ]").unwrap(), r#"compare = "content""#);
        assert_eq!(
            advice(r#"[{"created_at": 1700000000.5}]"#, r#"[{"created_at": 1700000002.5}]"#).unwrap(),
            r#"volatile = ["/*/created_at"]"#
        );
    }

    #[test]
    fn no_line_is_suggested_that_would_reach_a_result() {
        assert_eq!(advice(r#"{"log": "12:00:03 loss 0.5"}"#, r#"{"log": "12:00:09 loss 0.6"}"#), None);
        assert_eq!(advice(r#"{"a*": 1700000000, "ab": 1}"#, r#"{"a*": 1700000002, "ab": 1}"#), None);
        assert_eq!(advice("[0.3, 1700000000.5]", "[0.30000000000000004, 1700000002.5]"), None);
        assert!(advice("[1700000000.5]", "[1700000000.5000002]").unwrap().contains("ulp"));
    }

    #[test]
    fn a_time_in_a_list_does_not_take_its_neighbours_along() {
        assert_eq!(advice("[0.91, 1700000000]", "[0.91, 1700000002]").unwrap(), r#"volatile = ["/1"]"#);
    }

    #[test]
    fn any_pointer_is_quoted_so_that_toml_reads_it_back() {
        let pointer = "/a \"b\" \\ 'c'\n\u{7f}\u{200b}é".to_owned();
        let table: toml::Table = volatile_key([&pointer]).parse().unwrap();
        assert_eq!(table["volatile"][0].as_str(), Some(pointer.as_str()));
    }

    #[test]
    fn a_name_is_no_reason_to_set_a_value_aside() {
        assert_eq!(advice(r#"{"wait_time": 0.3}"#, r#"{"wait_time": 0.8}"#), None);
        assert_eq!(advice(r#"{"best_id": 3}"#, r#"{"best_id": 8}"#), None);
    }

    #[test]
    fn a_tolerance_is_offered_only_for_rounding() {
        assert!(advice("[0.3]", "[0.30000000000000004]").unwrap().contains("ulp"));
        assert_eq!(advice("[0.3]", "[0.4]"), None);
        assert_eq!(advice("[100000]", "[100001]"), None);
    }

    #[test]
    fn a_unix_time_may_have_any_unit_but_no_implausible_year() {
        assert_eq!(unix_seconds("at 1700000000.5"), Some(1_700_000_000));
        assert_eq!(unix_seconds("at 1700000060123"), Some(1_700_000_060));
        assert_eq!(unix_seconds("9700000000"), None);
    }
}
