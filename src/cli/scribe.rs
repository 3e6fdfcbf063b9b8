//! Deprecated names for [`OptionalWriter`] and [`CommonOptions::optional_writer`].

use super::CommonOptions;
pub use crate::store::ledger::OptionalWriter as Scribe;
use crate::{
    base::error::Result,
    store::ledger::{Ledger, OptionalWriter},
};

impl CommonOptions {
    #[deprecated = "use `optional_writer`"]
    pub fn scribe<'a>(&self, ledger: Option<&'a Ledger>) -> Result<OptionalWriter<'a>> {
        self.optional_writer(ledger)
    }
}
