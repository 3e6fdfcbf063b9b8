//! Says where in a file a difference is, and puts the difference into words.

use std::fmt::Display;

use ledger_schema::body::{Difference, DifferenceKind, Verdict};

use super::pointer;

/// How much of a value a report shows.
const SHOWN_CHARS: usize = 80;

/// Where in a file something is.
#[derive(Clone, Default)]
pub struct DiffPlace {
    /// The member of a folder or an archive, with `!` before each member of a member.
    pub member: String,
    /// The line of a JSON Lines file, from 1.
    pub line: Option<u64>,
    /// The place inside the member, such as a tensor's name, a column or a JSON pointer.
    pub inner: String,
    /// Whether `inner` is a JSON pointer.
    pub is_json: bool,
    /// Whether what differs here is only a time or a folder, so that it may be suggested as volatile.
    pub is_harmless: bool,
    /// Whether a suggested pointer must keep its indices. The cells of a notebook are not alike, as records are.
    pub keeps_indices: bool,
}

impl DiffPlace {
    /// Returns the place of a member of what lies here.
    pub fn member(&self, name: &str) -> Self {
        let mut parts = vec![self.member.as_str(), &self.inner, name];
        parts.retain(|part| !part.is_empty());
        Self { member: parts.join("!"), ..Self::default() }
    }

    /// Returns another place in the same member.
    pub fn at(&self, inner: impl Display) -> Self {
        Self { member: self.member.clone(), inner: inner.to_string(), ..*self }
    }

    /// Returns the place of a field or an item of what lies here.
    pub fn below(&self, key: &str) -> Self {
        if self.is_json {
            self.at(format_args!("{}/{}", self.inner, pointer::pointer_step(key)))
        } else if self.inner.is_empty() {
            self.at(key)
        } else {
            self.at(format_args!("{}/{key}", self.inner))
        }
    }

    pub fn harmless_if(&self, is_harmless: bool) -> Self {
        Self { is_harmless, ..self.clone() }
    }

    /// Returns the place by which a column of the table here can be set aside.
    pub fn harmless_column(&self, name: &str) -> Self {
        Self { is_json: true, is_harmless: true, ..self.at(format_args!("/{}", pointer::pointer_step(name))) }
    }

    /// Describes a difference that lies here. Unless it is one of packaging, it has the verdict `diverged`.
    pub fn difference(&self, kind: DifferenceKind, summary: impl Display) -> Difference {
        let place = match self.line {
            Some(line) => format!("line {line} {}", self.inner).trim_end().to_owned(),
            None => self.inner.clone(),
        };
        let verdict =
            if kind == DifferenceKind::Packaging { Verdict::SameContent } else { Verdict::Diverged };
        Difference::builder()
            .member(&self.member)
            .place(place)
            .kind(kind)
            .verdict(verdict)
            .summary(summary.to_string())
            .build()
    }

    /// Describes a change from the value `a` to the value `b`. The text `lead` goes before them.
    pub fn change(&self, kind: DifferenceKind, lead: &str, a: &str, b: &str) -> Difference {
        let [a, b] = excerpts(a, b);
        let mut difference = self.difference(kind, format_args!("{lead}{a} → {b}"));
        difference.values = Some([a, b]);
        difference
    }
}

/// Cuts long texts to the part where they begin to differ.
fn excerpts(a: &str, b: &str) -> [String; 2] {
    let fits = |text: &str| text.chars().nth(SHOWN_CHARS).is_none();
    if fits(a) && fits(b) {
        return [a.to_owned(), b.to_owned()];
    }
    let common_chars = a.chars().zip(b.chars()).take_while(|(a, b)| a == b).count();
    // Some of what is equal stays, to show where the difference is.
    let skipped_chars = common_chars.saturating_sub(SHOWN_CHARS / 3);
    [excerpt(a, skipped_chars), excerpt(b, skipped_chars)]
}

fn excerpt(text: &str, skipped_chars: usize) -> String {
    let mut shown = String::new();
    if skipped_chars > 0 {
        shown.push('…');
    }
    let mut chars = text.chars().skip(skipped_chars);
    shown.extend(chars.by_ref().take(SHOWN_CHARS));
    if chars.next().is_some() {
        shown.push('…');
    }
    shown
}

/// Cuts a long text to its start.
pub fn shortened(text: &str) -> String {
    console::truncate_str(text, SHOWN_CHARS, "…").into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_values_are_cut_around_their_first_difference() {
        let [a, b] =
            excerpts(&format!("{}a", "x".repeat(100)), &format!("{}{}", "x".repeat(100), "b".repeat(60)));
        assert_eq!(a, format!("…{}a", "x".repeat(26)));
        assert_eq!(b, format!("…{}{}…", "x".repeat(26), "b".repeat(54)));
    }

    #[test]
    fn only_a_json_place_is_spelled_as_a_pointer() {
        let member = DiffPlace::default().member("a.zip").member("b");
        assert_eq!(member.member, "a.zip!b");
        assert_eq!(member.below("x/y").below("0").inner, "x/y/0");
        assert_eq!(DiffPlace { is_json: true, ..member }.below("x/y").inner, "/x~1y");
    }
}
