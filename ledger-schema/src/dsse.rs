//! The part of DSSE that decides which bytes a signature covers.

/// The payload type under which events are signed.
pub const EVENT_PAYLOAD_TYPE: &str = "application/vnd.stagelog.event+json";

/// The pre-authentication encoding. It binds the type, so an event cannot pose as a checkpoint.
pub fn pae(payload_type: &str, payload: &[u8]) -> Vec<u8> {
    let header = format!("DSSEv1 {} {payload_type} {} ", payload_type.len(), payload.len());
    [header.as_bytes(), payload].concat()
}
