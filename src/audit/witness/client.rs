//! Asks witnesses to cosign a ledger's checkpoint.

use std::io::Read as _;

use ledger_schema::{Checkpoint, Digest, Note, WitnessKey, merkle};
use reqwest::{StatusCode, Url, blocking::RequestBuilder};

use super::{ADD_CHECKPOINT, request::Request};
use crate::{
    base::{
        error::{Error, Exit, Result},
        notice,
    },
    host::download,
    store::{
        keys,
        ledger::{LONGEST_NOTE_BYTES, Ledger, SignedCheckpoint},
    },
};

/// Others may be sending checkpoints too.
const ATTEMPTS: usize = 4;

#[derive(Clone)]
pub struct RemoteWitness {
    key: WitnessKey,
    prefix: Url,
}

impl RemoteWitness {
    /// `KEY@URL`, where the key may be a file that holds one.
    pub fn parse(text: &str) -> Result<Self, String> {
        let at = text.find("@http").ok_or("write the witness's key, an @, and its URL")?;
        let parsed = keys::witness(&text[..at])
            .and_then(|key| Ok(Self { key, prefix: download::parse_prefix(&text[at + 1..])? }));
        parsed.map_err(|error| error.message)
    }

    fn cosign(&self, ledger: &Ledger, checkpoint: &SignedCheckpoint) -> Result<Note> {
        let (client, size, mut old_size) =
            (download::blocking_client(&self.prefix)?, checkpoint.head.size, 0);
        let url = |path: &str| self.prefix.join(path).expect("the path is plain");
        for _ in 0..ATTEMPTS {
            let proof = (old_size > 0)
                .then(|| ledger.locked(|locked| merkle::prove_consistency(locked.tree(), old_size, size)));
            let request = Request {
                old_size,
                proof: proof.transpose()?.unwrap_or_default(),
                checkpoint: checkpoint.clone(),
            };
            let (status, body) = exchange(client.post(url(ADD_CHECKPOINT)).body(request.to_string()))?;
            match (status, body.trim_end().parse()) {
                (StatusCode::OK, _) => {
                    let cosigned = checkpoint.note.clone().with_cosignature(&body, &self.key);
                    return cosigned.map_err(|error| {
                        Error::damaged(format!("its answer is no cosignature: {error}"))
                            .old_hint("check its key")
                    });
                }
                (StatusCode::CONFLICT, Ok(seen)) if seen <= size => old_size = seen,
                (StatusCode::CONFLICT, Ok(_)) | (StatusCode::UNPROCESSABLE_ENTITY, _) => {
                    let origin = Checkpoint::claimed(&checkpoint.note).expect("it was parsed").origin;
                    let theirs = exchange(client.get(url(&format!("{}/checkpoint", Digest::of(origin)))));
                    return Err(self.conflict(
                        ledger,
                        checkpoint,
                        theirs.ok().and_then(|(_, body)| SignedCheckpoint::parse(body.as_bytes()).ok()),
                    )?);
                }
                (StatusCode::NOT_FOUND, _) => {
                    return Err(Error::unavailable(format!("{} does not know this log", url(ADD_CHECKPOINT)))
                        .old_hint("check the URL; its keeper must pass as --log what `stagelog key show` prints in this project"));
                }
                (StatusCode::FORBIDDEN, _) => {
                    return Err(Error::unavailable("it does not know the key that signed the checkpoint, which is that of whoever appended last")
                        .old_hint("have it restarted with a --log for each key with the role log; `stagelog key list --json` has them"));
                }
                _ => return Err(Error::unavailable(format!("it answered {status}"))),
            }
        }
        Err(Error::unavailable("it keeps cosigning other checkpoints").old_hint("try again"))
    }

    fn conflict(
        &self,
        ledger: &Ledger,
        ours: &SignedCheckpoint,
        theirs: Option<SignedCheckpoint>,
    ) -> Result<Error> {
        use merkle::Nodes as _;
        let is_ours = |head: merkle::TreeHead| {
            ledger
                .locked(|locked| Ok(head.size <= locked.size() && locked.tree().head_at(head.size)? == head))
        };
        if theirs.as_ref().map(|theirs| is_ours(theirs.head)).transpose()? == Some(true) {
            return Ok(Error::unavailable("it has just cosigned a later checkpoint of this ledger")
                .old_hint("try again"));
        }
        let folder = crate::store::ledger::keep_evidence(
            &ledger.shelf(),
            "fork",
            theirs.as_ref().map(|theirs| &theirs.note),
            &ours.note,
        )?;
        Ok(Error::damaged("it refuses: this ledger is a fork or a rollback of the log that it has cosigned")
            .old_hint(format!("the checkpoints are kept in {}", folder.display())))
    }
}

fn exchange(request: RequestBuilder) -> Result<(StatusCode, String)> {
    let response = request
        .send()
        .map_err(|error| Error::unavailable(download::cause(error)).old_hint("check its URL"))?;
    let (status, mut body) = (response.status(), String::new());
    response.take(LONGEST_NOTE_BYTES).read_to_string(&mut body).map_err(Error::unavailable)?;
    Ok((status, body))
}

/// Gives the checkpoint with the cosignatures of at least `quorum` witnesses, and their names. The ledger keeps
/// them until it grows. One that has seen a fork fails it all.
pub fn gather(
    ledger: &Ledger,
    mut checkpoint: SignedCheckpoint,
    witnesses: &[RemoteWitness],
    quorum: usize,
) -> Result<(SignedCheckpoint, Vec<String>)> {
    let (mut names, mut failures) = (Vec::new(), Vec::new());
    for witness in witnesses {
        match witness.cosign(ledger, &checkpoint) {
            Ok(note) => {
                checkpoint.note = note;
                names.push(witness.key.name().to_owned());
            }
            Err(error) => failures.push(error.at(format_args!("witness {}", witness.key.name()))),
        }
    }
    if !names.is_empty() && ledger.is_writable() {
        ledger.locked(|locked| locked.keep_cosigned(&checkpoint))?;
    }
    failures.sort_by_key(|error| error.exit);
    let fatal = failures.pop_if(|error| error.exit == Exit::Damaged || names.len() < quorum);
    failures.iter().for_each(notice::warn);
    fatal.map_or(Ok((checkpoint, names)), Err)
}
