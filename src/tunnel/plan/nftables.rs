//! A node's NAT rules, as netlink messages. The numbers are those of `linux/netfilter/nf_tables.h`.
//!
//! No `nft` is safe on a node. It reads the sets of every table before it acts, and versions up to 1.1.1 crash on the
//! notes that later ones attach to a set. These messages read only our own table, and attach no notes.

use std::net::{Ipv4Addr, SocketAddrV4};

use ipnet::Ipv4Net;
use serde::Serialize;

const NEW_TABLE: u16 = 0x0a00;
const DELETE_TABLE: u16 = 0x0a02;
const NEW_CHAIN: u16 = 0x0a03;
const NEW_RULE: u16 = 0x0a06;
const GET_RULES: u16 = 0x0a07;
const NEW_SET: u16 = 0x0a09;
const NEW_ELEMENTS: u16 = 0x0a0c;
const GET_ELEMENTS: u16 = 0x0a0d;
const BATCH_BEGIN: u16 = 0x10;
const BATCH_END: u16 = 0x11;

const REQUEST: u16 = 0x001;
const DUMP: u16 = 0x300;
const CREATE: u16 = 0x400;
const APPEND: u16 = 0x800;
const NESTED: u16 = 0x8000;

const IPV4: u8 = 2;
const NFTABLES_SUBSYSTEM: u8 = 10;
/// Netlink's header, and netfilter's.
pub const HEADERS: usize = 20;
/// An attribute's length has 16 bits.
const ELEMENTS_PER_MESSAGE: usize = 1024;

const VERDICT_REGISTER: u32 = 0;
const FIRST_REGISTER: u32 = 1;
const SECOND_REGISTER: u32 = 2;
/// The second four bytes of the first register.
const FIRST_REGISTER_CONTINUED: u32 = 9;
const SOURCE_OFFSET: u32 = 12;
const DESTINATION_OFFSET: u32 = 16;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Table {
    pub sets: Vec<Set>,
    pub chains: Vec<Chain>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Set {
    pub name: &'static str,
    pub elements: Elements,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum Elements {
    Addresses(Vec<Ipv4Addr>),
    /// A source and a destination.
    Pairs(Vec<[Ipv4Addr; 2]>),
    Endpoints(Vec<SocketAddrV4>),
}

/// A chain of the type `nat`, which sees only the first packet of a connection.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Chain {
    pub name: &'static str,
    pub hook: Hook,
    pub priority: i32,
    pub rules: Vec<Vec<Statement>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Hook {
    Prerouting = 0,
    Postrouting = 4,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum Statement {
    LeavesBy(String),
    SourceWithin(Ipv4Net),
    DestinationWithin(Ipv4Net),
    SourceIn(&'static str),
    PairIn(&'static str),
    /// The destination's address and port.
    DestinationIn(&'static str),
    LacksMark(u32),
    /// Translates the source to itself, so that no later rule does.
    KeepSource,
    SourceTo(Ipv4Addr),
    /// Keeps the destination's host bits.
    DestinationTo(Ipv4Net),
    Masquerade,
    Drop,
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = 4 + value.len() as u16;
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, &[value.as_bytes(), &[0]].concat())
}

fn nested(kind: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NESTED, &parts.concat())
}

fn data(kind: u16, value: &[u8]) -> Vec<u8> {
    nested(kind, &[attribute(1, value)])
}

fn message(kind: u16, flags: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    let body = attributes.concat();
    let length = (HEADERS + body.len()) as u32;
    let sequence_and_port = [0; 8];
    let netfilter =
        if matches!(kind, BATCH_BEGIN | BATCH_END) { [0, 0, 0, NFTABLES_SUBSYSTEM] } else { [IPV4, 0, 0, 0] };
    let flags = REQUEST | flags;
    [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &sequence_and_port, &netfilter, &body]
        .concat()
}

fn expression(name: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[text(1, name), nested(2, attributes)])
}

fn load_meta(key: u32) -> Vec<u8> {
    expression("meta", &[number(1, FIRST_REGISTER), number(2, key)])
}

fn load_address(register: u32, offset: u32) -> Vec<u8> {
    const NETWORK_HEADER: u32 = 1;
    expression("payload", &[number(1, register), number(2, NETWORK_HEADER), number(3, offset), number(4, 4)])
}

fn load_destination_port(register: u32) -> Vec<u8> {
    const TRANSPORT_HEADER: u32 = 2;
    expression("payload", &[number(1, register), number(2, TRANSPORT_HEADER), number(3, 2), number(4, 2)])
}

fn load_constant(register: u32, address: Ipv4Addr) -> Vec<u8> {
    expression("immediate", &[number(1, register), data(2, &address.octets())])
}

fn mask(bits: [u8; 4]) -> Vec<u8> {
    let registers = [number(1, FIRST_REGISTER), number(2, FIRST_REGISTER)].concat();
    expression("bitwise", &[registers, number(3, 4), data(4, &bits), data(5, &[0; 4])])
}

fn equals(value: &[u8]) -> Vec<u8> {
    const EQUAL: u32 = 0;
    expression("cmp", &[number(1, FIRST_REGISTER), number(2, EQUAL), data(3, value)])
}

fn within(offset: u32, prefix: Ipv4Net) -> Vec<Vec<u8>> {
    vec![load_address(FIRST_REGISTER, offset), mask(prefix.netmask().octets()), equals(&prefix.network().octets())]
}

fn look_up(set: &str) -> Vec<u8> {
    expression("lookup", &[text(1, set), number(2, FIRST_REGISTER)])
}

fn source_nat() -> Vec<u8> {
    const SOURCE: u32 = 0;
    expression("nat", &[number(1, SOURCE), number(2, IPV4.into()), number(3, FIRST_REGISTER)])
}

fn destination_nat_by_prefix() -> Vec<u8> {
    const DESTINATION: u32 = 1;
    const NETMAP: u32 = 1 << 6;
    let range = [number(3, FIRST_REGISTER), number(4, SECOND_REGISTER)].concat();
    expression("nat", &[number(1, DESTINATION), number(2, IPV4.into()), range, number(7, NETMAP)])
}

impl Statement {
    fn expressions(&self) -> Vec<Vec<u8>> {
        const MARK: u32 = 3;
        const OUTPUT_NAME: u32 = 7;
        const DROP: u32 = 0;
        let source = load_address(FIRST_REGISTER, SOURCE_OFFSET);
        match self {
            Self::LeavesBy(device) => {
                let mut name = device.as_bytes().to_vec();
                name.resize(16, 0);
                vec![load_meta(OUTPUT_NAME), equals(&name)]
            }
            Self::SourceWithin(prefix) => within(SOURCE_OFFSET, *prefix),
            Self::DestinationWithin(prefix) => within(DESTINATION_OFFSET, *prefix),
            Self::SourceIn(set) => vec![source, look_up(set)],
            Self::PairIn(set) => vec![source, load_address(FIRST_REGISTER_CONTINUED, DESTINATION_OFFSET), look_up(set)],
            Self::DestinationIn(set) => vec![
                load_address(FIRST_REGISTER, DESTINATION_OFFSET),
                load_destination_port(FIRST_REGISTER_CONTINUED),
                look_up(set),
            ],
            Self::LacksMark(bits) => vec![load_meta(MARK), mask(bits.to_ne_bytes()), equals(&[0; 4])],
            Self::KeepSource => vec![source, source_nat()],
            Self::SourceTo(address) => vec![load_constant(FIRST_REGISTER, *address), source_nat()],
            Self::DestinationTo(prefix) => vec![
                load_constant(FIRST_REGISTER, prefix.network()),
                load_constant(SECOND_REGISTER, prefix.broadcast()),
                destination_nat_by_prefix(),
            ],
            Self::Masquerade => vec![expression("masq", &[])],
            Self::Drop => {
                let verdict = nested(2, &[nested(2, &[number(1, DROP)])]);
                vec![expression("immediate", &[number(1, VERDICT_REGISTER), verdict])]
            }
        }
    }
}

impl Set {
    fn messages(&self, table: &str, id: u32) -> Vec<u8> {
        // The kernel only stores the type, by which `nft list` prints the elements.
        const ADDRESS_TYPE: u32 = 7;
        const PORT_TYPE: u32 = 13;
        let (key_type, key_length, keys): (_, _, Vec<_>) = match &self.elements {
            Elements::Addresses(addresses) => {
                (ADDRESS_TYPE, 4, addresses.iter().map(|address| address.octets().to_vec()).collect())
            }
            Elements::Pairs(pairs) => {
                let keys = pairs.iter().map(|pair| pair.map(|address| address.octets()).concat());
                (ADDRESS_TYPE << 6 | ADDRESS_TYPE, 8, keys.collect())
            }
            Elements::Endpoints(endpoints) => {
                let key = |end: &SocketAddrV4| [&end.ip().octets()[..], &end.port().to_be_bytes(), &[0, 0]].concat();
                (ADDRESS_TYPE << 6 | PORT_TYPE, 8, endpoints.iter().map(key).collect())
            }
        };
        let names = [text(1, table), text(2, self.name)].concat();
        // A set of a stated size is never rehashed, so it is listed in the same order each time.
        let size = nested(9, &[number(1, keys.len().max(1) as u32)]);
        let mut bytes = message(
            NEW_SET,
            CREATE,
            &[names.clone(), number(4, key_type), number(5, key_length), size, number(10, id)],
        );
        for chunk in keys.chunks(ELEMENTS_PER_MESSAGE) {
            let elements: Vec<_> = chunk.iter().map(|key| nested(1, &[data(1, key)])).collect();
            bytes.extend(message(NEW_ELEMENTS, CREATE, &[names.clone(), nested(3, &elements)]));
        }
        bytes
    }
}

impl Chain {
    fn messages(&self, table: &str) -> Vec<u8> {
        let hook = nested(4, &[number(1, self.hook as u32), number(2, self.priority.cast_unsigned())]);
        let mut bytes = message(NEW_CHAIN, CREATE, &[text(1, table), text(3, self.name), hook, text(7, "nat")]);
        for rule in &self.rules {
            let expressions: Vec<_> = rule.iter().flat_map(Statement::expressions).collect();
            bytes.extend(message(
                NEW_RULE,
                CREATE | APPEND,
                &[text(1, table), text(2, self.name), nested(4, &expressions)],
            ));
        }
        bytes
    }
}

/// One transaction that deletes the table of this name, if there is one, and then sends `then`.
fn after_deleting(table: &str, then: &[u8]) -> Vec<u8> {
    let name = [text(1, table)];
    let deletion = [message(NEW_TABLE, CREATE, &name), message(DELETE_TABLE, 0, &name)].concat();
    [&message(BATCH_BEGIN, 0, &[]), &deletion, then, &message(BATCH_END, 0, &[])].concat()
}

pub fn deletion(table: &str) -> Vec<u8> {
    after_deleting(table, &[])
}

impl Table {
    /// Replaces the table of this name in one transaction, so there is no moment without rules.
    pub fn replacement(&self, name: &str) -> Vec<u8> {
        let mut bytes = message(NEW_TABLE, CREATE, &[text(1, name)]);
        for (id, set) in (1..).zip(&self.sets) {
            bytes.extend(set.messages(name, id));
        }
        for chain in &self.chains {
            bytes.extend(chain.messages(name));
        }
        after_deleting(name, &bytes)
    }

    /// The requests that list the rules and the sets' elements of the table of this name.
    pub fn listings(&self, name: &str) -> Vec<Vec<u8>> {
        let elements = self.sets.iter().map(|set| message(GET_ELEMENTS, DUMP, &[text(1, name), text(2, set.name)]));
        elements.chain([message(GET_RULES, DUMP, &[text(1, name)])]).collect()
    }
}
