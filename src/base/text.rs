//! Puts names, counts and times into words that are safe to show.
//!
//! Invariant: a user's names and logs stay text. All that is printed passes through [`clean`], so none of it
//! can move the cursor, retitle the window or reorder a line.

use std::{borrow::Cow, fmt::Display, time::Duration};

/// Whether a terminal would obey this character instead of showing it.
fn is_unsafe(c: char) -> bool {
    let is_control = c.is_control() && c != '\n' && c != '\t';
    let changes_direction = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    is_control || changes_direction
}

/// Replaces each unsafe character with what `spell` gives for it.
fn spell_out(text: &str, spell: impl Fn(char) -> String) -> Cow<'_, str> {
    // This fold has no early exit, which lets the compiler look at many bytes at a time.
    let is_plain_ascii =
        text.bytes().fold(true, |all, byte| all & matches!(byte, b' '..=b'~' | b'\n' | b'\t'));
    if is_plain_ascii || !text.contains(is_unsafe) {
        return Cow::Borrowed(text);
    }
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unsafe(c) {
            safe.push_str(&spell(c));
        } else {
            safe.push(c);
        }
    }
    Cow::Owned(safe)
}

/// Spells out control and direction characters. Newlines and tabs stay.
pub fn clean(text: &str) -> Cow<'_, str> {
    spell_out(text, |c| c.escape_default().to_string())
}

/// Does what [`clean`] does and spells out newlines too, for text that must not start a line of its own.
pub fn one_line(text: impl Display) -> String {
    clean(&text.to_string()).replace('\n', "\\n")
}

/// Writes a value as one line of JSON, and also escapes the unsafe characters that JSON would leave as they are.
pub fn json_line(value: &impl serde::Serialize) -> String {
    let json = serde_json::to_string(value).expect("reports are plain JSON");
    let safe = spell_out(&json, |c| format!("\\u{:04x}", u32::from(c)));
    format!("{safe}\n")
}

/// Leaves out the middle of a text that has more than `most` characters.
pub fn abridged(text: &str, most: usize) -> String {
    let length = text.chars().count();
    if length <= most {
        return text.to_owned();
    }
    let start: String = text.chars().take(most / 2).collect();
    let end: String = text.chars().skip(length - most / 2).collect();
    format!("{start}…{end}")
}

/// Returns the part of a line that lies within `reach_bytes` of the byte `at`, and marks where it was cut.
pub fn excerpt(line: &str, at: usize, reach_bytes: usize) -> String {
    let start = line.floor_char_boundary(at.saturating_sub(reach_bytes));
    let end = line.ceil_char_boundary(at.saturating_add(reach_bytes));
    let before = if start > 0 { "…" } else { "" };
    let after = if end < line.len() { "…" } else { "" };
    format!("{before}{}{after}", &line[start..end])
}

/// Lists the first `most` items and counts the rest, as in `a, b and 3 more`.
pub fn some_of(items: &[impl Display], most: usize) -> String {
    let shown: Vec<String> = items.iter().take(most).map(ToString::to_string).collect();
    let shown = shown.join(", ");
    if items.len() > most { format!("{shown} and {} more", items.len() - most) } else { shown }
}

/// Puts a number before a noun, as in `1 event` or `2 events`.
pub fn count(number: impl TryInto<u64> + Display + Copy, noun: &str) -> String {
    let is_one = matches!(number.try_into(), Ok(1));
    if is_one { format!("{number} {noun}") } else { format!("{number} {noun}s") }
}

/// Shows milliseconds in a unit that suits their size, as in `12 ms`, `3.4 s` or `2h 5m 1s`.
pub fn duration(ms: u64) -> String {
    match ms {
        ..1000 => format!("{ms} ms"),
        1000..60_000 => format!("{:.1} s", ms as f64 / 1000.0),
        _ => humantime::format_duration(Duration::from_secs(ms / 1000)).to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_texts_are_cut_between_characters() {
        assert_eq!(abridged("äöüäöü", 6), "äöüäöü");
        assert_eq!(abridged("äöüxäöü", 4), "äö…öü");
        assert_eq!(excerpt("ääxää", 4, 1), "…äx…");
        assert_eq!(excerpt("short", 5, 80), "short");
    }

    #[test]
    fn escapes_are_spelled_out() {
        assert_eq!(clean("a\x1b]0;x\x07\r\u{9b}\u{202e}é\t\n"), "a\\u{1b}]0;x\\u{7}\\r\\u{9b}\\u{202e}é\t\n");
        assert_eq!(one_line("a\nerror: b"), "a\\nerror: b");
        assert_eq!(json_line(&"\x1b\u{9b}\u{202e}é"), "\"\\u001b\\u009b\\u202eé\"\n");
    }

    #[test]
    fn a_long_list_is_cut_short_and_counted() {
        assert_eq!(some_of(&["a", "b"], 2), "a, b");
        assert_eq!(some_of(&["a", "b", "c", "d"], 2), "a, b and 2 more");
    }

    #[test]
    fn counts_and_times_read_as_people_say_them() {
        assert_eq!([0, 1, 2].map(|number| count(number, "event")), ["0 events", "1 event", "2 events"]);
        assert_eq!([999, 3400, 7_501_900].map(duration), ["999 ms", "3.4 s", "2h 5m 1s"]);
    }
}
