//! Finds out from `/proc` whether a process is a server.

use std::{collections::HashSet, fs};

use rustix::process::Pid;

/// One of the kernel's tables of sockets, with the positions of its columns.
struct SocketTable {
    file: &'static str,
    state_column: usize,
    /// What that column has for a socket that waits for connections.
    listening: &'static str,
    inode_column: usize,
}

const TABLES: [SocketTable; 3] = [
    SocketTable { file: "tcp", state_column: 3, listening: "0A", inode_column: 9 },
    SocketTable { file: "tcp6", state_column: 3, listening: "0A", inode_column: 9 },
    SocketTable { file: "unix", state_column: 3, listening: "00010000", inode_column: 6 },
];

/// Says whether a process has a socket that waits for connections. One that cannot be inspected has none.
pub fn is_listening(pid: Pid) -> bool {
    let folder = format!("/proc/{}", pid.as_raw_pid());
    let Ok(descriptors) = fs::read_dir(format!("{folder}/fd")) else { return false };
    let open_files: HashSet<_> =
        descriptors.flatten().filter_map(|entry| entry.path().read_link().ok()).collect();

    for table in TABLES {
        let text = fs::read_to_string(format!("{folder}/net/{}", table.file)).unwrap_or_default();
        for line in text.lines() {
            let columns: Vec<&str> = line.split_whitespace().collect();
            if columns.get(table.state_column) == Some(&table.listening)
                && let Some(inode) = columns.get(table.inode_column)
                && open_files.contains(std::path::Path::new(&format!("socket:[{inode}]")))
            {
                return true;
            }
        }
    }
    false
}
