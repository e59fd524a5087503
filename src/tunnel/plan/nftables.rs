//! Encodes a node's NAT rules as netlink messages. The numbers are those of `linux/netfilter/nf_tables.h`.
//!
//! The agent does not run `nft` on a node. `nft` reads the sets of every table before it acts, and versions up to 1.1.1
//! crash on the user data that later versions attach to a set. So ours could crash on the node's sets, or the node's on
//! ours. These messages read only our own table, and attach no user data.

use std::net::{Ipv4Addr, SocketAddrV4};

use ipnet::Ipv4Net;

use super::node_rules::{Chain, Elements, Pair, Set, Statement, Table};

// The types of messages. The high byte is NFTABLES_SUBSYSTEM, and the low byte is the kernel's NFT_MSG_*.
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

// The flags of messages.
const REQUEST: u16 = 0x001;
const DUMP: u16 = 0x300;
const CREATE: u16 = 0x400;
const APPEND: u16 = 0x800;

/// This flag marks an attribute whose value is a list of attributes.
const NESTED: u16 = 0x8000;

/// The types of attributes, under the kernel's names without their prefix `NFTA_`.
/// `DREG` is a destination register, and `SREG` a source register.
mod nfta {
    pub const TABLE_NAME: u16 = 1;
    pub const CHAIN_TABLE: u16 = 1;
    pub const CHAIN_NAME: u16 = 3;
    pub const CHAIN_HOOK: u16 = 4;
    pub const CHAIN_TYPE: u16 = 7;
    pub const HOOK_HOOKNUM: u16 = 1;
    pub const HOOK_PRIORITY: u16 = 2;
    pub const RULE_TABLE: u16 = 1;
    pub const RULE_CHAIN: u16 = 2;
    pub const RULE_EXPRESSIONS: u16 = 4;

    pub const SET_TABLE: u16 = 1;
    pub const SET_NAME: u16 = 2;
    pub const SET_KEY_TYPE: u16 = 4;
    pub const SET_KEY_LEN: u16 = 5;
    pub const SET_DESC: u16 = 9;
    pub const SET_ID: u16 = 10;
    pub const SET_DESC_SIZE: u16 = 1;
    pub const SET_ELEM_LIST_TABLE: u16 = 1;
    pub const SET_ELEM_LIST_SET: u16 = 2;
    pub const SET_ELEM_LIST_ELEMENTS: u16 = 3;
    pub const SET_ELEM_KEY: u16 = 1;

    pub const LIST_ELEM: u16 = 1;
    pub const DATA_VALUE: u16 = 1;
    pub const DATA_VERDICT: u16 = 2;
    pub const VERDICT_CODE: u16 = 1;
    pub const EXPR_NAME: u16 = 1;
    pub const EXPR_DATA: u16 = 2;

    pub const META_DREG: u16 = 1;
    pub const META_KEY: u16 = 2;
    pub const PAYLOAD_DREG: u16 = 1;
    pub const PAYLOAD_BASE: u16 = 2;
    pub const PAYLOAD_OFFSET: u16 = 3;
    pub const PAYLOAD_LEN: u16 = 4;
    pub const IMMEDIATE_DREG: u16 = 1;
    pub const IMMEDIATE_DATA: u16 = 2;
    pub const BITWISE_SREG: u16 = 1;
    pub const BITWISE_DREG: u16 = 2;
    pub const BITWISE_LEN: u16 = 3;
    pub const BITWISE_MASK: u16 = 4;
    pub const BITWISE_XOR: u16 = 5;
    pub const CMP_SREG: u16 = 1;
    pub const CMP_OP: u16 = 2;
    pub const CMP_DATA: u16 = 3;
    pub const LOOKUP_SET: u16 = 1;
    pub const LOOKUP_SREG: u16 = 2;
    pub const NAT_TYPE: u16 = 1;
    pub const NAT_FAMILY: u16 = 2;
    pub const NAT_REG_ADDR_MIN: u16 = 3;
    pub const NAT_REG_ADDR_MAX: u16 = 4;
    pub const NAT_FLAGS: u16 = 7;
}

const IPV4: u8 = 2;
const NFTABLES_SUBSYSTEM: u8 = 10;
/// The bytes of netlink's header and of netfilter's, with which each message starts.
pub const HEADERS: usize = 20;
/// A set's elements are sent in parts, since an attribute's length has only 16 bits.
const ELEMENTS_PER_MESSAGE: usize = 1024;

// A rule is a small program, which loads values into registers and then compares or uses them.
const VERDICT_REGISTER: u32 = 0;
const FIRST_REGISTER: u32 = 1;
const SECOND_REGISTER: u32 = 2;
/// The kernel numbers the same storage twice: as 16-byte registers from 1, and as 4-byte ones from 8. So this is
/// bytes 4 to 7 of register 1, where the second part of a key goes.
const FIRST_REGISTER_CONTINUED: u32 = 9;

// Where an IPv4 header has its addresses.
const SOURCE_OFFSET: u32 = 12;
const DESTINATION_OFFSET: u32 = 16;

/// An attribute is its length, its type and its value, padded to a multiple of four bytes.
fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = 4 + value.len() as u16;
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// nftables wants numbers in network order, though netlink's own headers are in the host's.
fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, &[value.as_bytes(), b"\0"].concat())
}

fn nested(kind: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NESTED, &parts.concat())
}

fn data(kind: u16, value: &[u8]) -> Vec<u8> {
    nested(kind, &[attribute(nfta::DATA_VALUE, value)])
}

fn message(kind: u16, flags: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    let body = attributes.concat();
    let length = (HEADERS + body.len()) as u32;
    let sequence_and_port = [0; 8];
    // Netfilter's header has the address family, a version, and two bytes that name the subsystem of a batch.
    let netfilter_header =
        if matches!(kind, BATCH_BEGIN | BATCH_END) { [0, 0, 0, NFTABLES_SUBSYSTEM] } else { [IPV4, 0, 0, 0] };
    let mut bytes = Vec::new();
    bytes.extend(length.to_ne_bytes());
    bytes.extend(kind.to_ne_bytes());
    bytes.extend((REQUEST | flags).to_ne_bytes());
    bytes.extend(sequence_and_port);
    bytes.extend(netfilter_header);
    bytes.extend(body);
    bytes
}

/// An expression is one instruction of a rule.
fn expression(name: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    nested(nfta::LIST_ELEM, &[text(nfta::EXPR_NAME, name), nested(nfta::EXPR_DATA, attributes)])
}

/// Loads a fact about the packet, such as its mark, into the first register.
fn load_meta(key: u32) -> Vec<u8> {
    expression("meta", &[number(nfta::META_DREG, FIRST_REGISTER), number(nfta::META_KEY, key)])
}

fn load_payload(register: u32, header: u32, offset: u32, length: u32) -> Vec<u8> {
    let attributes = [
        number(nfta::PAYLOAD_DREG, register),
        number(nfta::PAYLOAD_BASE, header),
        number(nfta::PAYLOAD_OFFSET, offset),
        number(nfta::PAYLOAD_LEN, length),
    ];
    expression("payload", &attributes)
}

fn load_address(register: u32, offset: u32) -> Vec<u8> {
    const NETWORK_HEADER: u32 = 1;
    const ADDRESS_LENGTH: u32 = 4;
    load_payload(register, NETWORK_HEADER, offset, ADDRESS_LENGTH)
}

fn load_destination_port(register: u32) -> Vec<u8> {
    const TRANSPORT_HEADER: u32 = 2;
    const PORT_OFFSET: u32 = 2;
    const PORT_LENGTH: u32 = 2;
    load_payload(register, TRANSPORT_HEADER, PORT_OFFSET, PORT_LENGTH)
}

fn load_constant(register: u32, address: Ipv4Addr) -> Vec<u8> {
    expression("immediate", &[number(nfta::IMMEDIATE_DREG, register), data(nfta::IMMEDIATE_DATA, &address.octets())])
}

/// Keeps only these bits of the first register.
fn mask(bits: [u8; 4]) -> Vec<u8> {
    let attributes = [
        number(nfta::BITWISE_SREG, FIRST_REGISTER),
        number(nfta::BITWISE_DREG, FIRST_REGISTER),
        number(nfta::BITWISE_LEN, 4),
        data(nfta::BITWISE_MASK, &bits),
        data(nfta::BITWISE_XOR, &[0; 4]),
    ];
    expression("bitwise", &attributes)
}

/// Goes on with the rule only if the first register has this value.
fn equals(value: &[u8]) -> Vec<u8> {
    const EQUAL: u32 = 0;
    expression(
        "cmp",
        &[number(nfta::CMP_SREG, FIRST_REGISTER), number(nfta::CMP_OP, EQUAL), data(nfta::CMP_DATA, value)],
    )
}

/// Goes on with the rule only if the address at this offset is within the prefix.
fn within(offset: u32, prefix: Ipv4Net) -> Vec<Vec<u8>> {
    vec![load_address(FIRST_REGISTER, offset), mask(prefix.netmask().octets()), equals(&prefix.network().octets())]
}

/// Goes on with the rule only if the first register holds an element of this set.
fn look_up(set: &str) -> Vec<u8> {
    expression("lookup", &[text(nfta::LOOKUP_SET, set), number(nfta::LOOKUP_SREG, FIRST_REGISTER)])
}

/// Translates the source to the address in the first register.
fn source_nat() -> Vec<u8> {
    const SOURCE: u32 = 0;
    let attributes = [
        number(nfta::NAT_TYPE, SOURCE),
        number(nfta::NAT_FAMILY, IPV4.into()),
        number(nfta::NAT_REG_ADDR_MIN, FIRST_REGISTER),
    ];
    expression("nat", &attributes)
}

/// Translates the destination into the prefix whose first and last addresses are in the two registers.
fn destination_nat_by_prefix() -> Vec<u8> {
    const DESTINATION: u32 = 1;
    // This flag replaces the network bits, and keeps the host bits.
    const NETMAP: u32 = 1 << 6;
    let attributes = [
        number(nfta::NAT_TYPE, DESTINATION),
        number(nfta::NAT_FAMILY, IPV4.into()),
        number(nfta::NAT_REG_ADDR_MIN, FIRST_REGISTER),
        number(nfta::NAT_REG_ADDR_MAX, SECOND_REGISTER),
        number(nfta::NAT_FLAGS, NETMAP),
    ];
    expression("nat", &attributes)
}

fn drop_packet() -> Vec<u8> {
    const DROP: u32 = 0;
    let verdict = nested(nfta::DATA_VERDICT, &[number(nfta::VERDICT_CODE, DROP)]);
    expression("immediate", &[number(nfta::IMMEDIATE_DREG, VERDICT_REGISTER), nested(nfta::IMMEDIATE_DATA, &[verdict])])
}

impl Statement {
    fn expressions(&self) -> Vec<Vec<u8>> {
        const MARK: u32 = 3;
        const OUTPUT_DEVICE_NAME: u32 = 7;
        const DEVICE_NAME_LENGTH: usize = 16;
        let source = load_address(FIRST_REGISTER, SOURCE_OFFSET);
        match self {
            Self::LeavesBy(device) => {
                let mut name = device.as_bytes().to_vec();
                name.resize(DEVICE_NAME_LENGTH, 0);
                vec![load_meta(OUTPUT_DEVICE_NAME), equals(&name)]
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
            // A register holds the mark in the host's order.
            Self::LacksMark(bits) => vec![load_meta(MARK), mask(bits.to_ne_bytes()), equals(&[0; 4])],
            // Translating the source to itself stops later rules from translating it.
            Self::KeepSource => vec![source, source_nat()],
            Self::SourceTo(address) => vec![load_constant(FIRST_REGISTER, *address), source_nat()],
            Self::DestinationTo(prefix) => vec![
                load_constant(FIRST_REGISTER, prefix.network()),
                load_constant(SECOND_REGISTER, prefix.broadcast()),
                destination_nat_by_prefix(),
            ],
            Self::Masquerade => vec![expression("masq", &[])],
            Self::Drop => vec![drop_packet()],
        }
    }
}

/// A set's elements, as the kernel stores them.
struct Keys {
    /// The kernel does not use the type. `nft list` prints the elements by it.
    data_type: u32,
    length: u32,
    values: Vec<Vec<u8>>,
}

impl Elements {
    fn keys(&self) -> Keys {
        const ADDRESS: u32 = 7;
        const PORT: u32 = 13;
        // The type of a concatenation has six bits for each part.
        const TWO_ADDRESSES: u32 = ADDRESS << 6 | ADDRESS;
        const ADDRESS_AND_PORT: u32 = ADDRESS << 6 | PORT;
        match self {
            Self::Addresses(addresses) => {
                let values = addresses.iter().map(|address| address.octets().to_vec()).collect();
                Keys { data_type: ADDRESS, length: 4, values }
            }
            Self::Pairs(pairs) => {
                let key = |pair: &Pair| [pair.source.octets(), pair.destination.octets()].concat();
                Keys { data_type: TWO_ADDRESSES, length: 8, values: pairs.iter().map(key).collect() }
            }
            Self::Endpoints(endpoints) => Keys {
                data_type: ADDRESS_AND_PORT,
                length: 8,
                values: endpoints.iter().copied().map(endpoint_key).collect(),
            },
        }
    }
}

/// Each part of a key is padded to four bytes.
fn endpoint_key(endpoint: SocketAddrV4) -> Vec<u8> {
    let mut key = endpoint.ip().octets().to_vec();
    key.extend(endpoint.port().to_be_bytes());
    key.resize(8, 0);
    key
}

impl Set {
    /// The attributes that say which set a message about elements means.
    fn reference(&self, table: &str) -> Vec<u8> {
        [text(nfta::SET_ELEM_LIST_TABLE, table), text(nfta::SET_ELEM_LIST_SET, self.name)].concat()
    }

    fn messages(&self, table: &str, id: u32) -> Vec<u8> {
        let keys = self.elements.keys();
        // A set of a stated size is never rehashed, so it is listed in the same order each time.
        // That matters, since changes are noticed by a digest of the listing.
        let size = keys.values.len().max(1) as u32;
        let definition = [
            text(nfta::SET_TABLE, table),
            text(nfta::SET_NAME, self.name),
            number(nfta::SET_KEY_TYPE, keys.data_type),
            number(nfta::SET_KEY_LEN, keys.length),
            nested(nfta::SET_DESC, &[number(nfta::SET_DESC_SIZE, size)]),
            number(nfta::SET_ID, id),
        ];
        let mut bytes = message(NEW_SET, CREATE, &definition);
        for chunk in keys.values.chunks(ELEMENTS_PER_MESSAGE) {
            let elements: Vec<_> =
                chunk.iter().map(|key| nested(nfta::LIST_ELEM, &[data(nfta::SET_ELEM_KEY, key)])).collect();
            let attributes = [self.reference(table), nested(nfta::SET_ELEM_LIST_ELEMENTS, &elements)];
            bytes.extend(message(NEW_ELEMENTS, CREATE, &attributes));
        }
        bytes
    }
}

impl Chain {
    fn messages(&self, table: &str) -> Vec<u8> {
        let hook =
            [number(nfta::HOOK_HOOKNUM, self.hook as u32), number(nfta::HOOK_PRIORITY, self.priority.cast_unsigned())];
        let definition = [
            text(nfta::CHAIN_TABLE, table),
            text(nfta::CHAIN_NAME, self.name),
            nested(nfta::CHAIN_HOOK, &hook),
            text(nfta::CHAIN_TYPE, "nat"),
        ];
        let mut bytes = message(NEW_CHAIN, CREATE, &definition);
        for rule in &self.rules {
            let expressions: Vec<_> = rule.iter().flat_map(Statement::expressions).collect();
            let attributes = [
                text(nfta::RULE_TABLE, table),
                text(nfta::RULE_CHAIN, self.name),
                nested(nfta::RULE_EXPRESSIONS, &expressions),
            ];
            bytes.extend(message(NEW_RULE, CREATE | APPEND, &attributes));
        }
        bytes
    }
}

/// One transaction that deletes the table of this name, if there is one, and then sends the `further` messages.
fn after_deleting(table: &str, further: &[u8]) -> Vec<u8> {
    let name = [text(nfta::TABLE_NAME, table)];
    let mut bytes = message(BATCH_BEGIN, 0, &[]);
    // Deleting a table that does not exist would fail the transaction, but creating one that exists does not.
    bytes.extend(message(NEW_TABLE, CREATE, &name));
    bytes.extend(message(DELETE_TABLE, 0, &name));
    bytes.extend(further);
    bytes.extend(message(BATCH_END, 0, &[]));
    bytes
}

pub fn deletion(table: &str) -> Vec<u8> {
    after_deleting(table, &[])
}

impl Table {
    /// Replaces the table of this name in one transaction, so there is no moment without rules.
    pub fn replacement(&self, name: &str) -> Vec<u8> {
        let mut bytes = message(NEW_TABLE, CREATE, &[text(nfta::TABLE_NAME, name)]);
        for (id, set) in (1..).zip(&self.sets) {
            bytes.extend(set.messages(name, id));
        }
        for chain in &self.chains {
            bytes.extend(chain.messages(name));
        }
        after_deleting(name, &bytes)
    }

    /// The requests that list the sets' elements and the rules of the table of this name.
    pub fn listings(&self, name: &str) -> Vec<Vec<u8>> {
        let mut requests: Vec<_> =
            self.sets.iter().map(|set| message(GET_ELEMENTS, DUMP, &[set.reference(name)])).collect();
        requests.push(message(GET_RULES, DUMP, &[text(nfta::RULE_TABLE, name)]));
        requests
    }
}
