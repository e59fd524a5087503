//! Sends the messages of `plan::nftables` to the kernel, which has acted on them when the call returns.

use std::io::{Error, ErrorKind, Result};
use std::os::fd::OwnedFd;

use bytes::Buf;
use rustix::io::Errno;
use rustix::net::netlink::NETFILTER;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with, sockopt};

use super::plan::nftables::HEADERS;

// The types of the messages that end an answer.
const ERROR: u16 = 2;
const DONE: u16 = 3;
/// The kernel puts at most 32 KiB into one datagram of a listing.
const BUFFER: usize = 64 << 10;

/// Returns the kernel's answers without their headers, which change with every other program's writes.
pub fn request(messages: &[u8]) -> Result<Vec<u8>> {
    let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, Some(NETFILTER))?;
    // A transaction must go as one datagram. Where this is refused, the default size may still do.
    sockopt::set_socket_send_buffer_size_force(&socket, messages.len() + BUFFER).ok();
    send(&socket, messages, SendFlags::empty())?;
    read_answers(&socket)
}

/// What we use of the first bytes of a message from the kernel.
struct Header {
    /// The length of the whole message.
    length: usize,
    kind: u16,
    /// In a message that ends an answer, this is zero or a negated errno.
    code: i32,
}

impl Header {
    fn read(message: &[u8]) -> Option<Self> {
        const FLAGS_SEQUENCE_AND_PORT: usize = 10;
        let mut bytes = message.get(..HEADERS)?;
        let length = bytes.get_u32_ne() as usize;
        let kind = bytes.get_u16_ne();
        bytes.advance(FLAGS_SEQUENCE_AND_PORT);
        Some(Self { length, kind, code: bytes.get_i32_ne() })
    }
}

fn read_answers(socket: &OwnedFd) -> Result<Vec<u8>> {
    let mut buffer = vec![0; BUFFER];
    let mut bodies = Vec::new();
    loop {
        let received = match recv(socket, &mut buffer[..], RecvFlags::DONTWAIT) {
            Ok((received, _)) => received,
            // Each read of a listing queues its next part, so an empty queue is the end.
            Err(Errno::AGAIN) => return Ok(bodies),
            Err(error) => return Err(error.into()),
        };
        let mut rest = &buffer[..received];
        while let Some(Header { length, kind, code }) = Header::read(rest) {
            if matches!(kind, ERROR | DONE) {
                return if code == 0 { Ok(bodies) } else { Err(Error::from_raw_os_error(-code)) };
            }
            bodies.extend(rest.get(HEADERS..length).ok_or(ErrorKind::InvalidData)?);
            // Each message is padded to a multiple of four bytes.
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
