//! Puts measurements and their differences into words for people.

use ledger_schema::body::{Comparison, Estimate};

/// Describes a pair in one line, as in `sort mean: 2 ms → 2.1 ms (4.88%, 3% to 6.76%)`.
pub fn describe(pair: &Comparison) -> String {
    let first = quantity(pair.first.value, &pair.unit);
    let second = quantity(pair.second.value, &pair.unit);
    let difference = percent(pair.relative_difference);
    let interval = match pair.interval {
        Some([low, high]) => format!(", {} to {}", percent(low), percent(high)),
        None => String::new(),
    };
    format!("{} {}: {first} → {second} ({difference}{interval})", pair.key, pair.metric)
}

/// Shows a value with its margin of error, if it has one, as in `2 ms ± 31 µs`.
pub fn with_margin(estimate: &Estimate, unit: &str) -> String {
    let value = quantity(estimate.value, unit);
    match estimate.interval {
        Some([_, high]) => format!("{value} ± {}", quantity(high - estimate.value, unit)),
        None => value,
    }
}

/// Shows a fraction as a percentage, to three digits.
pub fn percent(fraction: f64) -> String {
    format!("{}%", significant(fraction * 100.0, 3))
}

/// Shows a value to four digits, as in `215 ns` or `84.2 inferences/s`. Seconds become the unit that suits them.
pub fn quantity(value: f64, unit: &str) -> String {
    if unit != "s" {
        return with_unit(value, unit);
    }
    match value.abs() {
        1.0.. => with_unit(value, "s"),
        1e-3.. => with_unit(value * 1e3, "ms"),
        1e-6.. => with_unit(value * 1e6, "µs"),
        _ => with_unit(value * 1e9, "ns"),
    }
}

fn with_unit(value: f64, unit: &str) -> String {
    // The unit may be empty.
    format!("{} {unit}", significant(value, 4)).trim_end().to_owned()
}

/// Rounds a value to so many significant digits.
fn significant(value: f64, digits: usize) -> f64 {
    let decimals = digits - 1;
    format!("{value:.decimals$e}").parse().unwrap_or(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seconds_are_scaled_and_other_units_are_not() {
        assert_eq!(quantity(2.15e-7, "s"), "215 ns");
        assert_eq!(quantity(0.0123456, "s"), "12.35 ms");
        assert_eq!(quantity(0.0123456, "MB"), "0.01235 MB");
        assert_eq!(quantity(7.0, ""), "7");
        assert_eq!(percent(0.048_78), "4.88%");
    }
}
