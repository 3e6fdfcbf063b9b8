//! The system calls that take a path, and what each does with it.

use libc::c_long;

#[derive(Clone, Copy, PartialEq)]
pub enum Act {
    /// Asks whether it is there, and what it is.
    Look,
    Read,
    /// Opens it for writing, and may use what it holds.
    Edit,
    /// Puts something new in its place.
    Write,
    /// Makes it, unless it is there.
    Make,
    Remove,
    /// Takes its content elsewhere.
    Move,
    /// By the flags in this argument.
    Open(usize),
    /// By the flags that this argument points to.
    OpenHow(usize),
}

/// A path in the argument `path`, from the folder in the argument before it if `has_folder`.
#[derive(Clone, Copy)]
pub struct Operand {
    pub path: usize,
    pub has_folder: bool,
    pub act: Act,
}

const fn plain(path: usize, act: Act) -> Operand {
    Operand { path, has_folder: false, act }
}

const fn at(path: usize, act: Act) -> Operand {
    Operand { path, has_folder: true, act }
}

const CALLS: &[(c_long, &[Operand])] = &[
    (libc::SYS_openat, &[at(1, Act::Open(2))]),
    (libc::SYS_openat2, &[at(1, Act::OpenHow(2))]),
    (libc::SYS_newfstatat, &[at(1, Act::Look)]),
    (libc::SYS_statx, &[at(1, Act::Look)]),
    (libc::SYS_faccessat, &[at(1, Act::Look)]),
    (libc::SYS_faccessat2, &[at(1, Act::Look)]),
    (libc::SYS_chdir, &[plain(0, Act::Look)]),
    (libc::SYS_execve, &[plain(0, Act::Read)]),
    (libc::SYS_execveat, &[at(1, Act::Read)]),
    (libc::SYS_truncate, &[plain(0, Act::Edit)]),
    (libc::SYS_mkdirat, &[at(1, Act::Make)]),
    (libc::SYS_unlinkat, &[at(1, Act::Remove)]),
    (libc::SYS_symlinkat, &[at(2, Act::Make)]),
    (libc::SYS_linkat, &[at(1, Act::Read), at(3, Act::Make)]),
    (libc::SYS_renameat, &[at(1, Act::Move), at(3, Act::Write)]),
    (libc::SYS_renameat2, &[at(1, Act::Move), at(3, Act::Write)]),
    // What goes through a ring cannot be seen, but that there is one can.
    (libc::SYS_io_uring_setup, &[]),
];

/// The older calls, which only x86 still has.
#[cfg(target_arch = "x86_64")]
const OLDER: &[(c_long, &[Operand])] = &[
    (libc::SYS_open, &[plain(0, Act::Open(1))]),
    (libc::SYS_creat, &[plain(0, Act::Write)]),
    (libc::SYS_stat, &[plain(0, Act::Look)]),
    (libc::SYS_lstat, &[plain(0, Act::Look)]),
    (libc::SYS_access, &[plain(0, Act::Look)]),
    (libc::SYS_mkdir, &[plain(0, Act::Make)]),
    (libc::SYS_rmdir, &[plain(0, Act::Remove)]),
    (libc::SYS_unlink, &[plain(0, Act::Remove)]),
    (libc::SYS_symlink, &[plain(1, Act::Make)]),
    (libc::SYS_link, &[plain(0, Act::Read), plain(1, Act::Make)]),
    (libc::SYS_rename, &[plain(0, Act::Move), plain(1, Act::Write)]),
];
#[cfg(not(target_arch = "x86_64"))]
const OLDER: &[(c_long, &[Operand])] = &[];

pub fn numbers() -> Vec<c_long> {
    CALLS.iter().chain(OLDER).map(|(number, _)| *number).collect()
}

pub fn operands(call: c_long) -> &'static [Operand] {
    CALLS.iter().chain(OLDER).find(|(number, _)| *number == call).map_or(&[], |(_, operands)| operands)
}

/// What an `open` with these flags does.
pub fn opening(flags: i32) -> Act {
    let has = |flag| flags & flag == flag;
    match flags & libc::O_ACCMODE {
        _ if has(libc::O_PATH) || has(libc::O_TMPFILE) => Act::Look,
        _ if has(libc::O_CREAT | libc::O_EXCL) => Act::Make,
        _ if has(libc::O_TRUNC) => Act::Write,
        libc::O_RDONLY if !has(libc::O_CREAT) => Act::Read,
        // Such a file is nearly always truncated next, as `sort -o` does.
        libc::O_WRONLY if !has(libc::O_APPEND) => Act::Write,
        _ => Act::Edit,
    }
}
