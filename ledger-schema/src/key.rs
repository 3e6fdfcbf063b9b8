//! Ed25519 keys, and the ways they are written down.

use std::{fmt, str::FromStr};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use ed25519_dalek::{
    Signer as _, SigningKey, VerifyingKey,
    pkcs8::{
        DecodePrivateKey as _, EncodePrivateKey as _, EncodePublicKey as _, KeypairBytes,
        spki::der::pem::LineEnding,
    },
};

use crate::{
    KeyId,
    digest::sha256,
    text::{InvalidText, string_value},
};

/// The signature types that signed notes assign to Ed25519, and to its timestamped cosignatures.
const ED25519: u8 = 0x01;
const COSIGNATURE: u8 = 0x04;

/// A key that signs. Its `Debug` form does not show the secret.
#[derive(Clone, Debug)]
pub struct PrivateKey(SigningKey);

impl PrivateKey {
    /// Derives a key from 32 secret, random bytes.
    pub fn from_seed(seed: [u8; 32]) -> Self {
        Self(SigningKey::from_bytes(&seed))
    }

    /// Reads unencrypted PKCS#8 PEM, as `openssl genpkey -algorithm ed25519` writes it.
    pub fn from_pem(pem: &str) -> Option<Self> {
        SigningKey::from_pkcs8_pem(pem).ok().map(Self)
    }

    /// Writes PKCS#8 PEM, in the version without the public key, which OpenSSL can read.
    pub fn to_pem(&self) -> impl std::ops::Deref<Target = String> + use<> {
        let pair = KeypairBytes { secret_key: self.0.to_bytes(), public_key: None };
        pair.to_pkcs8_pem(LineEnding::LF).expect("an Ed25519 key has a PKCS#8 form")
    }

    /// The key that verifies this one's signatures.
    pub fn public(&self) -> PublicKey {
        PublicKey(self.0.verifying_key())
    }

    pub(crate) fn sign(&self, message: &[u8]) -> [u8; 64] {
        self.0.sign(message).to_bytes()
    }
}

/// A key that verifies. It is never of small order, where one signature would fit any message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PublicKey(VerifyingKey);

impl PublicKey {
    /// Accepts the encoding of a point that is not of small order.
    pub fn from_bytes(bytes: [u8; 32]) -> Option<Self> {
        let key = VerifyingKey::from_bytes(&bytes).ok()?;
        if key.is_weak() { None } else { Some(Self(key)) }
    }

    /// The encoding of RFC 8032.
    pub fn as_bytes(&self) -> &[u8; 32] {
        self.0.as_bytes()
    }

    /// Writes a SubjectPublicKeyInfo in PEM, as OpenSSL and cosign read it.
    pub fn to_pem(&self) -> String {
        self.0.to_public_key_pem(LineEnding::LF).expect("an Ed25519 key has that form")
    }

    /// The id by which events name this key.
    pub fn id(&self) -> KeyId {
        sha256(&[self.as_bytes()]).into()
    }

    /// Verifies by ZIP-215's rule, which gives the same answer alone and in a batch.
    pub(crate) fn verifies(&self, message: &[u8], signature: &[u8; 64]) -> bool {
        ed25519_zebra::VerificationKey::try_from(*self.as_bytes())
            .is_ok_and(|key| key.verify(&signature.into(), message).is_ok())
    }

    /// Verifies by the narrowest rule in use, so that every other verifier will agree.
    pub(crate) fn verifies_strictly(&self, message: &[u8], signature: &[u8; 64]) -> bool {
        self.0.verify_strict(message, &signature.into()).is_ok()
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&BASE64_STANDARD.encode(self.as_bytes()))
    }
}

impl FromStr for PublicKey {
    type Err = InvalidText;

    fn from_str(text: &str) -> Result<Self, InvalidText> {
        let bytes = BASE64_STANDARD.decode(text).ok().and_then(|bytes| bytes.try_into().ok());
        let key = bytes.and_then(Self::from_bytes);
        key.ok_or_else(|| InvalidText::new(text, "a sound Ed25519 public key in base64"))
    }
}

string_value!(PublicKey, { "pattern": "^[A-Za-z0-9+/]{43}=$" });

/// A public key with a name, as C2SP signed notes write it: `name+hash+key`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VerifierKey {
    name: String,
    key: PublicKey,
}

impl VerifierKey {
    /// Names a key.
    pub fn new(name: &str, key: PublicKey) -> Result<Self, InvalidText> {
        if !is_key_name(name) {
            return Err(InvalidText::new(name, "a name without spaces or `+`"));
        }
        Ok(Self { name: name.to_owned(), key })
    }

    /// The name under which the key signs notes.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The key itself.
    pub fn key(&self) -> PublicKey {
        self.key
    }

    /// The four bytes that stand before this key's signatures in a note.
    pub(crate) fn hash(&self) -> [u8; 4] {
        self.hash_as(ED25519)
    }

    fn hash_as(&self, r#type: u8) -> [u8; 4] {
        let [a, b, c, d, ..] = sha256(&[self.name.as_bytes(), &[b'\n', r#type], self.key.as_bytes()]);
        [a, b, c, d]
    }

    fn write_as(&self, r#type: u8, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let typed = BASE64_STANDARD.encode([&[r#type], self.key.as_bytes().as_slice()].concat());
        write!(f, "{}+{}+{typed}", self.name, hex::encode(self.hash_as(r#type)))
    }

    /// Reads `name+hash+key`, where the key must have the signature type `type`.
    fn parse_as(r#type: u8, text: &str) -> Option<Self> {
        // Base64 may hold `+` too, so only the first two of them separate the parts.
        let (name, rest) = text.split_once('+')?;
        let (hash, typed) = rest.split_once('+')?;
        let typed = BASE64_STANDARD.decode(typed).ok()?;
        let key_bytes = typed.strip_prefix(&[r#type])?;
        let key = PublicKey::from_bytes(key_bytes.try_into().ok()?)?;
        let parsed = Self::new(name, key).ok()?;
        // The hash covers the name and the key, so a slip in either is caught here.
        if hex::encode(parsed.hash_as(r#type)) == hash { Some(parsed) } else { None }
    }
}

pub(crate) fn is_key_name(name: &str) -> bool {
    !name.is_empty() && !name.contains(|c: char| c == '+' || c.is_whitespace() || c.is_control())
}

impl fmt::Display for VerifierKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_as(ED25519, f)
    }
}

impl FromStr for VerifierKey {
    type Err = InvalidText;

    fn from_str(text: &str) -> Result<Self, InvalidText> {
        Self::parse_as(ED25519, text)
            .ok_or_else(|| InvalidText::new(text, "an Ed25519 verifier key (name+hash+key)"))
    }
}

/// The named key of a witness. It is written like a [`VerifierKey`], with another type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WitnessKey(VerifierKey);

impl WitnessKey {
    /// Names a key.
    pub fn new(name: &str, key: PublicKey) -> Result<Self, InvalidText> {
        VerifierKey::new(name, key).map(Self)
    }

    /// The name under which the witness cosigns.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The key itself.
    pub fn key(&self) -> PublicKey {
        self.0.key
    }

    pub(crate) fn hash(&self) -> [u8; 4] {
        self.0.hash_as(COSIGNATURE)
    }
}

impl fmt::Display for WitnessKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.write_as(COSIGNATURE, f)
    }
}

impl FromStr for WitnessKey {
    type Err = InvalidText;

    fn from_str(text: &str) -> Result<Self, InvalidText> {
        let key = VerifierKey::parse_as(COSIGNATURE, text).map(Self);
        key.ok_or_else(|| InvalidText::new(text, "a witness's Ed25519 key (name+hash+key)"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_order_keys_are_refused() {
        let mut identity = [0; 32];
        identity[0] = 1;
        assert_eq!(PublicKey::from_bytes(identity), None);
        assert_eq!(PublicKey::from_bytes([0; 32]), None);
    }

    #[test]
    fn keys_survive_their_text_forms() {
        let key = PrivateKey::from_seed([9; 32]);
        assert_eq!(PrivateKey::from_pem(&key.to_pem()).unwrap().public(), key.public());

        let named = VerifierKey::new("lab.example/ledger", key.public()).unwrap();
        assert_eq!(named.to_string().parse(), Ok(named.clone()));
        assert!(named.to_string().replace("lab", "fab").parse::<VerifierKey>().is_err());
        assert!(VerifierKey::new("two words", key.public()).is_err());
    }

    #[test]
    fn a_public_key_is_written_as_openssl_writes_it() {
        // `openssl pkey -pubout` prints these lines for the same private key.
        let expected = [
            "-----BEGIN PUBLIC KEY-----",
            "MCowBQYDK2VwAyEA/RckOFqgx1tk+3jNYC+h2ZH96/drE8WO1wLqyDXp9hg=",
            "-----END PUBLIC KEY-----",
        ];

        let pem = PrivateKey::from_seed([9; 32]).public().to_pem();

        assert_eq!(pem.lines().collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_witness_key_and_a_verifier_key_cannot_pass_for_each_other() {
        let key = PrivateKey::from_seed([9; 32]).public();
        let witness = WitnessKey::new("w", key).unwrap();
        let verifier = VerifierKey::new("w", key).unwrap();
        assert_eq!(witness.to_string().parse(), Ok(witness.clone()));
        assert_ne!(witness.hash(), verifier.hash());
        assert!(witness.to_string().parse::<VerifierKey>().is_err());
        assert!(verifier.to_string().parse::<WitnessKey>().is_err());
        for name in ["", "a+b", "a\u{7}"] {
            assert!(WitnessKey::new(name, key).is_err(), "{name:?}");
        }
    }
}
