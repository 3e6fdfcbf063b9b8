//! Makes the commands that hints and notes suggest work as they are pasted.
//!
//! A hint is written as if the ledger were the nearest one. If the user has named another, each command in it that
//! works on a ledger gets `--ledger` before it is shown.

use std::{borrow::Cow, sync::OnceLock};

use crate::{
    audit::verify::error::VerifyError,
    base::error::{Error, Hint as _},
    store::objects::ObjectError,
};

/// How a suggested command starts in a sentence.
const START: &str = "`stagelog ";
/// The commands that hints suggest, and that only read a ledger.
const READING: &[&str] = &[
    "bench history",
    "checkpoint",
    "key list",
    "log",
    "pin",
    "prove",
    "restore",
    "show",
    "snapshot",
    "status",
    "verify",
    "why",
];
/// The commands that hints suggest, and that write to a ledger.
const WRITING: &[&str] = &["gc", "key add", "pack", "push", "repair", "retire", "run", "store"];

/// What the user may do with the ledger that they named.
#[derive(Clone, Copy, PartialEq)]
pub enum LedgerAccess {
    Own,
    /// It is reached through its server.
    Served,
    /// It is an export, or someone else's ledger.
    ReadOnly,
}

struct NamedLedger {
    place: String,
    access: LedgerAccess,
}

static NAMED: OnceLock<NamedLedger> = OnceLock::new();

/// Notes the ledger that this command is about. Only the first call has an effect.
pub fn name_ledger(place: &str, access: LedgerAccess) {
    NAMED.get_or_init(|| NamedLedger { place: place.to_owned(), access });
}

/// Quotes a name so that a shell takes it as one word.
pub fn word(text: &str) -> Cow<'_, str> {
    // Only a NUL cannot be quoted, and neither an argument nor a stage's name can hold one.
    shlex::try_quote(text).unwrap_or(Cow::Borrowed(text))
}

/// Returns a sentence in which each suggested command names the ledger that the user named.
pub fn completed(sentence: &str) -> String {
    let Some(named) = NAMED.get() else { return sentence.to_owned() };
    // The variable is still set when the command is pasted.
    if std::env::var("STAGELOG_LEDGER").is_ok_and(|place| place == named.place) {
        return sentence.to_owned();
    }
    named.complete(sentence)
}

/// Returns the hint of an error, as it is to be shown.
pub fn hint_of(error: &Error) -> Option<String> {
    let access = NAMED.get().map_or(LedgerAccess::Own, |named| named.access);
    let lacks_object = matches!(
        error.fact(),
        Some(
            ObjectError::Missing { .. }
                | ObjectError::Dropped { .. }
                | ObjectError::Damaged { .. }
                | ObjectError::PieceMissing { .. }
        )
    );
    // The usual cures for a lost object write to the ledger.
    if lacks_object && access == LedgerAccess::ReadOnly {
        return VerifyError::NotOursToRepair { source: error.clone() }.hint();
    }
    if lacks_object && access == LedgerAccess::Served {
        return error.hint().map(|hint| format!("on the server's host, {hint}"));
    }
    error.hint().map(|hint| completed(&hint))
}

impl NamedLedger {
    fn complete(&self, sentence: &str) -> String {
        let mut pieces = sentence.split(START);
        let mut completed = pieces.next().unwrap_or_default().to_owned();
        for command in pieces {
            completed.push_str(START);
            let can_write = self.access != LedgerAccess::ReadOnly;
            if is_one_of(command, READING) || (can_write && is_one_of(command, WRITING)) {
                completed.push_str(&format!("--ledger {} ", word(&self.place)));
            }
            completed.push_str(command);
        }
        completed
    }
}

/// Says whether `text` starts with all the words of one of `commands`.
fn is_one_of(text: &str, commands: &[&str]) -> bool {
    commands.iter().any(|command| text.strip_prefix(command).is_some_and(|rest| rest.starts_with([' ', '`'])))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn complete(access: LedgerAccess, sentence: &str) -> String {
        NamedLedger { place: "my site".to_owned(), access }.complete(sentence)
    }

    #[test]
    fn only_a_command_that_can_work_on_the_named_ledger_gets_it() {
        let hint =
            "`stagelog log` shows it; `stagelog repair --objects` mends it; `stagelog key new` makes one";
        assert_eq!(
            complete(LedgerAccess::Own, hint),
            "`stagelog --ledger 'my site' log` shows it; `stagelog --ledger 'my site' repair --objects` mends it; \
             `stagelog key new` makes one"
        );
        assert_eq!(complete(LedgerAccess::ReadOnly, hint).matches("--ledger").count(), 1);
        assert_eq!(complete(LedgerAccess::Own, "`stagelog running`"), "`stagelog running`");
    }
}
