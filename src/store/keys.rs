//! The user's private key. It lives outside every ledger.

use std::{
    fs,
    io::{self, Write as _},
    os::unix::fs::PermissionsExt as _,
    path::{Path, PathBuf},
    str::FromStr,
};

use ledger_schema::{PrivateKey, PublicKey, VerifierKey, WitnessKey};

use crate::base::{
    error::{Doing as _, Error, Result},
    notice, os,
    os::files,
};

/// A private key, and the file that it came from.
#[derive(Clone)]
pub struct Key {
    pub private: PrivateKey,
    pub path: PathBuf,
}

/// Where the key is, or will be: the place that the user gave, or their configuration folder.
pub fn locate(given: Option<&Path>) -> Result<PathBuf> {
    let configured = os::variable("XDG_CONFIG_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    let folder = configured.or_else(|| Some(std::env::home_dir()?.join(".config")));
    let path = given.map(Path::to_owned).or(folder.map(|folder| folder.join("stagelog/key.pem")));
    path.ok_or_else(|| {
        Error::bad_input("there is no home folder for a key").old_hint("set STAGELOG_KEY to a file's path")
    })
}

/// Reads the key at `path`, if there is one.
pub fn load(path: &Path) -> Result<Option<Key>> {
    if path.to_string_lossy().contains("PRIVATE KEY") {
        return Err(Error::bad_input("a key was given where its path belongs")
            .old_hint("put it into a file, and name that"));
    }
    let Some(metadata) = files::if_present(fs::metadata(path)).doing("read", path)? else { return Ok(None) };
    let private = PrivateKey::from_pem(files::read_text(path)?.trim()).ok_or_else(|| {
        Error::bad_input(format!("{} is not an Ed25519 private key in PKCS#8 PEM", path.display()))
            .old_hint("`openssl genpkey -algorithm ed25519` makes one, and so does `stagelog init`")
    })?;
    if metadata.permissions().mode() & 0o077 != 0 {
        notice::warn(format_args!("others can read the key {0}; `chmod 600 {0}` stops that", path.display()));
    }
    Ok(Some(Key { private, path: path.to_owned() }))
}

/// Reads the key at `path`, which must be there.
pub fn require(path: &Path) -> Result<Key> {
    load(path)?.ok_or_else(|| {
        Error::bad_input(format!("there is no key at {}", path.display()))
            .old_hint("name the ledger's key with --key or STAGELOG_KEY; `stagelog key new` makes one")
    })
}

/// Reads the key at `path`, or makes one there and says so.
pub fn load_or_create(path: &Path) -> Result<Key> {
    if let Some(key) = load(path)? {
        return Ok(key);
    }
    let folder = files::parent(path);
    files::create_folder(folder)?;
    // A temporary file has mode 600 from the start, and only one of many racers gets the name.
    let mut file = tempfile::NamedTempFile::new_in(folder).doing("write in", folder)?;
    let pem = PrivateKey::from_seed(os::random()).to_pem();
    file.write_all(pem.as_bytes()).and_then(|()| file.as_file().sync_all()).doing("write", path)?;
    match file.persist_noclobber(path) {
        Ok(_) => notice::note(format_args!("made a signing key at {}; keep a copy of it", path.display())),
        Err(lost) if lost.error.kind() == io::ErrorKind::AlreadyExists => {}
        Err(lost) => return Err(lost).doing("write", path),
    }
    files::sync_upward(folder)?;
    require(path)
}

/// Reads a public key as users give it: a verifier key, or a file that holds one.
pub fn trusted(given: &str) -> Result<PublicKey> {
    verifier(given, "--trust").map(|key| key.key())
}

/// Like [`trusted`], with its name. `needer` is the flag or command that takes it.
pub fn verifier(given: &str, needer: &str) -> Result<VerifierKey> {
    public(given, &format!("{needer} needs a verifier key"), "its holder gets it from `stagelog key show`")
}

pub fn witness(given: &str) -> Result<WitnessKey> {
    public(given, "--witness needs a witness's key", "its keeper gets it from `stagelog witness key`")
}

fn public<K: FromStr>(given: &str, need: &str, hint: &str) -> Result<K> {
    let text =
        if Path::new(given).is_file() { files::read_text(Path::new(given))? } else { given.to_owned() };
    // The text is not repeated, in case it is a private key.
    text.trim().parse().map_err(|_| {
        let absent = match text.trim() {
            "" => "; it is empty",
            text if text.contains("PRIVATE KEY") => "; that is a private key, which must not be shared",
            text if crate::host::download::is_url(text) => "; that is a URL",
            _ if text == given && !given.contains('+') => "; there is no such file",
            _ => "",
        };
        Error::bad_input(format!("{need} (name+hash+key), or a file that holds one{absent}")).old_hint(hint)
    })
}
