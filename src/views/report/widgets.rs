//! Small pieces of markup that all sections of the page share.

use std::fmt::Display;

use ledger_schema::{KeyId, Time, body::Verdict};
use maud::{Markup, html};

use crate::{store::ledger::Keyring, views::tone::Tone};

pub fn table(headings: &[&str], rows: Markup) -> Markup {
    html! {
        div.scroll {
            table {
                thead {
                    tr { @for heading in headings { th scope="col" { (heading) } } }
                }
                tbody { (rows) }
            }
        }
    }
}

/// Shows the start of a digest, and all of it when it is pointed at.
pub fn digest(digest: impl Display) -> Markup {
    html! { code title=(digest) { (format!("{digest:.12}")) } }
}

/// Shows the name of a key's holder, and the key's id.
pub fn signer(key: KeyId, keyring: &Keyring) -> Markup {
    let name = keyring.member(key).map(|member| member.name).unwrap_or_default();
    html! { (name) " " (digest(key)) }
}

/// Returns a time to the second, such as `2026-01-02 03:04:05`.
pub fn moment(time: Time) -> String {
    format!("{:.19}", time.to_string()).replace('T', " ")
}

/// Returns the CSS class that gives something the colour of its tone.
pub fn tone_class(tone: Tone) -> &'static str {
    match tone {
        Tone::Good => "good",
        Tone::Neutral => "neutral",
        Tone::Doubtful => "doubtful",
        Tone::Bad => "bad",
    }
}

/// Returns the CSS class of a verdict. `None` stands for a stage that nobody has replayed.
pub fn verdict_class(verdict: Option<Verdict>) -> &'static str {
    tone_class(verdict.map_or(Tone::Neutral, Tone::of))
}

pub fn verdict_word(verdict: Option<Verdict>) -> String {
    match verdict {
        Some(verdict) => verdict.to_string(),
        None => "not replayed".to_owned(),
    }
}
