//! An nftables set as `nft` 1.1.3 writes it, on which `nft` up to 1.1.1 crashes whatever it is asked to do.

use std::fs::File;
use std::os::fd::AsFd;

use rustix::net::netlink::NETFILTER;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, recv, send, socket};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

const NEW_TABLE: u16 = 0x0a00;
const DELETE_TABLE: u16 = 0x0a02;
const NEW_SET: u16 = 0x0a09;
const TABLE: (u16, &[u8]) = (1, b"newer\0");
/// What `nft 'table ip newer { set s { type ipv4_addr; }; }'` sends. The last attribute is the harmful note.
const SET: [(u16, &[u8]); 6] = [
    TABLE,
    (2, b"s\0"),
    (4, &[0, 0, 0, 7]),
    (5, &[0, 0, 0, 4]),
    (10, &[0, 0, 0, 1]),
    (13, &[0, 4, 2, 0, 0, 0, 3, 8, 0, 4, 4, 0, 0, 0, 1, 0]),
];

/// The set is on a node of the lab until this is dropped.
pub struct NewerSet(&'static str);

impl NewerSet {
    pub fn on(node: &'static str) -> Self {
        commit(node, &[message(NEW_TABLE, &[TABLE]), message(NEW_SET, &SET)].concat());
        Self(node)
    }
}

impl Drop for NewerSet {
    fn drop(&mut self) {
        commit(self.0, &message(DELETE_TABLE, &[TABLE]));
    }
}

fn message(kind: u16, attributes: &[(u16, &[u8])]) -> Vec<u8> {
    let flags: u16 = if kind == DELETE_TABLE { 0x001 } else { 0x401 };
    let mut bytes = [&[0; 4][..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &[2, 0, 0, 10]].concat();
    for (kind, value) in attributes {
        bytes.extend([&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), *value].concat());
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    let length = bytes.len() as u32;
    bytes[..4].copy_from_slice(&length.to_ne_bytes());
    bytes
}

fn commit(node: &str, messages: &[u8]) {
    let namespace = File::open(format!("/run/netns/spillway-{}-{node}", std::env::var("LAB").unwrap())).unwrap();
    let transaction = [&message(0x10, &[]), messages, &message(0x11, &[])].concat();
    let on_node = move || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        let socket = socket(AddressFamily::NETLINK, SocketType::RAW, Some(NETFILTER)).unwrap();
        send(&socket, &transaction, SendFlags::empty()).unwrap();
        assert!(recv(&socket, &mut [0; 64], RecvFlags::DONTWAIT).is_err(), "the kernel answers only with an error");
    };
    std::thread::spawn(on_node).join().unwrap();
}
