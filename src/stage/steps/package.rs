//! The Python package, as the binary holds it. So a stage can be watched with nothing but the binary installed.

use std::{fs, path::Path};

use crate::base::{
    error::{Doing as _, Result},
    os::files,
};

macro_rules! embedded {
    ($($name:literal,)*) => {
        &[$(($name, include_str!(concat!("../../../python/stagelog/", $name))),)*]
    };
}

/// The name and text of each module.
const MODULES: &[(&str, &str)] = embedded![
    "__init__.py",
    "_batches.py",
    "_binary.py",
    "_channel.py",
    "_digests.py",
    "_dispatch.py",
    "_generators.py",
    "_hook.py",
    "_ledger.py",
    "_loop.py",
    "_notes.py",
    "_operators.py",
    "_outputs.py",
    "_packing.py",
    "_parts.py",
    "_snapshots.py",
    "_tensors.py",
    "_torch_hooks.py",
    "_trainer.py",
    "_watcher.py",
    "_weights.py",
];

const SITECUSTOMIZE: &str = include_str!("../../../python/sitecustomize.py");

/// Fills a folder that, first on `PYTHONPATH`, starts the hook in every Python.
pub(super) fn unpack(folder: &Path) -> Result<()> {
    let package = folder.join("stagelog");
    files::create_folder(&package)?;
    for (name, text) in MODULES {
        fs::write(package.join(name), text).doing("write in", &package)?;
    }
    fs::write(folder.join("sitecustomize.py"), SITECUSTOMIZE).doing("write in", folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_module_of_the_package_is_embedded() {
        let mut modules = files::entries_of(&Path::new(env!("CARGO_MANIFEST_DIR")).join("python/stagelog"));
        modules.retain(|file| file.extension().is_some_and(|extension| extension == "py"));
        modules.sort();
        let names: Vec<_> = modules.iter().map(|file| file.file_name().unwrap()).collect();
        assert_eq!(names, MODULES.iter().map(|(name, _)| *name).collect::<Vec<_>>());
    }
}
