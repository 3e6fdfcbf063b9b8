//! Digests and random ids. Each has its own type, so one cannot be passed for another.

use sha2::{Digest as _, Sha256};

/// Defines a fixed-length byte string that is written as lowercase hex.
macro_rules! hex_bytes {
    ($(#[$doc:meta])* $name:ident, $bytes:literal, $digits:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name([u8; $bytes]);

        impl $name {
            /// The raw bytes.
            pub fn as_bytes(&self) -> &[u8; $bytes] {
                &self.0
            }
        }

        impl From<[u8; $bytes]> for $name {
            fn from(bytes: [u8; $bytes]) -> Self {
                Self(bytes)
            }
        }

        /// A precision abbreviates: `{:.12}` prints the first twelve digits.
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let mut digits = [0; $digits];
                hex::encode_to_slice(self.0, &mut digits).expect("two digits a byte");
                f.pad(str::from_utf8(&digits).expect("hex is ASCII"))
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::InvalidText;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let mut bytes = [0; $bytes];
                // The decoder would also take capitals, and `0x` before the digits.
                let has_capital = text.bytes().fold(false, |any, byte| any | byte.is_ascii_uppercase());
                if text.len() == $digits && !has_capital && hex::decode_to_slice(text, &mut bytes).is_ok() {
                    return Ok(Self(bytes));
                }
                Err($crate::InvalidText::new(text, concat!($digits, " lowercase hex digits")))
            }
        }

        $crate::text::string_value!($name, { "pattern": concat!("^[0-9a-f]{", $digits, "}$") });
    };
}
pub(crate) use hex_bytes;

hex_bytes!(
    /// The SHA-256 of some bytes, as `sha256sum` prints it.
    Digest, 32, 64
);
hex_bytes!(
    /// The SHA-256 of a 32-byte Ed25519 public key.
    KeyId, 32, 64
);
hex_bytes!(
    /// Names a ledger. Every event repeats it, so none can be moved to another ledger.
    LedgerId, 16, 32
);
hex_bytes!(
    /// Names one invocation of a command, which may span several processes and hosts.
    RunId, 16, 32
);
hex_bytes!(
    /// Names the events that one process signed with one key.
    ChainId, 16, 32
);

impl Digest {
    /// Hashes `bytes`.
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }
}

/// Computes a [`Digest`] piece by piece.
#[derive(Clone, Debug, Default)]
pub struct Hasher(Sha256);

impl Hasher {
    /// Adds the next piece.
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    /// The digest of all pieces so far.
    pub fn finish(self) -> Digest {
        Digest(self.0.finalize().into())
    }
}

/// The SHA-256 of `parts`, joined.
pub(crate) fn sha256(parts: &[&[u8]]) -> [u8; 32] {
    parts.iter().fold(Sha256::new(), Sha256::chain_update).finalize().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

    #[test]
    fn a_digest_has_one_spelling() {
        assert_eq!(Digest::of("abc").to_string(), ABC);
        assert_eq!(ABC.parse(), Ok(Digest::of("abc")));
        assert_eq!(format!("{:.6}", Digest::of("abc")), "ba7816");
        for wrong in [
            &ABC.to_uppercase(),
            &ABC[1..],
            &format!("{ABC}00"),
            &format!("0x{ABC}"),
            &format!("0x{}", &ABC[2..]),
            "",
        ] {
            assert!(wrong.parse::<Digest>().is_err(), "{wrong}");
        }
    }
}
