//! Tells from two values alone whether they differ only as the times and the folders of two runs do.
//!
//! This only decides what is suggested, and never a verdict. In doubt, a difference is not harmless.

use std::time::{SystemTime, UNIX_EPOCH};

use super::{advice::MOST_ULP, numbers::Tally};

/// The forms of a date with or without a time of day, with 0 for any digit. The longer ones come first.
const TIME_FORMS: [&str; 11] = [
    "0000-00-00T00:00:00",
    "0000-00-00 00:00:00",
    "0000-00-00@00:00:00",
    "0000-00-00_00:00:00",
    "0000-00-00_00-00-00",
    "0000-00-00T00-00-00",
    "00000000-000000",
    "00000000_000000",
    "00000000T000000",
    "00:00:00",
    "0000-00-00",
];
/// This is the year 2001 in Unix time.
const EARLIEST_SECONDS: u64 = 1_000_000_000;
const DAY_SECONDS: u64 = 86_400;
/// Two numbers are taken for the times of two runs if they are closer than this, which is about four months.
const MOST_SECONDS_BETWEEN_RUNS: u64 = 10_000_000;

/// Whether two texts are equal but for their times and for the folders of their absolute paths. A line such as
/// `12:00:03 loss 0.5` has a time, but if its loss has changed too, then to set it aside would hide a result.
pub fn are_harmless(mut a: &str, mut b: &str) -> bool {
    let mut before = ' ';
    while !a.is_empty() || !b.is_empty() {
        let is_in_number = before.is_ascii_digit() || before == '.';
        let starts_word = before.is_whitespace() || "\"'=([:".contains(before);
        let mut lengths = if is_in_number { None } else { leading_times(a, b) };
        if starts_word && lengths.is_none() {
            lengths = leading_folder(a).zip(leading_folder(b));
            // Folders such as `step-100` and `step-900` tell a result.
            let without_digits = |path: &str| path.replace(|c: char| c.is_ascii_digit(), "");
            lengths =
                lengths.filter(|&(left, right)| without_digits(&a[..left]) != without_digits(&b[..right]));
        }
        if let Some((left, right)) = lengths {
            (a, b) = (&a[left..], &b[right..]);
            before = '0';
            continue;
        }
        let Some(next) = a.chars().next().filter(|&next| b.starts_with(next)) else { return false };
        (a, b) = (&a[next.len_utf8()..], &b[next.len_utf8()..]);
        before = next;
    }
    true
}

/// Whether two numbers, whose distance is in `tally`, are Unix times that more than rounding has moved.
pub fn are_moved_times(a: &str, b: &str, tally: &Tally) -> bool {
    are_harmless(a, b) && tally.distance.max_ulp.is_none_or(|steps| steps > MOST_ULP)
}

/// Whether two cells of text are the times of two runs. A column of paths is data, so it does not count.
pub fn are_times(a: &[u8], b: &[u8]) -> bool {
    let (Ok(a), Ok(b)) = (str::from_utf8(a), str::from_utf8(b)) else { return false };
    let Some((left, right)) = leading_times(a, b) else { return false };
    let is_zone = |rest: &str| {
        matches!(rest.trim(), "" | "Z" | "UTC") || rest.starts_with(['+', '-']) && rest.len() <= 6
    };
    is_zone(&a[left..]) && a[left..] == b[right..]
}

/// Returns the lengths of the times with which both texts start.
fn leading_times(a: &str, b: &str) -> Option<(usize, usize)> {
    if !a.starts_with(|c: char| c.is_ascii_digit()) {
        return None;
    }
    if let Some(form) = TIME_FORMS.iter().find(|form| has_form(a, form) && has_form(b, form)) {
        // No run has taken place in a later year than this one.
        let this_year = 1970 + now_seconds() / (DAY_SECONDS * 365);
        let is_past = |text: &str| {
            !form.starts_with("0000") || text[..4].parse().is_ok_and(|year: u64| year <= this_year)
        };
        let end = |text| if form.ends_with(":00") { after_fraction(text, form.len()) } else { form.len() };
        return (is_past(a) && is_past(b)).then(|| (end(a), end(b)));
    }
    let (left_seconds, left) = leading_unix_time(a)?;
    let (right_seconds, right) = leading_unix_time(b)?;
    (left_seconds.abs_diff(right_seconds) < MOST_SECONDS_BETWEEN_RUNS).then_some((left, right))
}

fn has_form(text: &str, form: &str) -> bool {
    let fits = |(byte, wanted): (u8, u8)| if wanted == b'0' { byte.is_ascii_digit() } else { byte == wanted };
    text.len() >= form.len() && text.bytes().zip(form.bytes()).all(fits)
}

fn digits_at(text: &str, start: usize) -> usize {
    text.bytes().skip(start).take_while(u8::is_ascii_digit).count()
}

/// Returns where a number of seconds ends whose whole part ends at `end`. Python's logs have a comma and three digits.
fn after_fraction(text: &str, end: usize) -> usize {
    match (text.as_bytes().get(end), digits_at(text, end + 1)) {
        (Some(b'.'), digits @ 1..) | (Some(b','), digits @ 3) => end + 1 + digits,
        _ => end,
    }
}

/// Returns the seconds and the length of a past Unix time, in seconds or in units down to nanoseconds.
fn leading_unix_time(text: &str) -> Option<(u64, usize)> {
    let digits = digits_at(text, 0);
    if !matches!(digits, 10 | 13 | 16 | 19) {
        return None;
    }
    let seconds = text[..10].parse().ok()?;
    let end = if text[digits..].starts_with('.') { after_fraction(text, digits) } else { digits };
    (EARLIEST_SECONDS..now_seconds() + DAY_SECONDS).contains(&seconds).then_some((seconds, end))
}

fn now_seconds() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

/// Returns the length of the absolute path with which a text starts, without the name of a file at its end. Such a
/// name may hold a result, as `acc_0.91.pt` does.
fn leading_folder(text: &str) -> Option<usize> {
    if !text.starts_with('/') {
        return None;
    }
    let path = text.split(|c: char| c.is_whitespace() || "\"',;:)]\\".contains(c)).next()?;
    let (folder, last) = path.rsplit_once('/')?;
    if folder.is_empty() {
        return None;
    }
    let is_file = last.trim_start_matches('.').contains('.');
    Some(if is_file { folder.len() } else { path.len() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_and_folders_are_harmless() {
        for (a, b) in [
            ("at 12:00:03,120 loss 0.5", "at 12:00:09,007 loss 0.5"),
            ("2024-05-01T12:00:00Z", "2025-06-01T12:00:00.25Z"),
            ("run-20240501-120000x", "run-20240502-130000x"),
            ("1700000000.5", "1700000002"),
            ("1700000000123", "1700000060456"),
            ("wrote /home/a/p/model.pt é", "wrote /tmp/.tmp12/model.pt é"),
            ("cwd=/home/a", "cwd=/tmp/b/c"),
        ] {
            assert!(are_harmless(a, b), "{a} and {b}");
        }
    }

    #[test]
    fn nothing_beside_them_may_change() {
        for (a, b) in [
            ("at 12:00:03 loss 0.5", "at 12:00:09 loss 0.6"),
            ("2024-05-01_0.91", "2024-05-01_0.12"),
            ("2024-05-01 PASS", "2024-05-01 FAIL"),
            ("12:00:03,5", "12:00:03,6"),
            ("2024-05-01", "2931-05-01"),
            ("0:01:02", "0:09:40"),
            ("3500000000.5", "3504000000.0"),
            ("0.1700000000", "0.1700000001"),
            ("train/val/test:800/100/100", "train/val/test:500/400/100"),
            ("/out/run/acc_0.91.pt", "/out/run/acc_0.12.pt"),
            ("/out/step-100/m.pt", "/out/step-900/m.pt"),
            ("/data/a/b has 7 rows", "/data/a/b has 8 rows"),
            ("a", "ab"),
        ] {
            assert!(!are_harmless(a, b), "{a} and {b}");
        }
    }
}
