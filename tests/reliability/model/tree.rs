//! Files and folders as plain values, so that the model can say what should be there and see what is.

use std::{collections::BTreeMap, fs, path::Path};

use ledger_schema::{
    Digest,
    manifest::{self, Manifest, Node},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Tree {
    File(String),
    Link(String),
    Folder(BTreeMap<String, Tree>),
}

impl Tree {
    pub fn folder<const N: usize>(files: [(&str, String); N]) -> Self {
        Self::Folder(files.into_iter().map(|(name, text)| (name.to_owned(), Self::File(text))).collect())
    }

    /// Reads what is at a path. A link there stands for its target, as it does for a stage.
    pub fn behind(path: &Path) -> Option<Self> {
        Self::at(&path.canonicalize().ok()?)
    }

    pub fn at(path: &Path) -> Option<Self> {
        let metadata = path.symlink_metadata().ok()?;
        if metadata.is_symlink() {
            return Some(Self::Link(path.read_link().unwrap().display().to_string()));
        }
        if metadata.is_file() {
            return Some(Self::File(fs::read_to_string(path).unwrap()));
        }
        let mut entries = BTreeMap::new();
        for entry in fs::read_dir(path).unwrap() {
            let name = entry.unwrap().file_name().into_string().unwrap();
            let is_ledger = name == ".stagelog" && path.join("stagelog.toml").exists();
            if !is_ledger {
                let inner = Self::at(&path.join(&name)).unwrap();
                entries.insert(name, inner);
            }
        }
        Some(Self::Folder(entries))
    }

    /// Returns this and all that is in it, each with its path from here.
    pub fn entries(&self) -> Vec<(String, &Self)> {
        let mut found = vec![(String::new(), self)];
        if let Self::Folder(entries) = self {
            for (name, inner) in entries {
                for (rest, entry) in inner.entries() {
                    found
                        .push((if rest.is_empty() { name.clone() } else { format!("{name}/{rest}") }, entry));
                }
            }
        }
        found
    }

    /// Returns the text of each file.
    pub fn texts(&self) -> Vec<String> {
        let mut texts = Vec::new();
        for (_, entry) in self.entries() {
            if let Self::File(text) = entry {
                texts.push(text.clone());
            }
        }
        texts
    }

    /// Returns the digest under which a file or folder is signed.
    pub fn digest(&self) -> Digest {
        if let Self::File(text) = self {
            return Digest::of(text);
        }
        let mut listed = Manifest::new();
        for (name, entry) in self.entries().into_iter().skip(1) {
            let node = match entry {
                Self::File(text) => {
                    Node::File { digest: Digest::of(text), size: text.len() as u64, executable: false }
                }
                Self::Link(target) => Node::Link { target: target.as_bytes().into() },
                Self::Folder(_) => Node::Folder,
            };
            listed.insert(name.as_bytes().into(), node);
        }
        Digest::of(manifest::encode(&listed))
    }
}
