//! Opens what an auditor is given: a ledger's folder, or an export on disk or on the web.

use std::path::Path;

use stagelog_replay::Logged;

use crate::{
    audit::{
        export::Export,
        verify::{Audit, AuditState, Checks},
    },
    base::error::{Error, ErrorKind, Fact, Result},
    host::http,
    store::{bucket::Bucket, ledger::Ledger, objects::Objects},
};

/// What an auditor named is not what the audit needs.
#[derive(Debug, thiserror::Error)]
pub enum AuditTargetError {
    #[error("the ledger's place is empty")]
    EmptyPlace,
    /// The place is no export, and cannot be opened as a ledger either.
    #[error("{source}")]
    NoLedger { source: Error },
    #[error("{place} is a ledger, and no export")]
    NotAnExport { place: String },
    /// The note that a user of the library gave as an earlier checkpoint is none.
    #[error("{source}")]
    BadEarlierCheckpoint { source: Error },
}

impl Fact for AuditTargetError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::NoLedger { source } => source.kind(),
            Self::EmptyPlace | Self::NotAnExport { .. } | Self::BadEarlierCheckpoint { .. } => {
                ErrorKind::BadInput
            }
        }
    }
}

pub enum AuditTarget {
    /// The user's own ledger.
    Own(Ledger),
    /// Someone else's ledger. Its sled database is not opened, and nothing in its folder is written.
    Foreign(Ledger),
    Export(Export),
}

impl AuditTarget {
    /// Opens a project, a ledger's folder, or an export's folder, zip file or URL.
    pub fn open(place: &str) -> Result<Self> {
        if place.is_empty() {
            return Err(AuditTargetError::EmptyPlace.into());
        }
        if http::is_url(place) || Bucket::is_named_by(place) || Export::is_at(Path::new(place)) {
            return Ok(Self::Export(Export::open(place)?));
        }
        http::check_has_scheme(place)?;
        let folder = Ledger::named(Path::new(place));
        let ledger = Ledger::open(&folder).map_err(|source| AuditTargetError::NoLedger { source })?;
        Ok(Self::Foreign(ledger.with_cache_elsewhere()?))
    }

    /// Opens a place at which only an export will do.
    pub fn open_export(place: &str) -> Result<Export> {
        match Self::open(place)? {
            Self::Export(export) => Ok(export),
            Self::Own(_) | Self::Foreign(_) => {
                Err(AuditTargetError::NotAnExport { place: place.to_owned() }.into())
            }
        }
    }

    pub fn objects(&self) -> &Objects {
        match self {
            Self::Own(ledger) | Self::Foreign(ledger) => ledger.objects(),
            Self::Export(export) => export.objects(),
        }
    }

    /// Audits every event. What `visit` gathers may be believed only if the audit passes.
    pub fn verify(&self, checks: &Checks, visit: impl FnMut(&Logged) -> Result<()>) -> Result<Audit> {
        self.verify_from(&mut AuditState::fresh(), checks, visit)
    }

    /// Like [`Self::verify`], for the events that `state` does not have yet.
    pub(super) fn verify_from(
        &self,
        state: &mut AuditState,
        checks: &Checks,
        visit: impl FnMut(&Logged) -> Result<()>,
    ) -> Result<Audit> {
        match self {
            Self::Own(ledger) => ledger.verify_from(state, &Checks { seal: true, ..checks.clone() }, visit),
            Self::Foreign(ledger) => {
                // The second copy is the sled database, which cannot be opened without writing to it.
                let mut audit =
                    ledger.verify_from(state, &Checks { second_copy: false, ..checks.clone() }, visit)?;
                audit.disown();
                Ok(audit)
            }
            Self::Export(export) => export.verify_from(state, checks, visit),
        }
    }
}
