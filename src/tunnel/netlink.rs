//! Sends the messages of `plan::nftables` to the kernel, which has acted on them when the call returns.

use std::io::{Error, ErrorKind, Result};
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::netlink::NETFILTER;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with, sockopt};

use super::plan::nftables::HEADERS;

const ERROR: u16 = 2;
const DONE: u16 = 3;
/// The kernel puts at most 32 KiB into one datagram of a listing.
const BUFFER: usize = 64 << 10;

/// Gives the kernel's answers without their headers, which change with every other program's writes.
pub fn request(messages: &[u8]) -> Result<Vec<u8>> {
    let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, Some(NETFILTER))?;
    // A transaction must go as one datagram. Where this is refused, the default size may still do.
    sockopt::set_socket_send_buffer_size_force(&socket, messages.len() + BUFFER).ok();
    send(&socket, messages, SendFlags::empty())?;
    read_answers(&socket)
}

fn read_answers(socket: &OwnedFd) -> Result<Vec<u8>> {
    let mut buffer = vec![0; BUFFER];
    let mut bodies = Vec::new();
    loop {
        // Each read of a listing queues its next part, so an empty queue is the end.
        let mut rest = match recv(socket, &mut buffer[..], RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN) => return Ok(bodies),
            received => &buffer[..received?.0],
        };
        while let Some(header) = rest.first_chunk::<HEADERS>() {
            let length = u32::from_ne_bytes([header[0], header[1], header[2], header[3]]) as usize;
            if matches!(u16::from_ne_bytes([header[4], header[5]]), ERROR | DONE) {
                let code = i32::from_ne_bytes([header[16], header[17], header[18], header[19]]);
                return if code == 0 { Ok(bodies) } else { Err(Error::from_raw_os_error(-code)) };
            }
            bodies.extend(rest.get(HEADERS..length).ok_or(ErrorKind::InvalidData)?);
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
