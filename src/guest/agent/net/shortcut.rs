//! Has the kernel reflect a connection's data by itself, which saves copying it to the agent and back.
//!
//! A BPF program on the default route readdresses the packets that it finds in a table. Every SYN, FIN and
//! reset still goes to the agent, and so does all else on a kernel without BPF, so only speed depends on this.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use super::bpf::Register::{Frame, R0, R1, R2, R3, R4, R5, R6, R7};
use super::bpf::{Condition, Helper, Map, Program};
use super::packet::{self, Ends, FIN, RST, SYN, TCP, TCP_CHECKSUM, V4_CHECKSUM};

/// A connection takes two entries. One that finds no room is reflected by the agent.
const MAX_ENTRIES: u32 = 512;
const PORTS_BYTES: usize = 4;
/// Where a TCP header has its flags.
const TCP_FLAGS: i16 = 13;
/// Where on its stack the program keeps a copy of the headers.
const HEADERS: i16 = -64;

/// Where things are in one family's IP header. The addresses come last, so the ports follow them directly.
struct Layout {
    protocol: i16,
    addresses: i16,
    length: i16,
}

const V4: Layout = Layout { protocol: 9, addresses: 12, length: 20 };
const V6: Layout = Layout { protocol: 6, addresses: 8, length: 40 };

/// The table for one family. A key is a packet's addresses and ports. Its value is their replacement,
/// then what the new addresses add to a checksum, and then what the new ports add.
pub struct Shortcut {
    table: Map,
    is_ipv4: bool,
}

impl Shortcut {
    /// Returns the table for the family of `address`, and the program for that family's route.
    pub fn new(address: IpAddr, device_index: u32) -> io::Result<(Self, OwnedFd)> {
        let layout = if address.is_ipv4() { V4 } else { V6 };
        let key_bytes = (layout.length - layout.addresses) as usize + PORTS_BYTES;
        let table = Map::new(key_bytes, key_bytes + 2 * size_of::<u16>(), MAX_ENTRIES)?;
        let shortcut = Self { table, is_ipv4: address.is_ipv4() };
        let program = shortcut.program(&layout, key_bytes as i16, device_index).load()?;
        Ok((shortcut, program))
    }

    /// From now on, packets between `old` get the ends `new`. Ends of the other family are ignored.
    pub fn add(&self, old: Ends, new: Ends) {
        if old.to.is_ipv4() != self.is_ipv4 {
            return;
        }
        let key = encode(old);
        let replacement = encode(new);
        let ports = key.len() - PORTS_BYTES;
        let for_addresses = packet::sum_difference(&key[..ports], &replacement[..ports]);
        let for_ports = packet::sum_difference(&key[ports..], &replacement[ports..]);
        let value = [&replacement[..], &for_addresses.to_be_bytes(), &for_ports.to_be_bytes()].concat();
        let _ = self.table.insert(&key, &value);
    }

    pub fn remove(&self, old: Ends) {
        if old.to.is_ipv4() == self.is_ipv4 {
            self.table.remove(&encode(old));
        }
    }

    fn program(&self, ip: &Layout, key_bytes: i16, device_index: u32) -> Program {
        const V4_WITHOUT_OPTIONS: u8 = 0x45;
        const IN_PSEUDO_HEADER: i32 = 0x10;
        const AS_RECEIVED: i32 = 1;
        let packet = R6;
        let value = R7;
        let mut program = Program::default();

        // Copy the headers to the stack, and go on only with TCP that neither opens nor ends a connection.
        program
            .copy(packet, R1)
            .set(R2, 0)
            .point_at_stack(R3, HEADERS)
            .set(R4, (ip.length + TCP_FLAGS + 1).into());
        program.call(Helper::LoadBytes).pass_if_result(Condition::IsNot, 0);
        if self.is_ipv4 {
            program.load_u8(R0, Frame, HEADERS).pass_if_result(Condition::IsNot, V4_WITHOUT_OPTIONS);
        }
        program.load_u8(R0, Frame, HEADERS + ip.protocol).pass_if_result(Condition::IsNot, TCP);
        program.load_u8(R0, Frame, HEADERS + ip.length + TCP_FLAGS);
        program.pass_if_result(Condition::HasAnyBitOf, SYN | FIN | RST);

        // Look the addresses and ports up, and replace them.
        program.point_at_map(R1, &self.table).point_at_stack(R2, HEADERS + ip.addresses);
        program.call(Helper::MapLookup).pass_if_result(Condition::Is, 0).copy(value, R0);
        program
            .copy(R1, packet)
            .set(R2, ip.addresses.into())
            .copy(R3, value)
            .set(R4, key_bytes.into())
            .set(R5, 0);
        program.call(Helper::StoreBytes).pass_if_result(Condition::IsNot, 0);

        // Add the differences to the checksums.
        let mut adjust = |helper, checksum_offset: usize, difference_offset, flags| {
            program.copy(R1, packet).set(R2, checksum_offset as i32).set(R3, 0);
            program.load_u16(R4, value, difference_offset).set(R5, flags).call(helper);
        };
        let tcp_checksum = ip.length as usize + TCP_CHECKSUM;
        adjust(Helper::ReplaceTcpChecksum, tcp_checksum, key_bytes, IN_PSEUDO_HEADER);
        adjust(Helper::ReplaceTcpChecksum, tcp_checksum, key_bytes + 2, 0);
        if self.is_ipv4 {
            adjust(Helper::ReplaceIpChecksum, V4_CHECKSUM, key_bytes, 0);
        }

        // Deliver the packet as if the agent had written it to the device.
        program.set(R1, device_index as i32).set(R2, AS_RECEIVED).call(Helper::Redirect);
        program
    }
}

/// The addresses and ports as they are in a packet.
fn encode(ends: Ends) -> Vec<u8> {
    let [from, to] = [ends.from, ends.to].map(|end| packet::octets(end.ip()));
    [&from[..], &to, &ends.from.port().to_be_bytes(), &ends.to.port().to_be_bytes()].concat()
}
