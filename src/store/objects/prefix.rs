//! The start of a digest, as a user types it.

use std::{collections::BTreeSet, fs};

use ledger_schema::{Digest, ObjectRef, ObjectType, manifest};

use super::Objects;
use crate::base::error::{Doing as _, Error, Result};

const SHORTEST: usize = 6;

pub struct DigestPrefix(String);

impl DigestPrefix {
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text.trim().trim_start_matches("sha256:").to_ascii_lowercase();
        ((SHORTEST..=64).contains(&digits.len()) && digits.bytes().all(|byte| byte.is_ascii_hexdigit()))
            .then_some(Self(digits))
    }

    pub fn starts(&self, digest: &Digest) -> bool {
        digest.to_string().starts_with(&self.0)
    }

    /// The one of `matching`, which were found in `place`.
    pub fn choose(&self, matching: BTreeSet<Digest>, place: &str) -> Result<Digest> {
        match matching.first() {
            Some(&digest) if matching.len() == 1 => Ok(digest),
            Some(_) => Err(Error::bad_input(format!("{} digests start with {}", matching.len(), self.0))
                .old_hint("give more of it")),
            None => Err(Error::bad_input(format!(
                "there is no file {0}, and {place} has no digest that starts so",
                self.0
            ))
            .old_hint("`stagelog show STAGE` lists a stage's digests")),
        }
    }
}

impl Objects {
    /// The stored object whose digest starts so. One that reads as a manifest is taken for a folder.
    pub fn by_prefix(&self, prefix: &DigestPrefix) -> Result<ObjectRef> {
        let (folder, entries) =
            (&prefix.0[..2], fs::read_dir(self.folder.join(&prefix.0[..2])).into_iter().flatten().flatten());
        let digests =
            entries.filter_map(|entry| format!("{folder}{}", entry.file_name().to_str()?).parse().ok());
        let digest = prefix.choose(digests.filter(|digest| prefix.starts(digest)).collect(), "the store")?;
        let (path, mut start) = (self.path(&digest), [0; 12]);
        let file = fs::File::open(&path).doing("read", &path)?;
        let object =
            ObjectRef { r#type: ObjectType::File, digest, size: file.metadata().doing("read", &path)?.len() };
        let may_be_folder =
            std::io::Read::read_exact(&mut &file, &mut start).is_ok() && start == *br#"{"entries":["#;
        let is_folder = may_be_folder && manifest::decode(&self.read(&object)?).is_ok();
        Ok(ObjectRef { r#type: if is_folder { ObjectType::Tree } else { ObjectType::File }, ..object })
    }
}
