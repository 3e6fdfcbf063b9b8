//! A writer for commands that also work with no ledger, and append their events where there is one.

use ledger_schema::{Body, Draft};

use super::{Ledger, Writer};
use crate::base::{error::Result, notice};

/// Appends events if it has a writer, and otherwise does nothing.
pub struct OptionalWriter<'a>(Option<Writer<'a>>);

impl<'a> From<Writer<'a>> for OptionalWriter<'a> {
    fn from(writer: Writer<'a>) -> Self {
        Self(Some(writer))
    }
}

impl<'a> OptionalWriter<'a> {
    /// Asks `writer` for a writer to `ledger`, if there is one. Someone who only checks results may have no key, or
    /// no right to write. That is said, and stops nothing.
    pub fn new(
        ledger: Option<&'a Ledger>,
        writer: impl FnOnce(&'a Ledger) -> Result<Writer<'a>>,
    ) -> Result<Self> {
        let Some(ledger) = ledger else { return Ok(Self(None)) };
        // A damaged ledger does stop the command. To take the lock finds that out, apart from any trouble with keys.
        ledger.locked(|_| Ok(()))?;
        match writer(ledger) {
            Ok(writer) => Ok(Self(Some(writer))),
            Err(error) => {
                notice::note(format_args!("nothing will be appended: {error}"));
                Ok(Self(None))
            }
        }
    }

    /// Stores the files that an event refers to, and then appends it.
    pub fn append<'e>(
        &self,
        body: impl Into<Body>,
        evidence: impl IntoIterator<Item = &'e [u8]>,
    ) -> Result<()> {
        let Some(writer) = &self.0 else { return Ok(()) };
        writer.ledger().objects().store_all(evidence)?;
        writer.append(vec![Draft::witnessed(&body.into())])?;
        Ok(())
    }
}
