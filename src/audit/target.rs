//! What an auditor is given: a ledger's folder, or an export on disk or on the web.

use std::path::Path;

use stagelog_replay::Logged;

use crate::{
    audit::{
        export::Export,
        verify::{Audit, Checks},
    },
    base::error::{Error, Result},
    host::download,
    store::{bucket::Bucket, ledger::Ledger, objects::Objects},
};

pub enum AuditTarget {
    /// The user's.
    Own(Ledger),
    /// Someone else's, of which sled is not opened and nothing is written.
    Foreign(Ledger),
    Export(Export),
}

impl AuditTarget {
    pub fn open(place: &str) -> Result<Self> {
        if place.is_empty() {
            return Err(Error::bad_input("the ledger's place is empty")
                .old_hint("if it comes from a variable, set that"));
        }
        if download::is_url(place) || Bucket::is_named_by(place) || Export::is_at(Path::new(place)) {
            return Export::open(place).map(Self::Export);
        }
        download::check_has_scheme(place)?;
        let hint =
            "name a project, its .stagelog folder, an export or a URL; git leaves .stagelog out of a clone";
        let ledger = Ledger::open(&Ledger::named(Path::new(place))).map_err(|error| error.old_hint(hint))?;
        ledger.with_cache_elsewhere().map(Self::Foreign)
    }

    pub fn objects(&self) -> &Objects {
        match self {
            Self::Own(ledger) | Self::Foreign(ledger) => ledger.objects(),
            Self::Export(export) => export.objects(),
        }
    }

    /// Audits every event. What `visit` gathers may be believed only if the audit passes.
    pub fn verify(&self, checks: &Checks, visit: impl FnMut(&Logged) -> Result<()>) -> Result<Audit> {
        match self {
            Self::Own(ledger) => ledger.verify(&Checks { seal: true, ..checks.clone() }, visit),
            Self::Foreign(ledger) => {
                let mut audit = ledger.verify(&Checks { second_copy: false, ..checks.clone() }, visit)?;
                audit.disown();
                Ok(audit)
            }
            Self::Export(export) => export.verify(checks, visit),
        }
    }
}
