//! The ways in which an event can break the rules of a ledger.

use ledger_schema::{
    Digest, KeyId, LedgerId, RunId, StageName, StagePath,
    body::{BodyError, Check, Role, StageRule},
};

use super::UnmetRule;
use crate::{StoreError, protocol::Standing};

/// Why an event may not stand where it does. Each message follows the words "event N".
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Violation {
    #[error("should create the ledger, signed by the key that it names")]
    NoFounding,
    #[error("creates the ledger a second time")]
    SecondFounding,
    #[error("belongs to another ledger, {0}")]
    OtherLedger(LedgerId),
    #[error("is signed by key {0:.16}, which this ledger has not admitted")]
    NotAdmitted(KeyId),
    #[error("is signed by key {0:.16}, which event {1} rotated or revoked")]
    Ended(KeyId, u64),
    #[error("is signed by key {0:.16}, which lacks the role {1}")]
    LacksRole(KeyId, Role),
    #[error("{0}")]
    BadKeyChange(&'static str),
    #[error(
        "is number {found} of its chain where number {expected} belongs: events were dropped, repeated or swapped"
    )]
    OutOfSequence { expected: u64, found: u64 },
    #[error("does not follow from the previous event of its chain")]
    BrokenChain,
    #[error("must name a checkpoint if it is the first of its chain, and only then")]
    MisplacedCheckpoint,
    #[error(
        "was signed after a checkpoint of {0} events that the log before it does not match: events were dropped, changed or swapped"
    )]
    UnknownCheckpoint(u64),
    #[error("is malformed: {0}")]
    BadBody(#[from] BodyError),
    #[error("is malformed: its detached body is not a reference to canonical JSON")]
    BadReference,
    #[error("keeps its body in object {0}, which is missing or damaged")]
    LostBody(Digest),
    #[error("has the critical kind {0:?}, which this build does not know")]
    UnknownCritical(String),
    #[error("is asserted, and so cannot be critical")]
    AssertedCritical,
    #[error("names no stage")]
    NoStage,
    #[error("finishes a stage that its signer did not start")]
    NotStarted,
    #[error("lists other files than its stage's spec declares")]
    Undeclared,
    #[error("declares {0}, which is not inside the project, as an output or a working folder")]
    Outside(StagePath),
    #[error("reuses engine {0:.16}, which was neither adopted, nor built with a passed contract check")]
    UnfoundedReuse(Digest),
    #[error("takes engine {0:.16} from event {1}, which neither adopted it nor built it by the same recipe")]
    WrongOrigin(Digest, u64),
    #[error("installs engine {0:.16}, which has not passed a {1}")]
    UncheckedInstall(Digest, Check),
    #[error("starts a stage that requires the lock {0}, which its host had not seen")]
    Unlocked(StageName),
    #[error("gives a source a phase or a lock that the log does not bear out: {0}")]
    UnearnedPhase(Standing),
    #[error("finishes its stage with another source than it reported")]
    SwappedSource,
    #[error("reuses the run {0:.8}, {1}")]
    FalseReuse(RunId, &'static str),
    #[error("has metrics, although its stage's spec declares none")]
    UndeclaredMetrics,
    #[error("does not name one run for each rule of its spec")]
    UnjudgedRules,
    #[error("starts a stage against its rule that {0}: {1}")]
    BrokenRule(Box<StageRule>, UnmetRule),
    #[error("could not be checked: {0}")]
    Store(#[from] StoreError),
}
