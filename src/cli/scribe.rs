//! For commands that work with no ledger, and append their events where there is one.

use ledger_schema::{Body, Draft};

use super::CommonOptions;
use crate::{
    base::{error::Result, notice},
    store::ledger::{Ledger, Writer},
};

impl CommonOptions {
    pub fn open_if_present(&self) -> Result<Option<Ledger>> {
        self.find_at(&self.ledger_folder(None)?)
    }

    /// A checker may have no key, or no right to write. That is said, and stops nothing.
    pub fn scribe<'a>(&self, ledger: Option<&'a Ledger>) -> Result<Scribe<'a>> {
        ledger.map(|ledger| ledger.locked(|_| Ok(()))).transpose()?;
        let writer = ledger.map(|ledger| self.writer(ledger)).transpose();
        Ok(Scribe(
            writer
                .inspect_err(|why| notice::note(format_args!("nothing will be appended: {why}")))
                .ok()
                .flatten(),
        ))
    }
}

pub struct Scribe<'a>(Option<Writer<'a>>);

impl<'a> From<Writer<'a>> for Scribe<'a> {
    fn from(writer: Writer<'a>) -> Self {
        Self(Some(writer))
    }
}

impl Scribe<'_> {
    /// Stores the files that an event refers to, and appends it.
    pub fn append<'e>(
        &self,
        body: impl Into<Body>,
        evidence: impl IntoIterator<Item = &'e [u8]>,
    ) -> Result<()> {
        let Some(writer) = &self.0 else { return Ok(()) };
        writer.ledger().objects().store_all(evidence)?;
        writer.append(vec![Draft::witnessed(&body.into())]).map(drop)
    }
}
