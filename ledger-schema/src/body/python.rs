//! The Python that a command ran in, and the lock of its packages.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Digest, ObjectRef, text::is_default};

record! {
    /// The Python environment of a command.
    PythonEnvironment {
        /// The path of the interpreter.
        pub interpreter: String,
        /// The top folder of its environment or installation.
        pub prefix: String,
        /// Such as `3.12.1`. It is absent if the installation's files do not tell.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub version: Option<String>,
        /// It is a virtualenv or a conda environment.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub isolated: bool,
        /// The command itself starts this Python. Otherwise the environment was only active.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub named: bool,
        /// Covers the version, and each package's name, version and files. It does not depend on where they are.
        pub digest: Digest,
        /// The stored `PythonLock`, as JSON. A replay stores none of its own.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub lock: Option<ObjectRef>,
    }
}

record! {
    /// All that is needed to build a Python environment again, and to check the result.
    PythonLock {
        /// The version of Python.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub version: Option<String>,
        /// The path of the interpreter's file, after links.
        pub executable: String,
        /// A digest of that file.
        pub executable_digest: Digest,
        /// The packages, in the order of their names.
        pub packages: Vec<LockedPackage>,
    }
}

record! {
    /// An installed package, or code in `site-packages` that belongs to none.
    LockedPackage {
        /// The normalized name. For code that belongs to no package, it is the name of the file or folder.
        pub name: String,
        /// The version. It is empty for code that belongs to no package.
        pub version: String,
        /// Where it came from.
        pub origin: PackageOrigin,
        /// A digest of its installed files, apart from bytecode, installer metadata and embedded prefixes. It is
        /// absent where the files only point to a source folder.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub files: Option<Digest>,
    }
}

record! {
    /// Where a package came from.
    PackageOrigin {
        /// The way in which it was installed.
        pub kind: OriginKind,
        /// The archive, repository or folder. It has no password, token or query.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub url: Option<String>,
        /// The SHA-256 of the archive, in hexadecimal.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub sha256: Option<String>,
        /// The version control system, such as `git`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub vcs: Option<String>,
        /// The commit that was installed.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub commit: Option<String>,
        /// The package's folder in the archive or repository.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub subdirectory: Option<String>,
        /// The source folders that it puts on Python's import path.
        #[serde(default, skip_serializing_if = "is_default")]
        #[builder(default)]
        pub import_paths: Vec<String>,
    }
}

/// The way in which a package was installed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum OriginKind {
    /// By name and version. Installers keep no record of which index they used.
    Index,
    /// From a wheel or a source archive that was named by its URL or path.
    Archive,
    /// From a commit of a repository.
    Vcs,
    /// As a copy of a source folder.
    Directory,
    /// As a pointer to a source folder.
    Editable,
    /// From a conda channel.
    Conda,
    /// It is a `.pth` file that belongs to no package, and that only lists folders.
    PathFile,
    /// It is other code that belongs to no package.
    Unlisted,
    /// A way from a later release.
    #[serde(other)]
    Other,
}
