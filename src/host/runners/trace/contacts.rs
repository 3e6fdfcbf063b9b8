//! Finds out whom a traced command calls, apart from itself.

use std::{
    collections::HashSet,
    fs::{self, File},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    os::unix::fs::FileExt as _,
    path::Path,
};

use libc::c_long;

use super::Contact;
use crate::{
    base::os::sockets,
    host::runners::ptrace::{StoppedCall, WatchedCall},
};

/// The C library and the GPU driver ask these services about users, hosts and cards, or hand them their logs.
const SERVICES_OF_THE_SYSTEM: &[&str] = &[
    "/dev/log",
    "/run/nscd/",
    "/run/nvidia",
    "/run/systemd/journal/",
    "/run/systemd/userdb/",
    "/tmp/nvidia-mps/",
    "/var/lib/sss/",
    "/var/run/nscd/",
    "/var/run/nvidia",
];

/// The size of a `sockaddr_storage`.
const LONGEST_ADDRESS_BYTES: usize = 128;

pub const WATCHED: [WatchedCall; 6] = [
    WatchedCall::always(libc::SYS_bind),
    WatchedCall::always(libc::SYS_listen),
    WatchedCall::always(libc::SYS_connect),
    // Without an address, this is the plain `send` on a connection.
    WatchedCall { number: libc::SYS_sendto, needed_argument: Some(4) },
    WatchedCall::always(libc::SYS_sendmsg),
    WatchedCall::always(libc::SYS_sendmmsg),
];

pub fn is_about_sockets(number: c_long) -> bool {
    WATCHED.iter().any(|call| call.number == number)
}

enum CalledAddress {
    Internet(SocketAddr),
    /// An absolute path, or a name that starts with `@`.
    Unix(String),
}

/// The sockets at which the command itself waits.
#[derive(Default)]
pub struct OwnSockets {
    inodes: HashSet<u64>,
    unix_names: HashSet<String>,
}

impl OwnSockets {
    /// Takes a call that is about to be made, and returns whom it reaches, if that is not the command itself.
    pub fn on_call(&mut self, call: &StoppedCall, memory: &File) -> Option<Contact> {
        let [descriptor, second, third, _, fifth, sixth] = call.arguments;
        let address = match call.number {
            libc::SYS_bind | libc::SYS_listen => {
                self.inodes.extend(sockets::inode_of(call.thread, descriptor as i32));
                if call.number == libc::SYS_bind
                    && let Some(CalledAddress::Unix(name)) = read_address(call, memory, second, third)
                {
                    self.unix_names.insert(name);
                }
                return None;
            }
            libc::SYS_connect => read_address(call, memory, second, third)?,
            libc::SYS_sendto => read_address(call, memory, fifth, sixth)?,
            _ => {
                // A message's header starts with a pointer to its address, and that address's length.
                let mut header = [0; 12];
                memory.read_exact_at(&mut header, second).ok()?;
                let pointer = u64::from_ne_bytes(*header.first_chunk()?);
                read_address(call, memory, pointer, u32::from_ne_bytes(*header.last_chunk()?).into())?
            }
        };
        match address {
            CalledAddress::Internet(address) => self.contact_on_network(address),
            CalledAddress::Unix(name) => self.contact_by_name(name),
        }
    }

    fn contact_on_network(&self, address: SocketAddr) -> Option<Contact> {
        // The resolver connects to port 0 to choose among addresses, which sends nothing.
        if address.port() == 0 {
            return None;
        }
        let mut may_answer = true;
        // Only an address of this host can be bound.
        if UdpSocket::bind((address.ip(), 0)).is_ok() {
            let waiting = sockets::waiting_at_port(address.port());
            if waiting.iter().any(|inode| self.inodes.contains(inode)) {
                return None;
            }
            may_answer = !waiting.is_empty();
        }
        Some(Contact { name: address.to_string(), is_on_network: true, may_answer })
    }

    fn contact_by_name(&self, name: String) -> Option<Contact> {
        if self.unix_names.contains(&name)
            || SERVICES_OF_THE_SYSTEM.iter().any(|start| name.starts_with(start))
        {
            return None;
        }
        let may_answer = name.starts_with('@') || Path::new(&name).exists();
        Some(Contact { name, is_on_network: false, may_answer })
    }
}

/// Reads a `sockaddr`. Other families, such as netlink, lead only to the kernel.
fn read_address(call: &StoppedCall, memory: &File, pointer: u64, length: u64) -> Option<CalledAddress> {
    let mut bytes = vec![0; (length as u32 as usize).min(LONGEST_ADDRESS_BYTES)];
    memory.read_exact_at(&mut bytes, pointer).ok()?;
    let (family, rest) = bytes.split_first_chunk()?;
    let ip = match i32::from(u16::from_ne_bytes(*family)) {
        libc::AF_UNIX => return unix_name(call, rest).map(CalledAddress::Unix),
        // The port comes first, and in IPv6 a flow label follows it.
        libc::AF_INET => IpAddr::from(Ipv4Addr::from(*rest.get(2..)?.first_chunk::<4>()?)),
        libc::AF_INET6 => Ipv6Addr::from(*rest.get(6..)?.first_chunk::<16>()?).to_canonical(),
        _ => return None,
    };
    Some(CalledAddress::Internet(SocketAddr::new(ip, u16::from_be_bytes(*rest.first_chunk()?))))
}

fn unix_name(call: &StoppedCall, bytes: &[u8]) -> Option<String> {
    if let [0, name @ ..] = bytes {
        return Some(format!("@{}", String::from_utf8_lossy(name).trim_end_matches('\0')));
    }
    let path = String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next()?).into_owned();
    let working_folder = fs::read_link(format!("/proc/{}/cwd", call.thread)).ok()?;
    Some(working_folder.join(path).display().to_string())
}
