//! Reads and makes the user's private key, which lives outside every ledger, and reads the public keys that users
//! name.

use std::{
    fs,
    io::{self, Write as _},
    os::unix::fs::PermissionsExt as _,
    path::{Path, PathBuf},
    str::FromStr,
};

use ledger_schema::{PrivateKey, PublicKey, VerifierKey, WitnessKey};

use crate::{
    base::{
        error::{Doing as _, ErrorKind, Fact, Result},
        notice, os,
        os::files,
    },
    host::http,
};

/// The first line of every private key in PEM has these words.
const PEM_MARK: &str = "PRIVATE KEY";

/// A key could not be found or read. No message repeats what the user gave for a key, in case it is a private one.
#[derive(Debug, thiserror::Error)]
pub enum KeyFileError {
    #[error("there is no home folder for a key")]
    NoHomeFolder,
    #[error("a key was given where its path belongs")]
    KeyInsteadOfPath,
    #[error("there is no key at {}", path.display())]
    Missing { path: PathBuf },
    #[error("{} is not an Ed25519 private key in PKCS#8 PEM", path.display())]
    NotPrivateKey { path: PathBuf },
    /// `needer` is the flag or command that takes the key.
    #[error("{needer} needs a verifier key (name+hash+key), or a file that holds one{}", given.remark())]
    NotVerifierKey { needer: String, given: NotAPublicKey },
    #[error("--witness needs a witness's key (name+hash+key), or a file that holds one{}", given.remark())]
    NotWitnessKey { given: NotAPublicKey },
}

impl Fact for KeyFileError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::BadInput
    }
}

/// What the user seems to have given instead of a public key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NotAPublicKey {
    Empty,
    PrivateKey,
    Url,
    MissingFile,
    Malformed,
}

impl NotAPublicKey {
    /// `given` is what the user typed. `text` is the same, or else the content of the file that it names, and is
    /// trimmed.
    fn diagnose(given: &str, text: &str) -> Self {
        if text.is_empty() {
            Self::Empty
        } else if text.contains(PEM_MARK) {
            Self::PrivateKey
        } else if http::is_url(text) {
            Self::Url
        } else if text == given && !given.contains('+') {
            // Every public key has a plus sign in it, so this was meant as a path.
            Self::MissingFile
        } else {
            Self::Malformed
        }
    }

    fn remark(self) -> &'static str {
        match self {
            Self::Empty => "; it is empty",
            Self::PrivateKey => "; that is a private key, which must not be shared",
            Self::Url => "; that is a URL",
            Self::MissingFile => "; there is no such file",
            Self::Malformed => "",
        }
    }
}

/// A private key, and the file that it came from.
#[derive(Clone)]
pub struct Key {
    pub private: PrivateKey,
    pub path: PathBuf,
}

/// Returns where the private key is, or will be: at the path that the user gave, or in their configuration folder.
pub fn locate(given: Option<&Path>) -> Result<PathBuf> {
    if let Some(path) = given {
        return Ok(path.to_owned());
    }
    let configuration = match os::variable("XDG_CONFIG_HOME").map(PathBuf::from) {
        Some(folder) if folder.is_absolute() => folder,
        _ => std::env::home_dir().ok_or(KeyFileError::NoHomeFolder)?.join(".config"),
    };
    Ok(configuration.join("stagelog/key.pem"))
}

/// Reads the private key at `path`, if there is one.
pub fn load(path: &Path) -> Result<Option<Key>> {
    // Any other message would print the path, and with it the key.
    if path.to_string_lossy().contains(PEM_MARK) {
        return Err(KeyFileError::KeyInsteadOfPath.into());
    }
    let Some(metadata) = files::if_present(fs::metadata(path)).doing("read", path)? else { return Ok(None) };
    let Some(private) = PrivateKey::from_pem(files::read_text(path)?.trim()) else {
        return Err(KeyFileError::NotPrivateKey { path: path.to_owned() }.into());
    };
    if metadata.permissions().mode() & 0o077 != 0 {
        notice::warn(format_args!("others can read the key {0}; `chmod 600 {0}` stops that", path.display()));
    }
    Ok(Some(Key { private, path: path.to_owned() }))
}

/// Reads the private key at `path`, which must be there.
pub fn require(path: &Path) -> Result<Key> {
    load(path)?.ok_or_else(|| KeyFileError::Missing { path: path.to_owned() }.into())
}

/// Reads the private key at `path`, or makes one there and says so.
pub fn load_or_create(path: &Path) -> Result<Key> {
    if let Some(key) = load(path)? {
        return Ok(key);
    }
    let folder = files::parent(path);
    files::create_folder(folder)?;
    // A temporary file has mode 600 from the start.
    let mut draft = tempfile::NamedTempFile::new_in(folder).doing("write in", folder)?;
    let pem = PrivateKey::from_seed(os::random()).to_pem();
    draft.write_all(pem.as_bytes()).doing("write", path)?;
    draft.as_file().sync_all().doing("write", path)?;
    match draft.persist_noclobber(path) {
        Ok(_) => notice::note(format_args!("made a signing key at {}; keep a copy of it", path.display())),
        // Another process has made a key meanwhile, and both use that one.
        Err(failure) if failure.error.kind() == io::ErrorKind::AlreadyExists => {}
        Err(failure) => return Err(failure).doing("write", path),
    }
    files::sync_upward(folder)?;
    require(path)
}

/// Reads the value of `--trust`, which is a verifier key or a file that holds one.
pub fn trusted(given: &str) -> Result<PublicKey> {
    Ok(verifier(given, "--trust")?.key())
}

/// Reads a verifier key, or a file that holds one. `needer` is the flag or command that takes it.
pub fn verifier(given: &str, needer: &str) -> Result<VerifierKey> {
    read_public(given, |given| KeyFileError::NotVerifierKey { needer: needer.to_owned(), given })
}

/// Reads a witness's key, or a file that holds one.
pub fn witness(given: &str) -> Result<WitnessKey> {
    read_public(given, |given| KeyFileError::NotWitnessKey { given })
}

fn read_public<K: FromStr>(given: &str, refusal: impl FnOnce(NotAPublicKey) -> KeyFileError) -> Result<K> {
    let path = Path::new(given);
    let text = if path.is_file() { files::read_text(path)? } else { given.to_owned() };
    let text = text.trim();
    text.parse().map_err(|_| refusal(NotAPublicKey::diagnose(given, text)).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_key_is_for_its_owner_alone_and_is_made_once() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("keys/key.pem");
        assert!(load(&path).unwrap().is_none());
        let made = load_or_create(&path).unwrap();
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0);
        assert!(load_or_create(&path).unwrap().private.public() == made.private.public());
    }

    #[test]
    fn a_private_key_in_the_wrong_place_is_never_repeated() {
        let pem = PrivateKey::from_seed([1; 32]).to_pem().to_string();
        let secret = pem.lines().nth(1).unwrap();
        for error in [load(Path::new(&pem)).err().unwrap(), trusted(&pem).err().unwrap()] {
            assert!(!error.to_string().contains(secret));
        }
    }

    #[test]
    fn what_is_no_public_key_is_told_apart() {
        let diagnose = NotAPublicKey::diagnose;
        assert_eq!(diagnose("empty.key", ""), NotAPublicKey::Empty);
        assert_eq!(diagnose("founder.key", "founder.key"), NotAPublicKey::MissingFile);
        assert_eq!(diagnose("founder.key", "other text"), NotAPublicKey::Malformed);
        assert_eq!(diagnose("name+cut", "name+cut"), NotAPublicKey::Malformed);
    }
}
