//! The library's interface. All else in this crate is private, and free to change.

use std::fs::File;

use ledger_schema::{Note, ObjectRef, VerifierKey, manifest::Manifest};
use stagelog_replay::{
    Logged, MemoryStore,
    history::{self, Stage},
};

use crate::{
    audit::{
        target::{AuditTarget, AuditTargetError},
        verify::Checks,
    },
    base::{
        error::{Error, ErrorKind, Hint as _},
        text,
    },
    store::ledger::{SignedCheckpoint, invalid_checkpoint},
};

/// What a ledger is held against.
#[derive(Clone, Debug)]
pub struct Auditor {
    founder: VerifierKey,
    since: Option<Note>,
    objects: bool,
}

impl Auditor {
    /// Accepts only a ledger that this key founded. `stagelog key show` prints it.
    pub fn trusting(founder: &VerifierKey) -> Self {
        Self { founder: founder.clone(), since: None, objects: false }
    }

    /// Also refuses a log that does not extend this earlier [checkpoint](Verified::checkpoint).
    #[must_use]
    pub fn since(self, checkpoint: Note) -> Self {
        Self { since: Some(checkpoint), ..self }
    }

    /// Also rehashes every stored file.
    #[must_use]
    pub fn with_objects(self) -> Self {
        Self { objects: true, ..self }
    }

    /// Checks every event's signature, chain and rules, and all against the checkpoint.
    ///
    /// `place` is a project, its `.stagelog`, or an export's folder, zip file or URL. This blocks, so an async program
    /// must call it on a thread that may.
    pub fn verify(&self, place: &str) -> Result<Verified, AuditError> {
        self.verify_each(place, |_| {})
    }

    /// Like [`Self::verify`], and shows `visit` each event in order. Believe what it gathers only if this succeeds.
    pub fn verify_each(&self, place: &str, mut visit: impl FnMut(&Logged)) -> Result<Verified, AuditError> {
        let checks = self.checks()?;
        let target = AuditTarget::open(place)?;
        let mut state = MemoryStore::default();
        let audit = target.verify(&checks, |logged| {
            visit(logged);
            Ok(history::fold(&mut state, logged)?)
        })?;
        let (_keyring, checkpoint) = audit.into_parts()?;
        let stages = history::stages(&state).map_err(Error::from)?;
        Ok(Verified { target, checkpoint, stages })
    }

    fn checks(&self) -> Result<Checks, Error> {
        let mut checks = Checks {
            trust: Some(self.founder.key()),
            objects: self.objects,
            second_copy: true,
            ..Checks::default()
        };
        if let Some(note) = &self.since {
            let checkpoint = SignedCheckpoint::parse(note.to_string().as_bytes()).map_err(|error| {
                AuditTargetError::BadEarlierCheckpoint { source: invalid_checkpoint(error) }
            })?;
            checks.since = Some(checkpoint);
        }
        Ok(checks)
    }
}

/// A ledger that has passed an audit, as it was then.
pub struct Verified {
    target: AuditTarget,
    checkpoint: SignedCheckpoint,
    stages: Vec<Stage>,
}

impl Verified {
    /// The number of events.
    pub fn events(&self) -> u64 {
        self.checkpoint.head.size
    }

    /// The signed checkpoint, to keep for [`Auditor::since`].
    pub fn checkpoint(&self) -> &Note {
        &self.checkpoint.note
    }

    /// What became of each stage.
    pub fn stages(&self) -> &[Stage] {
        &self.stages
    }

    /// Opens a stored input, output or log, once its digest is checked.
    pub fn open(&self, file: &ObjectRef) -> Result<File, AuditError> {
        Ok(self.target.objects().open(file)?)
    }

    /// Lists an input or output that is a folder.
    pub fn manifest(&self, folder: &ObjectRef) -> Result<Manifest, AuditError> {
        Ok(self.target.objects().manifest(folder)?)
    }
}

/// Why a ledger did not pass, or a file could not be given.
#[derive(Debug)]
pub struct AuditError {
    error: Error,
    /// The hint is kept, so that [`Self::hint`] can lend it out.
    hint: Option<String>,
}

/// The kinds of [`AuditError`], which are those of the command's exit codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AuditErrorKind {
    /// An argument names no ledger or checkpoint.
    BadInput,
    /// It could not be checked here: something is absent, out of reach, or in a later format.
    Unavailable,
    /// The ledger is damaged, untrusted or breaks its rules.
    Damaged,
}

impl AuditError {
    /// Which kind it is.
    pub fn kind(&self) -> AuditErrorKind {
        match self.error.kind() {
            ErrorKind::Damaged => AuditErrorKind::Damaged,
            ErrorKind::BadInput => AuditErrorKind::BadInput,
            ErrorKind::Unavailable | ErrorKind::Failed => AuditErrorKind::Unavailable,
        }
    }

    /// What a user of the command would be told to try.
    pub fn hint(&self) -> Option<&str> {
        self.hint.as_deref()
    }
}

impl std::fmt::Display for AuditError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&text::one_line(&self.error))
    }
}

impl std::error::Error for AuditError {}

#[doc(hidden)]
impl From<Error> for AuditError {
    fn from(error: Error) -> Self {
        Self { hint: error.hint(), error }
    }
}
