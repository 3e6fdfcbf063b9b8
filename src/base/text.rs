//! Puts names, counts and times into words that are safe to show.
//!
//! Invariant: a user's names and logs stay text. All that is printed passes through [`clean`], so none of it
//! can move the cursor, retitle the window or reorder a line.

use std::{
    borrow::Cow,
    fmt::{Display, Write as _},
    time::Duration,
};

fn is_unsafe(c: char) -> bool {
    (c.is_control() && c != '\n' && c != '\t')
        || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn spell_out(text: &str, spell: impl Fn(char) -> String) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return text.into();
    }
    text.chars().map(|c| if is_unsafe(c) { spell(c) } else { c.into() }).collect()
}

/// Spells out control and direction characters. Newlines and tabs stay.
pub fn clean(text: &str) -> Cow<'_, str> {
    spell_out(text, |c| c.escape_default().to_string())
}

/// Like [`clean`], for text that must not start a line of its own.
pub fn one_line(text: impl Display) -> String {
    clean(&text.to_string()).replace('\n', "\\n")
}

/// A value as one line of JSON. JSON itself would leave some control characters as they are.
pub fn json_line(value: &impl serde::Serialize) -> String {
    let text = serde_json::to_string(value).expect("reports are plain JSON");
    format!("{}\n", spell_out(&text, |c| format!("\\u{:04x}", u32::from(c))))
}

/// `a, b and 3 more`.
pub fn some_of(items: &[impl Display], most: usize) -> String {
    let mut text = items.iter().take(most).map(ToString::to_string).collect::<Vec<_>>().join(", ");
    if items.len() > most {
        let _ = write!(text, " and {} more", items.len() - most);
    }
    text
}

/// `1 event`, `2 events`.
pub fn count(number: impl TryInto<u64> + Display + Copy, noun: &str) -> String {
    format!("{number} {noun}{}", if matches!(number.try_into(), Ok(1)) { "" } else { "s" })
}

/// `12 ms`, `3.4 s`, `2h 5m 1s`.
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
    fn escapes_are_spelled_out() {
        assert_eq!(clean("a\x1b]0;x\x07\r\u{9b}\u{202e}é\t\n"), "a\\u{1b}]0;x\\u{7}\\r\\u{9b}\\u{202e}é\t\n");
        assert_eq!(one_line("a\nerror: b"), "a\\nerror: b");
        assert_eq!(json_line(&"\x1b\u{9b}\u{202e}é"), "\"\\u001b\\u009b\\u202eé\"\n");
    }
}
