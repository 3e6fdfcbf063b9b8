//! Keeps declared secrets, and the signing key, out of the ledger.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::ffi::OsStringExt as _,
    path::Path,
};

use aho_corasick::AhoCorasick;

use crate::{
    base::{
        error::{Doing as _, Error, Result},
        os::files::Stamp,
    },
    store::bucket,
};

/// A shorter value turns up in files by chance. It is still masked in logs.
const SHORTEST_SOUGHT: usize = 8;

/// It is a secret of every stage, declared or not.
pub const SERVER_TOKEN: &str = "STAGELOG_TOKEN";

#[derive(Default)]
pub struct Secrets {
    names: Vec<String>,
    values: Option<AhoCorasick>,
    key_file: Option<Stamp>,
}

impl Secrets {
    /// Takes the values of the variables `names`, which must all be set, and of those that give access to a ledger.
    pub fn from_environment(names: &[String], key_file: Option<&Path>) -> Result<Self> {
        let own = [SERVER_TOKEN].into_iter().chain(bucket::credentials_in_use().iter().copied());
        let own = own.filter(|name| crate::base::os::variable(name).is_some()).map(str::to_owned);
        let names: Vec<_> = names.iter().cloned().chain(own).collect();
        let value = |name: &String| {
            let value = std::env::var_os(name).filter(|value| !value.is_empty());
            let unset = || {
                Error::unavailable(format!("the secret {name} is not set")).old_hint(format!("export {name}"))
            };
            value.map(|value| value.into_vec()).ok_or_else(unset)
        };
        let values = names.iter().map(value).collect::<Result<Vec<_>>>()?;
        let values =
            (!values.is_empty()).then(|| AhoCorasick::new(values)).transpose().map_err(Error::bad_input)?;
        let key_file = key_file.and_then(|path| fs::metadata(path).ok()).as_ref().map(Stamp::of);
        Ok(Self { names, values, key_file })
    }

    /// The name of a secret whose value is in `reader`.
    pub fn find_in(&self, reader: impl Read) -> io::Result<Option<&str>> {
        let Some(values) = &self.values else { return Ok(None) };
        let mut found = values.stream_find_iter(reader);
        let found = found.find(|found| !found.as_ref().is_ok_and(|found| found.len() < SHORTEST_SOUGHT));
        Ok(found.transpose()?.map(|found| self.names[found.pattern()].as_str()))
    }

    /// Refuses a file that must be neither stored nor hashed.
    pub(super) fn guard(&self, path: &Path, stamp: &Stamp) -> Result<()> {
        let refusal = |what| {
            Error::bad_input(format!("{} {what}, which must not enter the ledger", path.display()))
                .old_hint("keep it out of the stage's inputs and outputs, or exclude it")
        };
        if self.key_file.is_some_and(|key| key.is_same_file(stamp)) {
            return Err(refusal("is your signing key".to_owned()));
        }
        if self.values.is_some()
            && let Some(name) = File::open(path).and_then(|file| self.find_in(file)).doing("read", path)?
        {
            return Err(refusal(format!("holds the secret {name}")));
        }
        Ok(())
    }

    /// Copies `from` to `to`, with each secret's name in place of its value.
    pub fn mask(&self, mut from: impl Read, mut to: impl Write) -> io::Result<()> {
        let Some(values) = &self.values else { return io::copy(&mut from, &mut to).map(drop) };
        values.try_stream_replace_all_with(from, to, |found, _, to| {
            write!(to, "[secret {}]", self.names[found.pattern()])
        })
    }

    pub fn masked(&self, text: &str) -> String {
        let mut masked = Vec::new();
        self.mask(text.as_bytes(), &mut masked).expect("memory does not fail");
        String::from_utf8_lossy(&masked).into_owned()
    }
}
