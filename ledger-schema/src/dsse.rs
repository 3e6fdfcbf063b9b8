//! DSSE: which bytes a signature covers, and the envelope of an attestation.

use std::fmt::Write as _;

use base64::{Engine as _, prelude::BASE64_STANDARD};

use crate::PrivateKey;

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

/// Signs an in-toto Statement, and gives its envelope.
pub fn envelope(statement: &[u8], key: &PrivateKey) -> serde_json::Value {
    let signature = key.sign(&pae(STATEMENT_PAYLOAD_TYPE, statement));
    serde_json::json!({
        "payloadType": STATEMENT_PAYLOAD_TYPE,
        "payload": BASE64_STANDARD.encode(statement),
        "signatures": [{ "keyid": key.public().id(), "sig": BASE64_STANDARD.encode(signature) }],
    })
}
