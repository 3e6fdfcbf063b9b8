//! An offline proof that a file came from a logged stage.
//!
//! It is a c2sp.org/tlog-proof of the `stage.finished` event. Its extra data holds that entry and, with proofs of
//! their own, the `stage.started`, event 0 and every key event.
//!
//! Invariant: nothing in the extra data is believed. An entry counts only once it is shown to be under the
//! checkpoint, and an object only if it has the digest that such an entry gives.

mod error;
mod file;
pub mod text;

use std::{collections::BTreeMap, fmt};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use ledger_schema::{
    Artifact, Body, Digest, Entry, ObjectRef, ObjectType, PublicKey,
    body::Spec,
    manifest::{self, Node},
    merkle::{self, NodeHash},
};
use serde::{Deserialize, Serialize};
use stagelog_replay::{Logged, rules::Member};

pub use error::FileProofError;
pub use file::{CheckedProof, FileToProve};

use crate::{
    audit::verify::anchors,
    base::error::Result,
    store::ledger::{Keyring, Ledger, SignedCheckpoint, damage},
};

/// What stands before the extra data.
const HEADER: &str = "c2sp.org/tlog-proof@v1\nextra ";

pub struct Proof {
    /// The index of the `stage.finished` event.
    finished: u64,
    checkpoint: SignedCheckpoint,
    extra: ProofExtra,
}

/// The extra data of a proof, which travels as JSON in base64.
#[derive(Serialize, Deserialize)]
struct ProofExtra {
    /// The index of the `stage.started` event.
    started: u64,
    events: BTreeMap<u64, IncludedEvent>,
    /// The detached bodies of the events, and the manifest of the folder that holds the file.
    objects: BTreeMap<Digest, String>,
}

/// An entry, with the proof that it is under the checkpoint.
#[derive(Serialize, Deserialize)]
struct IncludedEvent {
    entry: String,
    proof: Vec<NodeHash>,
}

/// The indices of the first and the last event of a stage's run.
#[derive(Clone, Copy)]
struct RunEvents {
    started: u64,
    finished: u64,
}

/// What a proof shows.
pub struct Proved {
    /// The path in the project at which the stage wrote the file.
    pub path: String,
    pub finished: Logged,
    pub spec: Spec,
    pub signer: Member,
    pub checkpoint: SignedCheckpoint,
}

impl Proof {
    /// Proves that `run` wrote `output`.
    fn make(ledger: &Ledger, run: RunEvents, output: &Artifact) -> Result<Self> {
        let mut extra =
            ProofExtra { started: run.started, events: BTreeMap::new(), objects: BTreeMap::new() };
        if output.r#type == ObjectType::Tree {
            let manifest = ledger.objects().read(&output.object())?;
            extra.objects.insert(output.digest, String::from_utf8_lossy(&manifest).into_owned());
        }
        // One lock covers all, so that every proof leads to the same checkpoint.
        let checkpoint = ledger.locked(|locked| {
            for index in [0, run.started, run.finished].into_iter().chain(locked.key_events()?) {
                let logged = locked.event(index)?;
                let proof = merkle::prove_inclusion(locked.tree(), index, locked.size())?;
                if logged.event().detached {
                    extra.objects.insert(Digest::of(logged.body_json()), logged.body_json().to_owned());
                }
                extra.events.insert(index, IncludedEvent { entry: logged.entry().line().to_owned(), proof });
            }
            locked.checkpoint()
        })?;
        Ok(Self { finished: run.finished, checkpoint, extra })
    }

    /// Reads a proof. Nothing in it is checked.
    pub fn parse(text: &str) -> Option<Self> {
        let (extra, rest) = text.strip_prefix(HEADER)?.split_once('\n')?;
        let extra = BASE64_STANDARD.decode(extra).ok()?;
        let mut extra: ProofExtra = serde_json::from_slice(&extra).ok()?;
        let standard = text::parse("index", rest)?;
        // For the finished event, the hashes that count are those that any reader of the standard format sees.
        extra.events.get_mut(&standard.number)?.proof = standard.hashes;
        Some(Self { finished: standard.number, checkpoint: standard.checkpoint, extra })
    }

    /// Checks that the key `trust` founded the ledger, and that a stage in it wrote a file with this digest.
    /// Returns `None` if the proof is sound, but is not about such a file.
    pub fn check(self, digest: Digest, trust: PublicKey) -> Result<Option<Proved>> {
        // This also checks that one of the keys has signed the checkpoint.
        let mut keyring = Keyring::of(&self.checkpoint, |index| self.proved_entry(index))?;
        anchors::check_trust(&keyring, trust)?;

        let started = self.signed_event(self.extra.started, &mut keyring)?;
        let finished = self.signed_event(self.finished, &mut keyring)?;
        // An event that a user has merely asserted has no witnessed body, and so proves nothing here.
        let Some(Body::StageStarted(start)) = started.witnessed() else {
            return Err(FileProofError::NotOneRun.into());
        };
        let Some(Body::StageFinished(finish)) = finished.witnessed() else {
            return Err(FileProofError::NotOneRun.into());
        };
        if !is_one_run(&started, &finished) {
            return Err(FileProofError::NotOneRun.into());
        }

        let Some(path) = finish.outputs.iter().find_map(|output| self.path_in(output, digest)) else {
            return Ok(None);
        };
        let signer = keyring.member(finished.event().keyid).expect("it was checked");
        Ok(Some(Proved { path, spec: start.spec.clone(), finished, signer, checkpoint: self.checkpoint }))
    }

    /// Returns the event at `index`, once it is shown to be under the checkpoint and signed by a key that counts.
    fn signed_event(&self, index: u64, keyring: &mut Keyring) -> Result<Logged> {
        // `Logged::read` holds a detached body against its digest.
        let detached_body =
            |body: &ObjectRef| Some(self.extra.objects.get(&body.digest)?.clone().into_bytes());
        let logged = Logged::read(index, self.proved_entry(index)?, detached_body)
            .map_err(|violation| damage::broken_rule(index, violation))?;
        keyring.check(&logged)?;
        Ok(logged)
    }

    /// Returns the entry at `index`, once it is shown to be under the checkpoint.
    fn proved_entry(&self, index: u64) -> Result<Entry> {
        let included = self.extra.events.get(&index).ok_or(FileProofError::MissingEvent { index })?;
        let entry =
            Entry::parse(included.entry.as_bytes()).map_err(|error| damage::unreadable(index, &error))?;
        merkle::verify_inclusion(entry.leaf(), index, &self.checkpoint.head, &included.proof)
            .map_err(|source| FileProofError::EventNotCovered { index, source })?;
        Ok(entry)
    }

    /// Returns the path of `output` if it has this digest, or else the path of a file in it that has.
    fn path_in(&self, output: &Artifact, digest: Digest) -> Option<String> {
        if output.digest == digest {
            return Some(output.path.to_string());
        }
        // An output that is a file holds no others, even if its bytes read as a manifest.
        if output.r#type != ObjectType::Tree {
            return None;
        }
        let manifest = self.extra.objects.get(&output.digest)?;
        if Digest::of(manifest) != output.digest {
            return None;
        }
        for (name, node) in manifest::decode(manifest.as_bytes()).ok()? {
            if matches!(node, Node::File { digest: listed, .. } if listed == digest) {
                return Some(format!("{}/{name}", output.path));
            }
        }
        None
    }
}

/// Says whether one key signed both events, in this order, for the same stage of the same run.
fn is_one_run(started: &Logged, finished: &Logged) -> bool {
    let first = started.event();
    let last = finished.event();
    first.run == last.run
        && first.stage == last.stage
        && first.keyid == last.keyid
        && started.index() < finished.index()
}

impl fmt::Display for Proof {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A `Value` sorts the keys of every object as text, also the indices of the events.
        let extra = serde_json::to_value(&self.extra).expect("it is plain JSON");
        writeln!(f, "{HEADER}{}", BASE64_STANDARD.encode(extra.to_string()))?;
        text::write(f, "index", self.finished, &self.extra.events[&self.finished].proof, &self.checkpoint)
    }
}

#[cfg(test)]
mod tests {
    use ledger_schema::{Checkpoint, PrivateKey, manifest::Manifest, merkle::Tree};

    use super::*;

    fn manifest_of(content: &str) -> String {
        let file = Node::File { digest: Digest::of(content), size: content.len() as u64, executable: false };
        let manifest = Manifest::from([(b"weights"[..].into(), file)]);
        String::from_utf8(manifest::encode(&manifest)).unwrap()
    }

    /// Looks for a file with `content` in an output that was recorded with the file "real" in it. The proof offers a
    /// manifest that lists `content`.
    fn path_of(content: &str, r#type: ObjectType) -> Option<String> {
        let object = ObjectRef::of(r#type, manifest_of("real").as_bytes());
        let head = Tree::default().head();
        let note = Checkpoint { origin: "test".to_owned(), head }.note(0).unwrap();
        let note = note.sign("test", &PrivateKey::from_seed([1; 32])).unwrap();
        let objects = BTreeMap::from([(object.digest, manifest_of(content))]);
        let extra = ProofExtra { started: 0, events: BTreeMap::new(), objects };
        let proof = Proof { finished: 0, checkpoint: SignedCheckpoint { note, head }, extra };
        proof.path_in(&Artifact::new("model".parse().unwrap(), object), Digest::of(content))
    }

    #[test]
    fn a_manifest_counts_only_if_it_has_the_digest_of_the_output() {
        assert_eq!(path_of("real", ObjectType::Tree).unwrap(), "model/weights");
        assert_eq!(path_of("fake", ObjectType::Tree), None);
    }

    #[test]
    fn a_file_that_reads_as_a_manifest_proves_nothing_about_what_it_lists() {
        assert_eq!(path_of("real", ObjectType::File), None);
    }
}
