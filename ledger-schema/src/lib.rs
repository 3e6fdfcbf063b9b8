//! The bytes of a stagelog ledger: events, signatures, Merkle proofs and checkpoints.
//!
//! Invariant: this crate does no I/O and reads no clock or source of randomness. It is enough,
//! on its own, to write a verifier. `docs/reference/format.md` specifies the same bytes in prose.
//!
//! ```
//! use ledger_schema::{Chain, ChainId, Draft, Entry, LedgerId, PrivateKey, RunId, merkle::Tree};
//!
//! let key = PrivateKey::from_seed([7; 32]);
//! let (ledger, run) = (LedgerId::from([1; 16]), RunId::from([2; 16]));
//! let mut chain = Chain::new(ledger, run, ChainId::from([3; 16]), key.public().id());
//! let mut tree = Tree::default();
//!
//! let draft = Draft::asserted("x.noted", r#"{"text": "hello"}"#)?;
//! let time = "2026-01-02T03:04:05Z".parse()?;
//! let signed = chain.link(draft, time, || tree.head())?.sign(&key);
//!
//! let entry = Entry::parse(signed.line().as_bytes())?;
//! assert!(entry.is_signed_by(&key.public()));
//! tree.push(entry.leaf());
//! assert_eq!(tree.head().size, 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod body;
pub mod canonical;
mod chain;
mod checkpoint;
mod digest;
pub mod dsse;
mod entry;
mod event;
mod key;
pub mod manifest;
pub mod merkle;
mod name;
mod note;
mod object;
mod text;
pub mod tiles;

pub use body::Body;
pub use chain::{Chain, Draft, DraftError, Unsigned};
pub use checkpoint::Checkpoint;
pub use digest::{ChainId, Digest, Hasher, KeyId, LedgerId, RunId};
pub use entry::{Entry, EntryError, MAX_ENTRY_BYTES, first_forgery};
pub use event::{Event, FORMAT_VERSION, Time};
pub use key::{PrivateKey, PublicKey, VerifierKey, WitnessKey};
pub use name::{StageName, StagePath};
pub use note::{Note, NoteError};
pub use object::{Artifact, ContentVersion, ObjectRef, ObjectType};
pub use text::InvalidText;
