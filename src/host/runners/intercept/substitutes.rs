//! Opens a file of ours where a command asks for one of the system's that would contradict the pretence.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::fd::AsRawFd as _,
    path::Path,
};

use ledger_schema::Digest;

use super::{Pretence, memory::TracedMemory};
use crate::{
    base::error::{Doing as _, Result},
    host::runners::ptrace::{self, StoppedCall},
};

/// How many bytes a command can read from a fixed `/dev/urandom`, each time that it opens it.
const ENTROPY_FILE_BYTES: usize = 1 << 18;
/// A function may keep data this far below its stack pointer.
const RED_ZONE_BYTES: u64 = 128;

/// The files that stand in for the system's, by the path that they stand in for. The command opens them through the
/// tracer's descriptors, whose paths are short.
pub struct SubstituteFiles(BTreeMap<&'static str, File>);

impl SubstituteFiles {
    pub fn write(pretence: &Pretence, folder: &Path) -> Result<Self> {
        let mut files = BTreeMap::new();
        for (number, (system_path, content)) in contents(pretence).into_iter().enumerate() {
            let path = folder.join(number.to_string());
            fs::write(&path, content).doing("write", &path)?;
            files.insert(system_path, File::open(&path).doing("open", &path)?);
        }
        Ok(Self(files))
    }

    /// Leads an `open` of `path`, which is the argument at `index`, to its substitute if it has one.
    pub fn redirect(
        &self,
        call: &StoppedCall,
        index: usize,
        path: &str,
        memory: &TracedMemory,
    ) -> io::Result<Option<RedirectedOpen>> {
        let Some(file) = self.0.get(path) else { return Ok(None) };
        let substitute = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
        RedirectedOpen::to(substitute.as_bytes(), call, index, memory).map(Some)
    }
}

/// What has been changed in a thread to redirect its `open`.
pub struct RedirectedOpen {
    index: usize,
    address: u64,
    overwritten: Vec<u8>,
}

impl RedirectedOpen {
    /// Makes `path` the argument at `index` of a call.
    pub fn to(path: &[u8], call: &StoppedCall, index: usize, memory: &TracedMemory) -> io::Result<Self> {
        let terminated = [path, b"\0"].concat();
        // The new path is put on the thread's stack, below all that is in use.
        let address = call.stack_pointer - RED_ZONE_BYTES - terminated.len() as u64;
        let overwritten = memory.read(address, terminated.len())?;
        memory.write(address, &terminated)?;
        ptrace::set_argument(call.thread, index, address)?;
        Ok(Self { index, address, overwritten })
    }

    /// Undoes the changes, because compiled code expects a system call to leave its arguments alone.
    pub fn undo(self, call: &StoppedCall, memory: &TracedMemory) -> io::Result<()> {
        memory.write(self.address, &self.overwritten)?;
        ptrace::set_argument(call.thread, self.index, call.arguments[self.index])
    }
}

fn contents(pretence: &Pretence) -> Vec<(&'static str, Vec<u8>)> {
    // A file that the system lacks counts as empty.
    let system_text = |path: &str| fs::read_to_string(path).unwrap_or_default();
    let mut texts = Vec::new();
    if let Some(name) = &pretence.host_name {
        texts.push(("/etc/hostname", format!("{name}\n")));
        texts.push(("/proc/sys/kernel/hostname", format!("{name}\n")));
        // With this line, a program that looks up its own host asks no name server.
        texts.push(("/etc/hosts", format!("{}\n127.0.1.1 {name}\n", system_text("/etc/hosts"))));
    }
    if let Some(name) = &pretence.user_name {
        let user = rustix::process::geteuid().as_raw();
        texts.push(("/etc/passwd", with_user_renamed(&system_text("/etc/passwd"), user, name)));
    }
    if let Some(cores) = pretence.cores {
        let range = if cores == 1 { "0\n".to_owned() } else { format!("0-{}\n", cores - 1) };
        for path in [
            "/sys/devices/system/cpu/online",
            "/sys/devices/system/cpu/possible",
            "/sys/devices/system/cpu/present",
        ] {
            texts.push((path, range.clone()));
        }
        texts.push(("/proc/cpuinfo", with_cores(&system_text("/proc/cpuinfo"), cores)));
    }

    let mut contents: Vec<_> = texts.into_iter().map(|(path, text)| (path, text.into_bytes())).collect();
    if pretence.fixed_entropy {
        let bytes = fixed_entropy(u64::MAX, ENTROPY_FILE_BYTES);
        contents.push(("/dev/random", bytes.clone()));
        contents.push(("/dev/urandom", bytes));
    }
    contents
}

/// Returns bytes that look random, and that depend only on `draw`.
pub fn fixed_entropy(draw: u64, length: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while bytes.len() < length {
        let block = Digest::of([draw.to_le_bytes(), bytes.len().to_le_bytes()].concat());
        bytes.extend(block.as_bytes());
    }
    bytes.truncate(length);
    bytes
}

/// Puts a line before those of `/etc/passwd` that gives a user another name. A search takes the first line that fits.
fn with_user_renamed(passwd: &str, user: u32, name: &str) -> String {
    let id = user.to_string();
    let own_line = passwd.lines().find(|line| line.split(':').nth(2) == Some(&id));
    match own_line.and_then(|line| line.split_once(':')) {
        Some((_, other_fields)) => format!("{name}:{other_fields}\n{passwd}"),
        // The user comes from a directory service, which is asked only after the file.
        None => {
            let group = rustix::process::getegid().as_raw();
            let home = std::env::var("HOME").unwrap_or_default();
            format!("{name}:x:{user}:{group}::{home}:/bin/sh\n{passwd}")
        }
    }
}

/// Returns a `/proc/cpuinfo` that has so many copies of the first core.
fn with_cores(cpuinfo: &str, cores: usize) -> String {
    let mut text = String::new();
    for core in 0..cores {
        for line in cpuinfo.lines().take_while(|line| !line.is_empty()) {
            let label = line.split(':').next().unwrap_or_default();
            text += &match label.trim_end() {
                "processor" | "core id" | "apicid" => format!("{label}: {core}\n"),
                "cpu cores" | "siblings" => format!("{label}: {cores}\n"),
                _ => format!("{line}\n"),
            };
        }
        text.push('\n');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_renamed_user_keeps_its_home_and_comes_first() {
        let passwd = "root:x:0:7::/root:/bin/sh\nada:x:7:7::/home/ada:/bin/sh\n";
        assert_eq!(with_user_renamed(passwd, 7, "eve"), format!("eve:x:7:7::/home/ada:/bin/sh\n{passwd}"));
        assert!(with_user_renamed(passwd, 8, "eve").starts_with("eve:x:8:"));
    }

    #[test]
    fn each_core_is_a_numbered_copy_of_the_first() {
        let cpuinfo = "processor\t: 0\nflags\t: avx\n\nprocessor\t: 1\nflags\t: avx\n\n";
        assert_eq!(with_cores(cpuinfo, 1), "processor\t: 0\nflags\t: avx\n\n");
        assert_eq!(with_cores(cpuinfo, 3), format!("{cpuinfo}processor\t: 2\nflags\t: avx\n\n"));
    }
}
