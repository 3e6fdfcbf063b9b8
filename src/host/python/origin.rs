//! Reads where a package came from, and keeps credentials out of that.

use std::{fs, path::Path};

use ledger_schema::body::{OriginKind, PackageOrigin};
use reqwest::Url;
use serde_json::Value;

use crate::base::os::files;

/// Reads the `direct_url.json` in a package's folder of metadata. A package that has none came from an index.
pub fn of_distribution(description: &Path) -> PackageOrigin {
    let mut origin = PackageOrigin::builder().kind(OriginKind::Index).build();
    let text = fs::read(description.join("direct_url.json")).unwrap_or_default();
    let Ok(direct) = serde_json::from_slice::<Value>(&text) else { return origin };
    let string = |value: &Value| value.as_str().map(str::to_owned);

    origin.url = direct["url"].as_str().and_then(without_credentials);
    origin.subdirectory = string(&direct["subdirectory"]);
    if let Some(vcs) = direct.get("vcs_info") {
        origin.kind = OriginKind::Vcs;
        origin.vcs = string(&vcs["vcs"]);
        origin.commit = string(&vcs["commit_id"]);
    } else if let Some(folder) = direct.get("dir_info") {
        origin.kind = if folder["editable"] == true { OriginKind::Editable } else { OriginKind::Directory };
    } else {
        let archive = &direct["archive_info"];
        // `hash` is the older form of `hashes`.
        let older = archive["hash"].as_str().and_then(|hash| hash.strip_prefix("sha256="));
        origin.kind = OriginKind::Archive;
        origin.sha256 = archive["hashes"]["sha256"].as_str().or(older).map(str::to_owned);
    }
    origin
}

/// Returns a URL without its user, password, query and fragment, and without the token of a conda channel. Text that
/// is no URL gives `None`, because nothing tells where its secrets are.
pub fn without_credentials(text: &str) -> Option<String> {
    let mut url = Url::parse(text).ok()?;
    // A user's name may be a token. `git` is the one that every host of repositories has. Both calls fail only for
    // a URL that can have no user.
    if url.username() != "git" {
        let _ = url.set_username("");
    }
    let _ = url.set_password(None);
    url.set_query(None);
    url.set_fragment(None);
    if url.scheme() != "file"
        && let Some((before, token_and_rest)) = url.path().split_once("/t/")
        && let Some((_, rest)) = token_and_rest.split_once('/')
        && (rest.ends_with(".conda") || rest.ends_with(".tar.bz2"))
    {
        let path = format!("{before}/{rest}");
        url.set_path(&path);
    }
    Some(url.into())
}

/// Says whether Python executes this line of a `.pth` file.
pub fn is_import(line: &str) -> bool {
    line.starts_with("import ") || line.starts_with("import\t")
}

/// Returns the folders that a `.pth` file, or the finder of an editable install, lets Python import from.
pub fn import_paths(file: &Path) -> Vec<String> {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let mut folders = Vec::new();
    if name.ends_with(".pth") {
        for line in fs::read_to_string(file).unwrap_or_default().lines().map(str::trim_end) {
            if !line.is_empty() && !line.starts_with('#') && !is_import(line) {
                let folder = files::parent(file).join(line);
                folders.push(folder.canonicalize().unwrap_or(folder));
            }
        }
    } else if name.starts_with("__editable__") {
        // setuptools writes a line such as `MAPPING = {'name': '/source/name'}`.
        let text = fs::read_to_string(file).unwrap_or_default();
        let mapping = text.lines().find(|line| line.starts_with("MAPPING")).unwrap_or_default();
        let modules = mapping.split('\'').filter(|word| word.starts_with('/'));
        folders.extend(modules.map(|module| files::parent(Path::new(module)).to_owned()));
    }
    folders.dedup();
    folders.iter().map(|folder| folder.to_string_lossy().into_owned()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_form_of_credential_stays_in_a_url() {
        for (url, expected) in [
            ("https://me:word@lab.example/a.whl?signature=word#word", "https://lab.example/a.whl"),
            ("https://word@lab.example/a.git", "https://lab.example/a.git"),
            ("https://git:word@lab.example/a.git", "https://git@lab.example/a.git"),
            (
                "https://lab.example/t/word/own/noarch/a-1-0.conda",
                "https://lab.example/own/noarch/a-1-0.conda",
            ),
            ("ssh://git@lab.example/t/team/a.git", "ssh://git@lab.example/t/team/a.git"),
        ] {
            assert_eq!(without_credentials(url).unwrap(), expected);
        }
        assert_eq!(without_credentials("word@lab.example"), None);
    }
}
