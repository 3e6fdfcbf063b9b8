//! Asks witnesses to cosign a ledger's checkpoint.

use std::io::Read as _;

use ledger_schema::{
    Checkpoint, Digest, Note, WitnessKey,
    merkle::{self, Nodes as _, TreeHead},
};
use reqwest::{
    StatusCode, Url,
    blocking::{Client, RequestBuilder},
};

use super::{ADD_CHECKPOINT, CosignError, request::CosignRequest};
use crate::{
    base::{
        error::{Error, ErrorKind, Result},
        notice,
    },
    host::http,
    store::{
        keys,
        ledger::{self, LONGEST_NOTE_BYTES, Ledger, SignedCheckpoint},
    },
};

/// The first request only learns which size the witness saw last. More than two may be needed, since others may be
/// sending it checkpoints too.
const ATTEMPTS: usize = 4;

#[derive(Clone)]
pub struct RemoteWitness {
    key: WitnessKey,
    prefix: Url,
}

/// A checkpoint with the cosignatures that were gathered for it.
pub struct Cosigned {
    pub checkpoint: SignedCheckpoint,
    /// The names of the witnesses that cosigned.
    pub witnesses: Vec<String>,
}

/// What a witness has said to a request, short of an error.
enum WitnessResponse {
    Cosigned(Note),
    /// It last cosigned a log of this size, and needs a proof from there.
    NeedsProofFrom(u64),
    /// It has cosigned a log that the checkpoint does not extend.
    NotExtended,
}

impl RemoteWitness {
    /// Reads `KEY@URL`, where the key may be a file that holds one. The error is a text, as clap needs it.
    pub fn parse(text: &str) -> Result<Self, String> {
        let at = text.find("@http").ok_or("write the witness's key, an @, and its URL")?;
        let key = keys::witness(&text[..at]).map_err(|error| error.to_string())?;
        let prefix = http::parse_prefix(&text[at + 1..]).map_err(|error| error.to_string())?;
        Ok(Self { key, prefix })
    }

    fn url(&self, path: &str) -> Url {
        self.prefix.join(path).expect("the path is plain")
    }

    /// Returns the checkpoint's note with this witness's cosignature, which has been verified.
    fn cosign(&self, ledger: &Ledger, checkpoint: &SignedCheckpoint) -> Result<Note> {
        let client = http::blocking_client(&self.prefix)?;
        let size = checkpoint.head.size;
        let mut request = CosignRequest { old_size: 0, proof: Vec::new(), checkpoint: checkpoint.clone() };
        for _ in 0..ATTEMPTS {
            request.proof = match request.old_size {
                0 => Vec::new(),
                old_size => {
                    ledger.locked(|locked| merkle::prove_consistency(locked.tree(), old_size, size))?
                }
            };
            let answer = exchange(client.post(self.url(ADD_CHECKPOINT)).body(request.to_string()))?;
            match self.interpret(&answer, checkpoint)? {
                WitnessResponse::Cosigned(note) => return Ok(note),
                WitnessResponse::NeedsProofFrom(old_size) => request.old_size = old_size,
                WitnessResponse::NotExtended => {
                    let theirs = self.latest_checkpoint(&client, checkpoint);
                    return Err(explain_refusal(ledger, checkpoint, theirs.as_ref())?.into());
                }
            }
        }
        Err(CosignError::TooManyAttempts.into())
    }

    fn interpret(
        &self,
        answer: &WitnessHttpAnswer,
        ours: &SignedCheckpoint,
    ) -> Result<WitnessResponse, CosignError> {
        match answer.status {
            StatusCode::OK => match ours.note.clone().with_cosignature(&answer.body, &self.key) {
                Ok(note) => Ok(WitnessResponse::Cosigned(note)),
                Err(source) => Err(CosignError::BadCosignature { source }),
            },
            StatusCode::CONFLICT => match answer.body.trim_end().parse::<u64>() {
                Ok(seen) if seen <= ours.head.size => Ok(WitnessResponse::NeedsProofFrom(seen)),
                Ok(_) => Ok(WitnessResponse::NotExtended),
                Err(_) => Err(CosignError::UnexpectedStatus { status: answer.status }),
            },
            StatusCode::UNPROCESSABLE_ENTITY => Ok(WitnessResponse::NotExtended),
            StatusCode::NOT_FOUND => Err(CosignError::UnknownLog { url: self.url(ADD_CHECKPOINT).into() }),
            StatusCode::FORBIDDEN => Err(CosignError::UnknownLogKey),
            // The protocol lets a checkpoint have more than three lines, but some witnesses take no such checkpoint.
            StatusCode::BAD_REQUEST if Checkpoint::claimed_key_event(&ours.note) > 0 => {
                Err(CosignError::RefusesKeysLine)
            }
            status => Err(CosignError::UnexpectedStatus { status }),
        }
    }

    /// Fetches the last checkpoint that the witness cosigned for our log. Not every witness gives that out.
    fn latest_checkpoint(&self, client: &Client, ours: &SignedCheckpoint) -> Option<SignedCheckpoint> {
        let origin = Checkpoint::claimed(&ours.note).expect("it was parsed").origin;
        let answer = exchange(client.get(self.url(&format!("{}/checkpoint", Digest::of(origin))))).ok()?;
        SignedCheckpoint::parse(answer.body.as_bytes()).ok()
    }
}

/// Finds out why a witness that last cosigned `theirs` refuses `ours`. If that is a fork, the evidence is kept.
fn explain_refusal(
    ledger: &Ledger,
    ours: &SignedCheckpoint,
    theirs: Option<&SignedCheckpoint>,
) -> Result<CosignError> {
    // Someone may have appended to this ledger, and have been quicker to ask the witness.
    if let Some(theirs) = theirs
        && has_had_head(ledger, theirs.head)?
    {
        return Ok(CosignError::Overtaken);
    }
    let their_note = theirs.map(|theirs| &theirs.note);
    let evidence = ledger::keep_evidence(&ledger.shelf(), "fork", their_note, &ours.note)?;
    Ok(CosignError::Fork { evidence })
}

fn has_had_head(ledger: &Ledger, head: TreeHead) -> Result<bool> {
    ledger.locked(|locked| Ok(head.size <= locked.size() && locked.tree().head_at(head.size)? == head))
}

struct WitnessHttpAnswer {
    status: StatusCode,
    body: String,
}

fn exchange(request: RequestBuilder) -> Result<WitnessHttpAnswer, CosignError> {
    let response = request.send().map_err(|error| CosignError::Unreachable { cause: http::cause(error) })?;
    let status = response.status();
    let mut body = String::new();
    response
        .take(LONGEST_NOTE_BYTES)
        .read_to_string(&mut body)
        .map_err(|source| CosignError::UnreadableAnswer { source })?;
    Ok(WitnessHttpAnswer { status, body })
}

/// Has at least `quorum` of the witnesses cosign the checkpoint. The ledger keeps their cosignatures until it
/// grows. If any witness has seen a fork, this fails, whatever the others say.
pub fn gather(
    ledger: &Ledger,
    checkpoint: SignedCheckpoint,
    witnesses: &[RemoteWitness],
    quorum: usize,
) -> Result<Cosigned> {
    let mut cosigned = Cosigned { checkpoint, witnesses: Vec::new() };
    let mut failures = Vec::new();
    for witness in witnesses {
        let name = witness.key.name();
        match witness.cosign(ledger, &cosigned.checkpoint) {
            Ok(note) => {
                cosigned.checkpoint.note = note;
                cosigned.witnesses.push(name.to_owned());
            }
            Err(error) => failures.push(error.at(format_args!("witness {name}"))),
        }
    }
    if !cosigned.witnesses.is_empty() && ledger.is_writable() {
        ledger.locked(|locked| locked.keep_cosigned(&cosigned.checkpoint))?;
    }

    let fatal = take_fatal(&mut failures, cosigned.witnesses.len() >= quorum);
    for failure in &failures {
        notice::warn(failure);
    }
    match fatal {
        Some(error) => Err(error),
        None => Ok(cosigned),
    }
}

/// Sorts the failures by gravity, and removes and returns the gravest if it must end the command. A quorum makes up
/// for a witness that is away, but for no sort of damage.
fn take_fatal(failures: &mut Vec<Error>, has_quorum: bool) -> Option<Error> {
    failures.sort_by_key(Error::kind);
    failures.pop_if(|gravest| !has_quorum || gravest.kind() == ErrorKind::Damaged)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quorum_makes_up_for_a_witness_that_is_away() {
        let mut failures = vec![CosignError::TooManyAttempts.into()];
        assert!(take_fatal(&mut failures, true).is_none());
        assert!(take_fatal(&mut failures, false).is_some());
    }

    #[test]
    fn no_quorum_makes_up_for_a_fork() {
        let fork = CosignError::Fork { evidence: "aside".into() };
        let mut failures = vec![fork.into(), CosignError::TooManyAttempts.into()];
        let fatal = take_fatal(&mut failures, true).unwrap();
        assert!(matches!(fatal.fact(), Some(CosignError::Fork { .. })));
        assert_eq!(failures.len(), 1);
    }
}
