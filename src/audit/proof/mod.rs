//! An offline proof that a file came from a logged stage.
//!
//! It is a c2sp.org/tlog-proof of the `stage.finished` event. Its extra data holds that entry, and with proofs of
//! their own, the `stage.started`, event 0 and every key event.

pub mod hashes;

use std::{collections::BTreeMap, fmt};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use ledger_schema::{
    Artifact, Body, Digest, Entry, ObjectType, PublicKey,
    body::Spec,
    manifest,
    merkle::{self, NodeHash},
};
use serde::{Deserialize, Serialize};
use stagelog_replay::{Logged, rules::Member};

use crate::{
    audit::verify::anchors,
    base::error::{Error, Result},
    store::ledger::{Keyring, Ledger, SignedCheckpoint, damage},
};

const HEADER: &str = "c2sp.org/tlog-proof@v1\nextra ";

pub struct Proof {
    index: u64,
    checkpoint: SignedCheckpoint,
    extra: Extra,
}

#[derive(Serialize, Deserialize)]
struct Extra {
    started: u64,
    events: BTreeMap<u64, Included>,
    /// Detached bodies, and the manifest of the folder that holds the file.
    objects: BTreeMap<Digest, String>,
}

#[derive(Serialize, Deserialize)]
struct Included {
    entry: String,
    proof: Vec<NodeHash>,
}

/// What a proof shows.
pub struct Proved {
    pub path: String,
    pub finished: Logged,
    pub spec: Spec,
    pub signer: Member,
    pub checkpoint: SignedCheckpoint,
}

impl Proof {
    /// Of `output`, which the run with these two events wrote.
    pub fn make(ledger: &Ledger, [started, finished]: [u64; 2], output: &Artifact) -> Result<Self> {
        let (mut events, mut objects) = (BTreeMap::new(), BTreeMap::new());
        if output.r#type == ObjectType::Tree {
            objects.insert(
                output.digest,
                String::from_utf8_lossy(&ledger.objects().read(&output.object())?).into_owned(),
            );
        }
        let checkpoint = ledger.locked(|locked| {
            for index in [0, started, finished].into_iter().chain(locked.key_events()?) {
                let (logged, proof) =
                    (locked.event(index)?, merkle::prove_inclusion(locked.tree(), index, locked.size())?);
                objects.extend(
                    logged
                        .event()
                        .detached
                        .then(|| (Digest::of(logged.body_json()), logged.body_json().to_owned())),
                );
                events.insert(index, Included { entry: logged.entry().line().to_owned(), proof });
            }
            locked.checkpoint()
        })?;
        Ok(Self { index: finished, checkpoint, extra: Extra { started, events, objects } })
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (extra, rest) = text.strip_prefix(HEADER)?.split_once('\n')?;
        let mut extra: Extra = serde_json::from_slice(&BASE64_STANDARD.decode(extra).ok()?).ok()?;
        let (index, proof, checkpoint) = hashes::parse("index", rest)?;
        extra.events.get_mut(&index)?.proof = proof;
        Some(Self { index, checkpoint, extra })
    }

    /// `None` if the proof is sound, but not about a file with this digest.
    pub fn check(self, digest: Digest, trust: PublicKey) -> Result<Option<Proved>> {
        let mut keyring = Keyring::of(&self.checkpoint, |index| self.entry(index))?;
        anchors::check_trust(&keyring, trust)?;
        let [started, finished] = [self.extra.started, self.index].map(|index| {
            let fetch = |body: &ledger_schema::ObjectRef| {
                Some(self.extra.objects.get(&body.digest)?.clone().into_bytes())
            };
            let logged = Logged::read(index, self.entry(index)?, fetch)
                .map_err(|violation| damage::broken_rule(index, violation))?;
            keyring.check(&logged).map(|()| logged)
        });
        let (started, finished) = (started?, finished?);
        let whose =
            |logged: &Logged| (logged.event().run, logged.event().stage.clone(), logged.event().keyid);
        let is_one_run = whose(&started) == whose(&finished) && started.index() < finished.index();
        let (Some(Body::StageStarted(start)), Some(Body::StageFinished(finish)), true) =
            (started.witnessed(), finished.witnessed(), is_one_run)
        else {
            return Err(Error::damaged("its events are not the start and the finish of one run"));
        };
        let path = finish.outputs.iter().find_map(|output| self.find(digest, output));
        let signer = keyring.member(finished.event().keyid).expect("it was checked");
        Ok(path.map(|path| Proved {
            path,
            spec: start.spec.clone(),
            finished,
            signer,
            checkpoint: self.checkpoint,
        }))
    }

    fn entry(&self, index: u64) -> Result<Entry> {
        let Included { entry, proof } =
            self.extra.events.get(&index).ok_or_else(|| Error::damaged(format!("it lacks event {index}")))?;
        let entry = Entry::parse(entry.as_bytes()).map_err(|error| damage::unreadable(index, &error))?;
        let proved = merkle::verify_inclusion(entry.leaf(), index, &self.checkpoint.head, proof);
        proved
            .map_err(|error| Error::damaged(format!("event {index} is not under the checkpoint: {error}")))
            .map(|()| entry)
    }

    /// The path of the output, or of the file in it, that has this digest.
    fn find(&self, digest: Digest, output: &Artifact) -> Option<String> {
        if output.digest == digest {
            return Some(output.path.to_string());
        }
        let listing = self
            .extra
            .objects
            .get(&output.digest)
            .filter(|text| output.r#type == ObjectType::Tree && Digest::of(text) == output.digest);
        let is_it = |node: &manifest::Node| matches!(node, manifest::Node::File { digest: own, .. } if *own == digest);
        let (name, _) =
            manifest::decode(listing?.as_bytes()).ok()?.into_iter().find(|(_, node)| is_it(node))?;
        Some(format!("{}/{name}", output.path))
    }
}

impl fmt::Display for Proof {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{HEADER}{}", BASE64_STANDARD.encode(serde_json::json!(self.extra).to_string()))?;
        hashes::write(f, "index", self.index, &self.extra.events[&self.index].proof, &self.checkpoint)
    }
}
