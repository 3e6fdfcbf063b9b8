//! A small witness, as c2sp.org/tlog-witness specifies it.
//!
//! Invariant: it never cosigns two checkpoints that conflict. A request is checked and its checkpoint made durable
//! under one lock, and only then answered.

mod routes;

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Mutex,
    time::{SystemTime, UNIX_EPOCH},
};

use ledger_schema::{
    Checkpoint, Digest, Note, NoteError, PrivateKey, VerifierKey,
    merkle::{self, NodeHash, Tree, TreeHead},
};

use super::{BoundPort, ServeError};
use crate::{
    audit::witness::CosignRequest,
    base::{
        error::{Doing as _, Result},
        notice,
        os::{files, files::Durability},
    },
    store::ledger::{self, SignedCheckpoint},
};

pub struct Witness {
    name: String,
    key: PrivateKey,
    /// The keys that sign the checkpoints of the logs that it knows. Each is named after its log's origin.
    log_keys: Vec<VerifierKey>,
    /// This folder holds the latest checkpoint of each log, and the evidence of forks.
    folder: PathBuf,
    /// The folder itself. Its file lock keeps other processes out, and the mutex keeps other requests out.
    lock: Mutex<File>,
}

/// What the witness makes of a request to cosign.
#[derive(Debug, PartialEq)]
enum CosignDecision {
    Cosigned {
        signature_line: String,
    },
    UnknownLog,
    NotSignedByLog,
    OldSizeTooLarge,
    /// The request proves from another size than the one that the witness cosigned last.
    WrongOldSize {
        cosigned_size: u64,
    },
    NotShownToExtend,
}

impl Witness {
    /// Opens the witness's state in `folder`, which is made if it is not there.
    pub fn open(name: &str, key: PrivateKey, log_keys: Vec<VerifierKey>, folder: &Path) -> Result<Self> {
        files::create_folder(folder)?;
        files::sync_upward(folder)?;
        let lock = File::open(folder).doing("open", folder)?;
        if lock.try_lock().is_err() {
            return Err(ServeError::WitnessStateInUse { folder: folder.to_owned() }.into());
        }
        Ok(Self { name: name.to_owned(), key, log_keys, folder: folder.to_owned(), lock: Mutex::new(lock) })
    }

    /// Answers requests. This returns only if the witness cannot go on.
    pub fn serve(self, port: BoundPort) -> Result<()> {
        routes::serve(self, port.listener).map_err(|source| ServeError::CannotServe { source }.into())
    }

    fn checkpoint_file(&self, origin_digest: Digest) -> PathBuf {
        self.folder.join(format!("{origin_digest}.checkpoint"))
    }

    /// Returns the checkpoint of a log that was cosigned last.
    fn latest(&self, origin_digest: Digest) -> Result<Option<SignedCheckpoint>> {
        let file = self.checkpoint_file(origin_digest);
        let Some(bytes) = files::if_present(fs::read(&file)).doing("read", &file)? else { return Ok(None) };
        match SignedCheckpoint::parse(&bytes) {
            Ok(checkpoint) => Ok(Some(checkpoint)),
            Err(source) => Err(ServeError::DamagedWitnessState { file, source }.into()),
        }
    }

    /// Cosigns the request's checkpoint, if its log has signed it and it extends the one that was cosigned last.
    fn add_checkpoint(&self, request: CosignRequest) -> Result<CosignDecision> {
        let CosignRequest { old_size, proof, checkpoint } = request;
        let origin = Checkpoint::claimed(&checkpoint.note).expect("it was parsed").origin;
        let keys: Vec<_> = self.log_keys.iter().filter(|key| key.name() == origin).cloned().collect();
        if keys.is_empty() {
            return Ok(CosignDecision::UnknownLog);
        }
        if !is_signed_by_log(&checkpoint.note, &keys) {
            return Ok(CosignDecision::NotSignedByLog);
        }
        let new = checkpoint.head;
        if old_size > new.size {
            return Ok(CosignDecision::OldSizeTooLarge);
        }

        let _turn = self.lock.lock().unwrap();
        let latest = self.latest(Digest::of(&origin))?;
        let old = match &latest {
            Some(latest) => latest.head,
            None => Tree::default().head(),
        };
        let is_consistent = extends(new, old, &proof);
        if !is_consistent {
            let known = latest.as_ref().map(|latest| &latest.note);
            if old.size == new.size {
                // Two roots for one size prove a fork, whatever old size the request names.
                self.keep_evidence(Inconsistency::Fork, &origin, known, &checkpoint.note)?;
            } else if old.size == old_size {
                self.keep_evidence(Inconsistency::Unproved, &origin, known, &checkpoint.note)?;
            }
        }
        if old.size != old_size {
            return Ok(CosignDecision::WrongOldSize { cosigned_size: old.size });
        }
        // The specification asks for an empty proof where there is nothing to prove.
        let needs_no_proof = old.size == 0 || old.size == new.size;
        if !is_consistent || (needs_no_proof && !proof.is_empty()) {
            return Ok(CosignDecision::NotShownToExtend);
        }

        // Signatures that this witness cannot check are not stored or handed on.
        let signature_line = self.cosign_durably(checkpoint.note.only_by(&keys), &origin)?;
        Ok(CosignDecision::Cosigned { signature_line })
    }

    /// Cosigns a checkpoint and stores it as its log's latest. Returns the line with the cosignature.
    fn cosign_durably(&self, note: Note, origin: &str) -> Result<String> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(1, |since| since.as_secs());
        let cosigned =
            note.cosign(&self.name, &self.key, now).map_err(|source| ServeError::CannotCosign { source })?;
        let text = cosigned.to_string();
        files::replace(&self.checkpoint_file(Digest::of(origin)), text.as_bytes(), Durability::Synced)?;
        Ok(text.lines().next_back().expect("it has a signature").to_owned())
    }

    fn keep_evidence(
        &self,
        found: Inconsistency,
        origin: &str,
        known: Option<&Note>,
        refused: &Note,
    ) -> Result<()> {
        let folder = ledger::keep_evidence(&self.folder, found.label(), known, refused)?;
        notice::warn(format_args!(
            "a checkpoint of {origin} {} its last; both are in {}",
            found.relation(),
            folder.display()
        ));
        Ok(())
    }
}

/// How a checkpoint fails to follow the one that was cosigned last.
#[derive(Clone, Copy)]
enum Inconsistency {
    /// The log has signed two roots for one size.
    Fork,
    /// The proof does not hold. That is no proof of a fork, since anyone can send a sound checkpoint with a bad proof.
    Unproved,
}

impl Inconsistency {
    /// Returns the start of the name of the folder that keeps the evidence.
    fn label(self) -> &'static str {
        match self {
            Self::Fork => "fork",
            Self::Unproved => "unproved",
        }
    }

    fn relation(self) -> &'static str {
        match self {
            Self::Fork => "conflicts with",
            Self::Unproved => "is not shown to extend",
        }
    }
}

/// Says whether at least one of the log's keys has signed the note, and no signature in the name of one is forged.
fn is_signed_by_log(note: &Note, keys: &[VerifierKey]) -> bool {
    let mut is_signed = false;
    for key in keys {
        match Checkpoint::open(note, key) {
            Ok(_) => is_signed = true,
            Err(NoteError::BadSignature) => return false,
            Err(_) => {}
        }
    }
    is_signed
}

/// Says whether the log with the head `new` is shown to extend the one with the head `old`.
fn extends(new: TreeHead, old: TreeHead, proof: &[NodeHash]) -> bool {
    if old.size == new.size {
        return old == new;
    }
    // Every log extends the empty one.
    old.size == 0 || merkle::verify_consistency(&old, &new, proof).is_ok()
}

#[cfg(test)]
mod tests {
    use ledger_schema::merkle::LeafHash;

    use super::*;

    const ORIGIN: &str = "lab.example/pumps";

    fn log_key() -> PrivateKey {
        PrivateKey::from_seed([1; 32])
    }

    fn open_witness(folder: &Path) -> Result<Witness> {
        let log = VerifierKey::new(ORIGIN, log_key().public()).unwrap();
        Witness::open("auditor.example", PrivateKey::from_seed([2; 32]), vec![log], folder)
    }

    /// Makes a request for a log that has one event for each letter of `events`.
    fn request_by(key: &PrivateKey, origin: &str, old_size: u64, events: &str) -> CosignRequest {
        let mut tree = Tree::default();
        for event in events.bytes() {
            tree.push(LeafHash::of(&[event]));
        }
        let head = tree.head();
        let mut proof = Vec::new();
        if (1..head.size).contains(&old_size) {
            proof = merkle::prove_consistency(&tree, old_size, head.size).unwrap();
        }
        let note = Checkpoint { origin: origin.to_owned(), head }.note(0).unwrap().sign(origin, key).unwrap();
        CosignRequest { old_size, proof, checkpoint: SignedCheckpoint { note, head } }
    }

    fn ask(witness: &Witness, old_size: u64, events: &str) -> CosignDecision {
        witness.add_checkpoint(request_by(&log_key(), ORIGIN, old_size, events)).unwrap()
    }

    fn has_evidence(folder: &Path, label: &str) -> bool {
        fs::read_dir(folder)
            .unwrap()
            .any(|entry| entry.unwrap().file_name().to_string_lossy().starts_with(label))
    }

    #[test]
    fn only_what_extends_the_last_checkpoint_is_cosigned_also_after_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let witness = open_witness(folder.path()).unwrap();
        assert!(matches!(ask(&witness, 0, "abc"), CosignDecision::Cosigned { .. }));
        drop(witness);

        let witness = open_witness(folder.path()).unwrap();
        assert_eq!(ask(&witness, 0, "abcde"), CosignDecision::WrongOldSize { cosigned_size: 3 });
        assert_eq!(ask(&witness, 3, "ab"), CosignDecision::OldSizeTooLarge);
        assert!(!has_evidence(folder.path(), "unproved"));
        assert_eq!(ask(&witness, 3, "abXde"), CosignDecision::NotShownToExtend);
        assert!(has_evidence(folder.path(), "unproved"));
        assert!(matches!(ask(&witness, 3, "abcde"), CosignDecision::Cosigned { .. }));
    }

    #[test]
    fn a_second_root_for_one_size_is_kept_as_a_fork_whatever_the_old_size() {
        let folder = tempfile::tempdir().unwrap();
        let witness = open_witness(folder.path()).unwrap();
        ask(&witness, 0, "abc");
        assert_eq!(ask(&witness, 0, "abX"), CosignDecision::WrongOldSize { cosigned_size: 3 });
        assert!(has_evidence(folder.path(), "fork"));
        assert_eq!(ask(&witness, 3, "abX"), CosignDecision::NotShownToExtend);
    }

    #[test]
    fn a_stranger_gets_no_cosignature() {
        let folder = tempfile::tempdir().unwrap();
        let witness = open_witness(folder.path()).unwrap();
        let other_key = request_by(&PrivateKey::from_seed([3; 32]), ORIGIN, 0, "abc");
        assert_eq!(witness.add_checkpoint(other_key).unwrap(), CosignDecision::NotSignedByLog);
        let other_log = request_by(&log_key(), "other.example", 0, "abc");
        assert_eq!(witness.add_checkpoint(other_log).unwrap(), CosignDecision::UnknownLog);
    }

    #[test]
    fn two_witnesses_cannot_share_a_folder() {
        let folder = tempfile::tempdir().unwrap();
        let _first = open_witness(folder.path()).unwrap();
        let error = open_witness(folder.path()).err().unwrap();
        assert!(matches!(error.fact(), Some(ServeError::WitnessStateInUse { .. })));
    }
}
