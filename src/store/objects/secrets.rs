//! Keeps declared secrets, and the signing key, out of the ledger.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::ffi::OsStringExt as _,
    path::Path,
};

use aho_corasick::AhoCorasick;

use super::SecretError;
use crate::{
    base::{
        error::{Doing as _, Result},
        os::{self, files::Stamp},
    },
    store::bucket,
};

/// Files are not searched for a shorter value, which would turn up in them by chance. It is still masked in logs.
const SHORTEST_SOUGHT_BYTES: usize = 8;

/// The variable with the token of a ledger's server. It is a secret of every stage, declared or not.
pub const SERVER_TOKEN: &str = "STAGELOG_TOKEN";

#[derive(Clone, Default)]
pub struct Secrets {
    /// The names of the variables, in the order of the patterns in `values`.
    names: Vec<String>,
    /// Finds the values of the variables. It is `None` if there are none.
    values: Option<AhoCorasick>,
    key_file: Option<Stamp>,
}

impl Secrets {
    /// Takes the values of the variables `names`, which must all be set, and of those that give access to a ledger.
    pub fn from_environment(names: &[String], key_file: Option<&Path>) -> Result<Self> {
        let mut names = names.to_vec();
        for &name in [SERVER_TOKEN].iter().chain(bucket::credentials_in_use()) {
            if os::variable(name).is_some() {
                names.push(name.to_owned());
            }
        }
        let values = searcher_for_values(&names)?;
        let key_metadata = key_file.and_then(|path| fs::metadata(path).ok());
        Ok(Self { names, values, key_file: key_metadata.as_ref().map(Stamp::of) })
    }

    /// Returns the name of a secret whose value is in `reader`.
    pub fn find_in(&self, reader: impl Read) -> io::Result<Option<&str>> {
        let Some(values) = &self.values else { return Ok(None) };
        for found in values.stream_find_iter(reader) {
            let found = found?;
            if found.len() >= SHORTEST_SOUGHT_BYTES {
                return Ok(Some(&self.names[found.pattern()]));
            }
        }
        Ok(None)
    }

    /// Refuses a file that must be neither stored nor hashed.
    pub(super) fn guard(&self, path: &Path, stamp: &Stamp) -> Result<()> {
        if self.key_file.is_some_and(|key| key.is_same_file(stamp)) {
            return Err(SecretError::IsSigningKey { path: path.to_owned() }.into());
        }
        if self.values.is_none() {
            return Ok(());
        }
        let file = File::open(path).doing("read", path)?;
        if let Some(name) = self.find_in(file).doing("read", path)? {
            return Err(SecretError::FoundInFile { path: path.to_owned(), name: name.to_owned() }.into());
        }
        Ok(())
    }

    /// Copies `from` to `to`, with each secret's name in place of its value.
    pub fn mask(&self, mut from: impl Read, mut to: impl Write) -> io::Result<()> {
        let Some(values) = &self.values else {
            io::copy(&mut from, &mut to)?;
            return Ok(());
        };
        values.try_stream_replace_all_with(from, to, |found, _value, to| {
            write!(to, "[secret {}]", self.names[found.pattern()])
        })
    }

    /// Returns `text` with each secret's name in place of its value.
    pub fn masked(&self, text: &str) -> String {
        let mut masked = Vec::new();
        self.mask(text.as_bytes(), &mut masked).expect("memory does not fail");
        String::from_utf8_lossy(&masked).into_owned()
    }
}

/// Reads the variables, and builds a searcher for their values. An empty variable counts as not set.
fn searcher_for_values(names: &[String]) -> Result<Option<AhoCorasick>, SecretError> {
    if names.is_empty() {
        return Ok(None);
    }
    let mut values = Vec::new();
    for name in names {
        match std::env::var_os(name) {
            Some(value) if !value.is_empty() => values.push(value.into_vec()),
            _ => return Err(SecretError::NotSet { name: name.clone() }),
        }
    }
    let searcher = AhoCorasick::new(values).map_err(|source| SecretError::Unsearchable { source })?;
    Ok(Some(searcher))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_secret_is_masked_but_not_sought() {
        let secrets = Secrets {
            names: vec!["PIN".to_owned(), "TOKEN".to_owned()],
            values: Some(AhoCorasick::new(["1234", "long-enough"]).unwrap()),
            key_file: None,
        };
        assert_eq!(secrets.masked("1234, long-enough"), "[secret PIN], [secret TOKEN]");
        assert_eq!(secrets.find_in(&b"1234"[..]).unwrap(), None);
        assert_eq!(secrets.find_in(&b"1234, long-enough"[..]).unwrap(), Some("TOKEN"));
    }

    #[test]
    fn the_signing_key_is_refused_under_any_name() {
        let folder = tempfile::tempdir().unwrap();
        let key = folder.path().join("key.pem");
        let alias = folder.path().join("alias");
        fs::write(&key, "key").unwrap();
        fs::hard_link(&key, &alias).unwrap();

        let secrets = Secrets::from_environment(&[], Some(&key)).unwrap();
        let error = secrets.guard(&alias, &Stamp::of(&alias.metadata().unwrap())).unwrap_err();
        assert!(matches!(error.fact(), Some(SecretError::IsSigningKey { .. })));
    }
}
