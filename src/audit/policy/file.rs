//! Reads a policy's file, and hashes the files that it names.

use std::{collections::BTreeMap, num::NonZeroUsize, path::Path};

use globset::{Glob, GlobMatcher};
use ledger_schema::{Digest, KeyId, StageName, StagePath, body::Verdict};
use serde::Deserialize;

use crate::{
    audit::verify::Witnesses,
    base::{
        error::{ErrorKind, Fact, Result},
        os::files,
    },
    store::{keys, objects::Scan},
};

#[derive(Debug, thiserror::Error)]
pub enum PolicyFileError {
    #[error("line {line}: {message}")]
    Syntax { line: usize, message: String },
    #[error("it has no rule")]
    NoRule,
    #[error("[keys] has no {name:?}")]
    UnknownKey { name: String, known: Vec<String> },
    #[error("[stage.{pattern:?}] {flaw}")]
    StageRule { pattern: String, flaw: &'static str },
    #[error("[witnesses] {flaw}")]
    WitnessRule { flaw: &'static str },
    #[error("{path} is not there")]
    MissingFile { path: StagePath },
}

impl Fact for PolicyFileError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenPolicy {
    #[serde(default)]
    keys: BTreeMap<String, String>,
    #[serde(default)]
    stage: BTreeMap<String, WrittenStagePolicy>,
    /// The stage that must have made each file.
    #[serde(default)]
    files: BTreeMap<StagePath, String>,
    witnesses: Option<WrittenWitnesses>,
    #[serde(default)]
    accept_revoked: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenStagePolicy {
    signers: Option<Vec<String>>,
    replays: Option<NonZeroUsize>,
    replayers: Option<Vec<String>>,
    sealed: Option<bool>,
    coverage: Option<f64>,
    weakest: Option<Verdict>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenWitnesses {
    keys: Vec<String>,
    quorum: Option<NonZeroUsize>,
}

pub struct Policy {
    /// Every key that the policy knows.
    pub(super) keys: Vec<NamedKey>,
    pub(super) stages: Vec<StagePolicy>,
    pub(super) files: Vec<FilePolicy>,
    pub(super) witnesses: Option<Witnesses>,
    /// Whether what a key signed before its revocation still counts.
    pub(super) accepts_revoked: bool,
}

#[derive(Clone)]
pub(super) struct NamedKey {
    pub name: String,
    pub id: KeyId,
}

/// A pattern for the names of stages. The name of a sweep matches each of its points.
pub(super) struct StagePattern {
    pub text: String,
    matcher: GlobMatcher,
}

pub(super) struct StagePolicy {
    pub pattern: StagePattern,
    pub signers: Option<Vec<NamedKey>>,
    pub replays: Option<ReplayPolicy>,
}

pub(super) struct ReplayPolicy {
    pub least_keys: usize,
    pub replayers: Vec<NamedKey>,
    pub must_be_sealed: bool,
    /// The share of a training's steps that a spot check must cover. With none, only a whole replay counts.
    pub coverage: Option<f64>,
    pub weakest: Verdict,
}

pub(super) struct FilePolicy {
    pub path: StagePath,
    pub digest: Digest,
    pub maker: StagePattern,
}

impl FilePolicy {
    /// Says whether a run of `stage` that has `written` these paths and digests is a maker of the file.
    pub fn is_made_by(&self, stage: &StageName, mut written: impl Iterator<Item = (String, Digest)>) -> bool {
        self.maker.matches(stage.as_str()) && written.any(|(_, digest)| digest == self.digest)
    }
}

impl StagePattern {
    fn new(text: &str) -> Result<Self, PolicyFileError> {
        match Glob::new(text) {
            Ok(glob) => Ok(Self { text: text.to_owned(), matcher: glob.compile_matcher() }),
            Err(_) => Err(PolicyFileError::StageRule { pattern: text.to_owned(), flaw: "is no pattern" }),
        }
    }

    pub fn matches(&self, name: &str) -> bool {
        let sweep = name.split_once('@').map_or(name, |(sweep, _)| sweep);
        self.matcher.is_match(name) || self.matcher.is_match(sweep)
    }
}

impl Policy {
    pub fn read(path: &Path) -> Result<Self> {
        let text = files::read_text(path)?;
        Self::parse(&text, files::parent(path)).map_err(|error| error.at(path.display()))
    }

    /// Reads the text of a policy that lies in `folder`.
    fn parse(text: &str, folder: &Path) -> Result<Self> {
        let written: WrittenPolicy = toml::from_str(text).map_err(|error| {
            let start = error.span().map_or(0, |span| span.start);
            let line = text.bytes().take(start).filter(|&byte| byte == b'\n').count() + 1;
            PolicyFileError::Syntax { line, message: error.message().trim_end().to_owned() }
        })?;
        if written.stage.is_empty() && written.files.is_empty() && written.witnesses.is_none() {
            return Err(PolicyFileError::NoRule.into());
        }

        let mut named_keys = Vec::new();
        for (name, given) in written.keys {
            let key = keys::verifier(&key_or_its_file(&given, folder), &format!("the key {name}"))?;
            named_keys.push(NamedKey { name, id: key.key().id() });
        }
        let mut stages = Vec::new();
        for (pattern, stage) in written.stage {
            stages.push(stage.resolve(&pattern, &named_keys)?);
        }
        let mut files = Vec::new();
        for (path, maker) in written.files {
            let scan = Scan::of_everything(&path, Path::new(path.as_str()))?;
            let scan = scan.ok_or_else(|| PolicyFileError::MissingFile { path: path.clone() })?;
            files.push(FilePolicy { path, digest: scan.artifact.digest, maker: StagePattern::new(&maker)? });
        }
        let witnesses = written.witnesses.map(|witnesses| witnesses.resolve(folder)).transpose()?;
        Ok(Self { keys: named_keys, stages, files, witnesses, accepts_revoked: written.accept_revoked })
    }
}

/// A key's file is sought beside the policy. The working folder may be the very project that is being judged.
fn key_or_its_file(given: &str, folder: &Path) -> String {
    let is_key = given.matches('+').count() >= 2;
    if is_key { given.to_owned() } else { folder.join(given).to_string_lossy().into_owned() }
}

impl WrittenStagePolicy {
    fn resolve(self, pattern: &str, keys: &[NamedKey]) -> Result<StagePolicy, PolicyFileError> {
        let flawed = |flaw| Err(PolicyFileError::StageRule { pattern: pattern.to_owned(), flaw });
        let says_how = self.replayers.is_some()
            || self.sealed.is_some()
            || self.coverage.is_some()
            || self.weakest.is_some();
        if self.replays.is_none() && says_how {
            return flawed("says how it must be replayed, but has no `replays`");
        }
        if self.replays.is_none() && self.signers.is_none() {
            return flawed("has neither `signers` nor `replays`");
        }
        if self.coverage.is_some_and(|share| !(share > 0.0 && share <= 1.0)) {
            return flawed("has a `coverage` that is not above 0 and at most 1");
        }
        let weakest = self.weakest.unwrap_or(Verdict::SameBehaviour);
        if weakest > Verdict::SameBehaviour {
            return flawed("has a `weakest` that is no verdict of a whole replay that passed");
        }

        let replayers = match &self.replayers {
            Some(names) => keys_named(names, keys)?,
            None => keys.to_vec(),
        };
        let replays = self.replays.map(|least_keys| ReplayPolicy {
            least_keys: least_keys.get(),
            replayers,
            must_be_sealed: self.sealed == Some(true),
            coverage: self.coverage,
            weakest,
        });
        if replays.as_ref().is_some_and(|replays| replays.least_keys > replays.replayers.len()) {
            return flawed("asks for replays by more keys than it names");
        }
        let signers = self.signers.map(|names| keys_named(&names, keys)).transpose()?;
        Ok(StagePolicy { pattern: StagePattern::new(pattern)?, signers, replays })
    }
}

fn keys_named(names: &[String], keys: &[NamedKey]) -> Result<Vec<NamedKey>, PolicyFileError> {
    let mut named = Vec::new();
    for name in names {
        let Some(key) = keys.iter().find(|key| key.name == *name) else {
            let known = keys.iter().map(|key| key.name.clone()).collect();
            return Err(PolicyFileError::UnknownKey { name: name.clone(), known });
        };
        named.push(key.clone());
    }
    Ok(named)
}

impl WrittenWitnesses {
    fn resolve(self, folder: &Path) -> Result<Witnesses> {
        let mut witnesses = Witnesses::default();
        for given in &self.keys {
            let key = keys::witness(&key_or_its_file(given, folder))?;
            // A key that is given twice would count twice towards the quorum.
            if witnesses.keys.iter().any(|earlier| earlier.key() == key.key()) {
                return Err(PolicyFileError::WitnessRule { flaw: "has one key twice" }.into());
            }
            witnesses.keys.push(key);
        }
        witnesses.quorum = self.quorum.map_or(self.keys.len().max(1), NonZeroUsize::get);
        if witnesses.quorum > witnesses.keys.len() {
            return Err(PolicyFileError::WitnessRule { flaw: "has fewer keys than its quorum" }.into());
        }
        Ok(witnesses)
    }
}
