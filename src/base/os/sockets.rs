//! Finds out from `/proc` which sockets wait for others to call them, and whose they are.

use std::{collections::HashSet, fmt::Display, fs};

use rustix::process::Pid;

/// One of the kernel's tables of sockets. Each has a socket's state in its fourth column.
struct SocketTable {
    file: &'static str,
    /// What that column has for a socket that waits.
    waiting: &'static str,
    inode_column: usize,
}

const TCP: [SocketTable; 2] = [
    SocketTable { file: "tcp", waiting: "0A", inode_column: 9 },
    SocketTable { file: "tcp6", waiting: "0A", inode_column: 9 },
];
const UDP: [SocketTable; 2] = [
    SocketTable { file: "udp", waiting: "07", inode_column: 9 },
    SocketTable { file: "udp6", waiting: "07", inode_column: 9 },
];
const UNIX: SocketTable = SocketTable { file: "unix", waiting: "00010000", inode_column: 6 };

struct WaitingSocket {
    inode: u64,
    /// The columns of its line in the table.
    columns: Vec<String>,
}

impl SocketTable {
    /// Lists the waiting sockets in the network of a process.
    fn waiting_sockets(&self, process: impl Display) -> Vec<WaitingSocket> {
        let text = fs::read(format!("/proc/{process}/net/{}", self.file)).unwrap_or_default();
        let mut sockets = Vec::new();
        for line in String::from_utf8_lossy(&text).lines() {
            let columns: Vec<String> = line.split_whitespace().map(str::to_owned).collect();
            if columns.get(3).is_some_and(|state| state == self.waiting)
                && let Some(Ok(inode)) = columns.get(self.inode_column).map(|inode| inode.parse())
            {
                sockets.push(WaitingSocket { inode, columns });
            }
        }
        sockets
    }
}

/// Returns the inode of the socket that a process has under a descriptor.
pub fn inode_of(process: impl Display, descriptor: impl Display) -> Option<u64> {
    let target = fs::read_link(format!("/proc/{process}/fd/{descriptor}")).ok()?;
    target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
}

/// Says whether a process has a socket that waits for connections. One that cannot be inspected has none.
pub fn is_listening(pid: Pid) -> bool {
    let process = pid.as_raw_pid();
    let Ok(descriptors) = fs::read_dir(format!("/proc/{process}/fd")) else { return false };
    let own: HashSet<u64> =
        descriptors.flatten().filter_map(|entry| inode_of(process, entry.file_name().display())).collect();
    let mut waiting = TCP.iter().chain([&UNIX]).flat_map(|table| table.waiting_sockets(process));
    waiting.any(|socket| own.contains(&socket.inode))
}

/// Returns the inodes of the TCP and UDP sockets that wait at a port, in this process's network.
pub fn waiting_at_port(port: u16) -> Vec<u64> {
    let address_end = format!(":{port:04X}");
    let waiting = TCP.iter().chain(&UDP).flat_map(|table| table.waiting_sockets("self"));
    waiting.filter(|socket| socket.columns[1].ends_with(&address_end)).map(|socket| socket.inode).collect()
}

/// Returns the paths of the Unix sockets that wait for connections, in this process's network.
pub fn listening_paths() -> Vec<String> {
    let paths = UNIX.waiting_sockets("self").into_iter().map(|socket| socket.columns[7..].join(" "));
    paths.filter(|path| path.starts_with('/')).collect()
}
