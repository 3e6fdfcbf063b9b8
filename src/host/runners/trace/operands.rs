//! Reads the paths that a stopped system call names, from the memory of the traced process.

use std::{
    ffi::OsStr,
    fs::{self, File},
    os::unix::{ffi::OsStrExt as _, fs::FileExt as _},
    path::{Path, PathBuf},
};

use super::calls::{self, ActionRule, PathAction, PathOperand};
use crate::host::runners::ptrace::StoppedCall;

/// What a system call is about to do with one path.
pub struct PathAccess {
    /// The path is absolute.
    pub path: PathBuf,
    pub action: PathAction,
}

/// Reads one operand of a call. `memory` is the thread's `/proc/PID/mem`. Returns `None` if the operand names no
/// path, or cannot be read. The kernel will refuse a call whose operand cannot be read.
pub fn read(call: &StoppedCall, memory: &File, operand: &PathOperand) -> Option<PathAccess> {
    let mut bytes = [0; libc::PATH_MAX as usize];
    let length = memory.read_at(&mut bytes, call.arguments[operand.path_argument]).ok()?;
    let end = memchr::memchr(0, &bytes[..length])?;
    // An empty path means a file that is open already.
    if end == 0 {
        return None;
    }
    let given = Path::new(OsStr::from_bytes(&bytes[..end]));
    let path =
        if given.is_absolute() { given.to_owned() } else { starting_folder(call, operand)?.join(given) };
    // A descriptor that is no folder, such as a pipe, has no absolute path.
    if !path.is_absolute() {
        return None;
    }
    Some(PathAccess { path, action: action(call, memory, operand.rule)? })
}

/// Returns the folder that a relative path in this operand starts from.
fn starting_folder(call: &StoppedCall, operand: &PathOperand) -> Option<PathBuf> {
    let thread = call.thread;
    let descriptor = operand.folder_argument.map(|index| call.arguments[index] as i32);
    let link = match descriptor {
        None | Some(libc::AT_FDCWD) => format!("/proc/{thread}/cwd"),
        Some(descriptor) => format!("/proc/{thread}/fd/{descriptor}"),
    };
    fs::read_link(link).ok()
}

fn action(call: &StoppedCall, memory: &File, rule: ActionRule) -> Option<PathAction> {
    match rule {
        ActionRule::Always(action) => Some(action),
        ActionRule::ByFlags(index) => Some(calls::action_of_open(call.arguments[index] as i32)),
        ActionRule::ByFlagsBehind(index) => {
            // The argument points to an `open_how`, which starts with the flags.
            let mut flags = [0; 8];
            memory.read_exact_at(&mut flags, call.arguments[index]).ok()?;
            Some(calls::action_of_open(u64::from_ne_bytes(flags) as i32))
        }
    }
}
