//! Finds a process of an exact stage that has loaded torch without the hook, as after `PYTHONPATH=. python train.py`.
//!
//! Such a process computes with stock kernels, and reports nothing. Another process of the stage may report exact
//! arithmetic, so silence alone does not show it. The hook maps the channel's order into its memory as a mark.

use std::{
    fs,
    os::unix::ffi::OsStrExt as _,
    path::{Path, PathBuf},
};

use crate::base::os::files;

/// Returns the command line of one such process of the channel in `folder`. It sees none in a container.
pub(super) fn torch_without_hook(folder: &Path) -> Option<String> {
    let variable = [b"STAGELOG_CHANNEL=", folder.as_os_str().as_bytes()].concat();
    let is_of_stage = |process: &PathBuf| {
        // Any other entry of /proc, and a process that has ended or is another user's, has nothing to read.
        let environment = fs::read(process.join("environ")).unwrap_or_default();
        environment.split(|&byte| byte == 0).any(|entry| entry == variable)
    };
    for process in files::entries_of(Path::new("/proc")).into_iter().filter(is_of_stage) {
        let maps = fs::read(process.join("maps")).unwrap_or_default();
        if lacks_hook(&String::from_utf8_lossy(&maps)) {
            let words = fs::read(process.join("cmdline")).unwrap_or_default();
            return Some(String::from_utf8_lossy(&words).replace('\0', " ").trim_end().to_owned());
        }
    }
    None
}

fn lacks_hook(maps: &str) -> bool {
    // The list of a process that is ending may break off before the mark. The stack comes after all files.
    let is_whole = maps.contains("[stack]");
    is_whole && maps.contains("/libtorch_python") && !maps.contains("/order.json")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_list_with_torch_and_no_mark_counts() {
        assert!(lacks_hook("/lib/libtorch_python.so\n[stack]\n"));
        assert!(!lacks_hook("/lib/libtorch_python.so\n/channel/order.json\n[stack]\n"));
        assert!(!lacks_hook("/lib/libtorch_python.so\n"));
        assert!(!lacks_hook("/lib/libc.so\n[stack]\n"));
    }
}
