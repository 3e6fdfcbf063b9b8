//! Events about container images.

use std::{collections::BTreeMap, fmt, str::FromStr};

use crate::{
    Digest, ObjectRef,
    text::{InvalidText, string_value},
};

/// A digest as OCI writes it: `sha256:` and 64 hex digits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct OciDigest(pub Digest);

impl fmt::Display for OciDigest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("sha256:")?;
        self.0.fmt(f)
    }
}

impl FromStr for OciDigest {
    type Err = InvalidText;

    fn from_str(text: &str) -> Result<Self, InvalidText> {
        let digest = text.strip_prefix("sha256:").and_then(|digits| digits.parse().ok());
        digest.map(Self).ok_or_else(|| InvalidText::new(text, "`sha256:` and 64 lowercase hex digits"))
    }
}

string_value!(OciDigest, { "pattern": "^sha256:[0-9a-f]{64}$" });

record! {
    /// A reference that can move was resolved to an image that cannot.
    ImageResolved {
        /// What was asked for, such as `tooling:latest`.
        pub reference: String,
        /// The id by which the engine runs it: one of the two digests, by the engine's store.
        pub id: OciDigest,
        /// The digest of the image's configuration.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub config_digest: Option<OciDigest>,
        /// The digest of its manifest, by which a registry knows it.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub manifest_digest: Option<OciDigest>,
        /// Such as `linux/amd64`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub platform: Option<String>,
    }
}

record! {
    /// An image was built on a pinned base, with no network.
    ImageBuilt {
        /// The id of the base.
        pub base: OciDigest,
        /// The name that the new image was given.
        pub tag: String,
        /// Its id. That covers times, so a rebuild has another.
        pub id: OciDigest,
        /// The digest of its configuration, if that is not its id. Another kind of store knows it by this.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub config_digest: Option<OciDigest>,
        /// The SHA-256 of each file that the build was given, by name.
        pub context: BTreeMap<String, Digest>,
        /// A JSON object that describes each of its files, and its configuration, without times.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub files: Option<ObjectRef>,
    }
}
