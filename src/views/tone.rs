//! Whether a result is good or bad news. The terminal and the report choose their colours by it.

use ledger_schema::body::Verdict;

/// How a word in a report should strike the reader.
#[derive(Clone, Copy)]
pub enum Tone {
    Good,
    Neutral,
    Doubtful,
    Bad,
}

impl Tone {
    /// Returns the tone of a verdict. It is neutral if not all was rerun for it.
    pub fn of(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Diverged => Self::Bad,
            Verdict::NotReplayable => Self::Doubtful,
            Verdict::SpotChecked | Verdict::Observed => Self::Neutral,
            _ => Self::Good,
        }
    }
}
