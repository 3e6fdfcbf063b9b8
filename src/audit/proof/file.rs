//! Makes and checks the proof for a file that the user names.

use std::path::Path;

use ledger_schema::{Digest, PublicKey, StageName, StagePath};
use stagelog_replay::lineage::Lineage;

use super::{FileProofError, Proof, Proved, RunEvents};
use crate::{
    audit::verify::Witnesses,
    base::error::Result,
    store::{
        ledger::Ledger,
        objects::{Scanner, Selection},
    },
};

/// The file or folder that a proof is to be about.
pub struct FileToProve<'a> {
    pub path: &'a Path,
    pub digest: Digest,
}

/// A new proof, with the run that it names.
pub struct MadeProof {
    pub stage: StageName,
    /// The index of the event with which the stage finished.
    pub index: u64,
    pub text: String,
}

/// What a proof has shown about a file.
pub struct CheckedProof {
    pub proved: Proved,
    /// Says which witnesses have cosigned the proof's checkpoint, unless none was asked for.
    pub cosignatures: Option<String>,
}

impl<'a> FileToProve<'a> {
    pub fn hash(path: &'a Path) -> Result<Self> {
        let Some(scan) = Scanner::new(&Selection::default()).scan(&StagePath::project(), path)? else {
            return Err(FileProofError::NoSuchFile { path: path.to_owned() }.into());
        };
        Ok(Self { path, digest: scan.artifact.digest })
    }

    /// Proves which stage wrote these bytes. `name` is the file's path in the project, which helps to choose among
    /// several such stages. `lineage` must be that of `ledger`.
    pub fn prove(&self, name: &StagePath, ledger: &Ledger, lineage: &Lineage) -> Result<MadeProof> {
        let Some(origin) = lineage.origin(name.as_str(), self.digest, u64::MAX) else {
            return Err(FileProofError::NeverWritten { name: name.clone() }.into());
        };
        let step = &lineage.steps()[origin.step];
        let run = RunEvents { started: step.began, finished: step.run.index };
        let proof = Proof::make(ledger, run, &step.run.finished.outputs[origin.output])?;
        Ok(MadeProof { stage: step.run.name.clone(), index: run.finished, text: proof.to_string() })
    }

    /// Checks the proof in `proof_text`, which was read from `proof_file`. The key `trust` must have founded its
    /// ledger.
    pub fn check(
        &self,
        proof_text: &str,
        proof_file: &Path,
        trust: PublicKey,
        witnesses: &Witnesses,
    ) -> Result<CheckedProof> {
        let proof_file = proof_file.to_owned();
        let Some(proof) = Proof::parse(proof_text) else {
            return Err(FileProofError::Malformed { proof_file }.into());
        };
        let proved = match proof.check(self.digest, trust) {
            Ok(Some(proved)) => proved,
            Ok(None) => return Err(FileProofError::AboutAnotherFile { path: self.path.to_owned() }.into()),
            Err(source) => return Err(FileProofError::Refuted { proof_file, source }.into()),
        };
        let cosignatures = witnesses.check(&proved.checkpoint.note)?;
        Ok(CheckedProof { proved, cosignatures })
    }
}
