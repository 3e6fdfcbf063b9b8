//! Links the torch worker to the libtorch in `LIBTORCH`. Nothing else needs a build step.

use std::{env, path::Path};

fn main() {
    println!("cargo::rerun-if-env-changed=LIBTORCH");
    if env::var_os("CARGO_FEATURE_TORCH").is_none() {
        return;
    }
    let link = |flag: &str| println!("cargo::rustc-link-arg-bin=stagelog-torch={flag}");
    if let Some(prefix) = env::var_os("LIBTORCH") {
        // As a RUNPATH, which LD_LIBRARY_PATH can override on another host.
        link(&format!("-Wl,--enable-new-dtags,-rpath,{}", Path::new(&prefix).join("lib").display()));
    }
    // No symbol of libtorch.so is used, but it is what loads the CUDA kernels.
    link("-Wl,--no-as-needed,-ltorch,--as-needed");
}
