//! DSSE: which bytes a signature covers, and the envelope of an attestation.

use std::fmt::Write as _;

use base64::{Engine as _, prelude::BASE64_STANDARD};
use schemars::JsonSchema;
use serde::Serialize;

use crate::{KeyId, PrivateKey};

/// The payload type under which events are signed.
pub const EVENT_PAYLOAD_TYPE: &str = "application/vnd.stagelog.event+json";

/// Returns DSSE's pre-authentication encoding, which is what a signature covers. It includes the type,
/// so an event cannot pose as a checkpoint.
pub fn pae(payload_type: &str, payload: &[u8]) -> Vec<u8> {
    let mut header = String::with_capacity(32 + payload_type.len() + payload.len());
    write!(header, "DSSEv1 {} {payload_type} {} ", payload_type.len(), payload.len()).expect("it is memory");
    let mut encoding = header.into_bytes();
    encoding.extend_from_slice(payload);
    encoding
}

/// The payload type of an in-toto Statement.
pub const STATEMENT_PAYLOAD_TYPE: &str = "application/vnd.in-toto+json";

/// A DSSE envelope around an in-toto Statement.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Envelope {
    /// The Statement, as JSON in base64.
    pub payload: String,
    /// The type of the payload, which is always `application/vnd.in-toto+json`.
    pub payload_type: String,
    /// The signatures over the payload and its type.
    pub signatures: Vec<EnvelopeSignature>,
}

/// One signature of an envelope.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct EnvelopeSignature {
    /// The id of the key that signed.
    pub keyid: KeyId,
    /// The Ed25519 signature of DSSE's pre-authentication encoding, in base64.
    pub sig: String,
}

impl Envelope {
    /// Signs an in-toto Statement.
    pub fn sign(statement: &[u8], key: &PrivateKey) -> Self {
        let signature = key.sign(&pae(STATEMENT_PAYLOAD_TYPE, statement));
        Self {
            payload: BASE64_STANDARD.encode(statement),
            payload_type: STATEMENT_PAYLOAD_TYPE.to_owned(),
            signatures: vec![EnvelopeSignature {
                keyid: key.public().id(),
                sig: BASE64_STANDARD.encode(signature),
            }],
        }
    }
}

/// Does what [`Envelope::sign`] does, and gives the envelope as JSON.
pub fn envelope(statement: &[u8], key: &PrivateKey) -> serde_json::Value {
    serde_json::to_value(Envelope::sign(statement, key)).expect("an envelope is plain JSON")
}
