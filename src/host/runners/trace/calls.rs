//! The system calls that take a path, and what each does with it.

use libc::c_long;

use self::{
    ActionRule::{Always, ByFlags, ByFlagsBehind},
    PathAction::{Append, Edit, Look, Make, Move, Read, Remove, Write},
};

/// What a system call does with a path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PathAction {
    /// Asks whether the file is there, and what it is.
    Look,
    Read,
    /// Opens the file for writing, and may use what it holds.
    Edit,
    /// Opens the file only to add to its end.
    Append,
    /// Puts something new in the file's place.
    Write,
    /// Makes the file, unless it is there.
    Make,
    Remove,
    /// Takes the file's content elsewhere.
    Move,
}

/// How to tell what a system call does with a path.
#[derive(Clone, Copy)]
pub enum ActionRule {
    Always(PathAction),
    /// The flags of `open` decide, which are in the argument with this index.
    ByFlags(usize),
    /// The flags of `open` decide, to which the argument with this index points.
    ByFlagsBehind(usize),
}

/// One path among the arguments of a system call.
#[derive(Clone, Copy)]
pub struct PathOperand {
    /// The index of the argument that points to the path.
    pub path_argument: usize,
    /// The index of the argument with the folder that a relative path starts from, if the call has one.
    pub folder_argument: Option<usize>,
    pub rule: ActionRule,
}

/// Describes a path that starts from the working folder.
const fn plain(path_argument: usize, rule: ActionRule) -> PathOperand {
    PathOperand { path_argument, folder_argument: None, rule }
}

/// Describes a path that starts from the folder in the argument before it, as in `openat`.
const fn at(path_argument: usize, rule: ActionRule) -> PathOperand {
    PathOperand { path_argument, folder_argument: Some(path_argument - 1), rule }
}

/// The calls that every architecture has, by number.
const CALLS: &[(c_long, &[PathOperand])] = &[
    (libc::SYS_openat, &[at(1, ByFlags(2))]),
    (libc::SYS_openat2, &[at(1, ByFlagsBehind(2))]),
    (libc::SYS_newfstatat, &[at(1, Always(Look))]),
    (libc::SYS_statx, &[at(1, Always(Look))]),
    (libc::SYS_faccessat, &[at(1, Always(Look))]),
    (libc::SYS_faccessat2, &[at(1, Always(Look))]),
    (libc::SYS_chdir, &[plain(0, Always(Look))]),
    (libc::SYS_execve, &[plain(0, Always(Read))]),
    (libc::SYS_execveat, &[at(1, Always(Read))]),
    (libc::SYS_truncate, &[plain(0, Always(Edit))]),
    (libc::SYS_mkdirat, &[at(1, Always(Make))]),
    (libc::SYS_unlinkat, &[at(1, Always(Remove))]),
    (libc::SYS_symlinkat, &[at(2, Always(Make))]),
    (libc::SYS_linkat, &[at(1, Always(Read)), at(3, Always(Make))]),
    (libc::SYS_renameat, &[at(1, Always(Move)), at(3, Always(Write))]),
    (libc::SYS_renameat2, &[at(1, Always(Move)), at(3, Always(Write))]),
    // What goes through an io_uring cannot be seen. The tracer can only report that there is one.
    (libc::SYS_io_uring_setup, &[]),
    (libc::SYS_ptrace, &[]),
];

/// The older calls, which only x86 still has.
#[cfg(target_arch = "x86_64")]
const OLDER: &[(c_long, &[PathOperand])] = &[
    (libc::SYS_open, &[plain(0, ByFlags(1))]),
    (libc::SYS_creat, &[plain(0, Always(Write))]),
    (libc::SYS_stat, &[plain(0, Always(Look))]),
    (libc::SYS_lstat, &[plain(0, Always(Look))]),
    (libc::SYS_access, &[plain(0, Always(Look))]),
    (libc::SYS_mkdir, &[plain(0, Always(Make))]),
    (libc::SYS_rmdir, &[plain(0, Always(Remove))]),
    (libc::SYS_unlink, &[plain(0, Always(Remove))]),
    (libc::SYS_symlink, &[plain(1, Always(Make))]),
    (libc::SYS_link, &[plain(0, Always(Read)), plain(1, Always(Make))]),
    (libc::SYS_rename, &[plain(0, Always(Move)), plain(1, Always(Write))]),
];
#[cfg(not(target_arch = "x86_64"))]
const OLDER: &[(c_long, &[PathOperand])] = &[];

/// Returns the numbers of all calls at which a traced command must stop.
pub fn numbers() -> Vec<c_long> {
    CALLS.iter().chain(OLDER).map(|(number, _)| *number).collect()
}

pub fn operands(call: c_long) -> &'static [PathOperand] {
    match CALLS.iter().chain(OLDER).find(|(number, _)| *number == call) {
        Some((_, operands)) => operands,
        None => &[],
    }
}

/// Says what an `open` with these flags does.
pub fn action_of_open(flags: i32) -> PathAction {
    let has = |flag| flags & flag == flag;
    let access = flags & libc::O_ACCMODE;
    if has(libc::O_PATH) || has(libc::O_TMPFILE) {
        Look
    } else if has(libc::O_CREAT | libc::O_EXCL) {
        Make
    } else if has(libc::O_TRUNC) {
        Write
    } else if access == libc::O_RDONLY && !has(libc::O_CREAT) {
        Read
    } else if access == libc::O_WRONLY && !has(libc::O_APPEND) {
        // Such a file is nearly always truncated next, as `sort -o` does.
        Write
    } else if access == libc::O_WRONLY {
        Append
    } else {
        Edit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_open_that_may_keep_the_old_content_is_an_edit() {
        for (flags, action) in [
            (libc::O_RDONLY | libc::O_DIRECTORY, Read),
            (libc::O_PATH, Look),
            (libc::O_RDWR | libc::O_CREAT | libc::O_EXCL, Make),
            (libc::O_RDWR | libc::O_TRUNC, Write),
            (libc::O_WRONLY, Write),
            (libc::O_WRONLY | libc::O_APPEND, Append),
            (libc::O_RDONLY | libc::O_CREAT, Edit),
            (libc::O_RDWR, Edit),
        ] {
            assert_eq!(action_of_open(flags), action, "{flags:o}");
        }
    }
}
