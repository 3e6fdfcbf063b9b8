//! Finds an object by the start of its digest, as a user types it.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::Read as _,
};

use ledger_schema::{Digest, ObjectRef, ObjectType, manifest};

use super::{ObjectError, Objects};
use crate::base::error::{Doing as _, Result};

const FEWEST_DIGITS: usize = 6;
const MOST_DIGITS: usize = 64;
const MANIFEST_START: &[u8] = br#"{"entries":["#;

/// The first hex digits of a digest, in lower case.
pub struct DigestPrefix(String);

impl DigestPrefix {
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text.trim().trim_start_matches("sha256:").to_ascii_lowercase();
        let is_hex = digits.bytes().all(|byte| byte.is_ascii_hexdigit());
        if !is_hex || !(FEWEST_DIGITS..=MOST_DIGITS).contains(&digits.len()) {
            return None;
        }
        Some(Self(digits))
    }

    /// Says whether `digest` starts with this prefix.
    pub fn starts(&self, digest: &Digest) -> bool {
        digest.to_string().starts_with(&self.0)
    }

    /// Returns the first of all digests that start with this prefix.
    pub fn lowest_digest(&self) -> Digest {
        format!("{:0<MOST_DIGITS$}", self.0).parse().expect("a prefix is hex digits")
    }

    /// Returns the only digest in `matching`, and fails if there are none or several. `place` says where they were
    /// sought.
    pub fn choose(&self, matching: BTreeSet<Digest>, place: &str) -> Result<Digest> {
        let prefix = self.0.clone();
        let Some(&digest) = matching.first() else {
            return Err(ObjectError::UnknownPrefix { prefix, place: place.to_owned() }.into());
        };
        if matching.len() > 1 {
            return Err(ObjectError::AmbiguousPrefix { prefix, matches: matching.len() }.into());
        }
        Ok(digest)
    }
}

impl Objects {
    /// Returns the stored object whose digest starts with `prefix`. The store does not record an object's type, so
    /// one that reads as a manifest is taken for a folder.
    pub fn by_prefix(&self, prefix: &DigestPrefix) -> Result<ObjectRef> {
        let digest = prefix.choose(self.digests_starting_with(prefix), "the store")?;
        let path = self.path(&digest);
        if !path.exists()
            && let Some(recipe) = self.recipe(&digest)?
        {
            // No manifest is packed.
            return Ok(ObjectRef { r#type: ObjectType::File, digest, size: recipe.size() });
        }
        let mut file = File::open(&path).doing("read", &path)?;
        let size = file.metadata().doing("read", &path)?.len();
        let mut object = ObjectRef { r#type: ObjectType::File, digest, size };

        // A look at the first bytes spares reading a large file into memory.
        let mut start = [0; MANIFEST_START.len()];
        let starts_as_manifest = file.read_exact(&mut start).is_ok() && start == MANIFEST_START;
        if starts_as_manifest && manifest::decode(&self.read(&object)?).is_ok() {
            object.r#type = ObjectType::Tree;
        }
        Ok(object)
    }

    /// Says whether this store is the cache of another. [`Self::by_prefix`] then finds only what was fetched.
    pub fn is_cache(&self) -> bool {
        self.supplier.is_some()
    }

    fn digests_starting_with(&self, prefix: &DigestPrefix) -> BTreeSet<Digest> {
        let subfolder = &prefix.0[..2];
        let mut matching = BTreeSet::new();
        let listings =
            [self.folder.clone(), self.recipes_folder()].map(|folder| fs::read_dir(folder.join(subfolder)));
        for entry in listings.into_iter().flatten().flatten().flatten() {
            let hex = format!("{subfolder}{}", entry.file_name().to_string_lossy());
            if let Ok(digest) = hex.parse()
                && prefix.starts(&digest)
            {
                matching.insert(digest);
            }
        }
        matching
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_has_six_to_sixty_four_hex_digits() {
        assert_eq!(DigestPrefix::parse(" sha256:ABCDEF ").unwrap().0, "abcdef");
        for text in ["abcde", "abcdeg", &"a".repeat(65)] {
            assert!(DigestPrefix::parse(text).is_none(), "{text}");
        }
    }

    #[test]
    fn a_prefix_must_name_exactly_one_digest() {
        let prefix = DigestPrefix::parse("abcdef").unwrap();
        let choose = |texts: &[&str]| prefix.choose(texts.iter().map(Digest::of).collect(), "the store");
        assert_eq!(choose(&["a"]).unwrap(), Digest::of("a"));
        assert!(matches!(choose(&[]).unwrap_err().fact(), Some(ObjectError::UnknownPrefix { .. })));
        assert!(matches!(choose(&["a", "b"]).unwrap_err().fact(), Some(ObjectError::AmbiguousPrefix { .. })));
    }
}
