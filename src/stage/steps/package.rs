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
    "_exact/__init__.py",
    "_exact/autocast.py",
    "_exact/composites.py",
    "_exact/core/__init__.py",
    "_exact/core/blocks.py",
    "_exact/core/functions.py",
    "_exact/core/order.py",
    "_exact/core/products.py",
    "_exact/core/reals.py",
    "_exact/core/rounding.py",
    "_exact/core/sums.py",
    "_exact/core/words.py",
    "_exact/guards.py",
    "_exact/host_math.py",
    "_exact/mode.py",
    "_exact/offload.py",
    "_exact/patches.py",
    "_exact/placement.py",
    "_exact/recurrent.py",
    "_exact/refusal.py",
    "_exact/rules/__init__.py",
    "_exact/rules/activations.py",
    "_exact/rules/collectives.py",
    "_exact/rules/convolutions.py",
    "_exact/rules/elementwise.py",
    "_exact/rules/factories.py",
    "_exact/rules/factorisations.py",
    "_exact/rules/indexing.py",
    "_exact/rules/losses.py",
    "_exact/rules/matrices.py",
    "_exact/rules/norms.py",
    "_exact/rules/operands.py",
    "_exact/rules/optimizers.py",
    "_exact/rules/reductions.py",
    "_exact/rules/sampling.py",
    "_exact/rules/softmax.py",
    "_exact/rules/sorting.py",
    "_exact/rules/table.py",
    "_exact/rules/windows.py",
    "_exact/scope.py",
    "_exact/stand_in.py",
    "_exact/switches.py",
    "_exact_stage.py",
    "_generators.py",
    "_hook.py",
    "_imports.py",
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
    for (name, text) in MODULES {
        let module = package.join(name);
        files::create_folder(files::parent(&module))?;
        fs::write(module, text).doing("write in", &package)?;
    }
    fs::write(folder.join("sitecustomize.py"), SITECUSTOMIZE).doing("write in", folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn modules_in(folder: &Path) -> Vec<String> {
        let mut modules = Vec::new();
        for entry in files::entries_of(folder) {
            let name = entry.file_name().unwrap().to_str().unwrap();
            if entry.is_dir() {
                modules.extend(modules_in(&entry).iter().map(|inner| format!("{name}/{inner}")));
            } else if name.ends_with(".py") {
                modules.push(name.to_owned());
            }
        }
        modules
    }

    #[test]
    fn every_module_of_the_package_is_embedded() {
        let mut modules = modules_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("python/stagelog"));
        modules.sort();
        assert_eq!(modules, MODULES.iter().map(|(name, _)| *name).collect::<Vec<_>>());
    }
}
