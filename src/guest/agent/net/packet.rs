//! Reads, builds and readdresses the headers of IP packets. No I/O.

use std::net::{IpAddr, SocketAddr};

const V4_HEADER_BYTES: usize = 20;
const V6_HEADER_BYTES: usize = 40;
const TCP_HEADER_BYTES: usize = 20;
const UDP_HEADER_BYTES: usize = 8;
const HOP_LIMIT: u8 = 64;
/// How much of a packet an ICMP error quotes. This covers the longest IP header and the ports.
const QUOTED_BYTES: usize = 128;

const ICMP: u8 = 1;
pub const TCP: u8 = 6;
const UDP: u8 = 17;
const ICMP_V6: u8 = 58;

/// Where each header has its checksum.
pub const V4_CHECKSUM: usize = 10;
pub const TCP_CHECKSUM: usize = 16;
const UDP_CHECKSUM: usize = 6;
const ICMP_CHECKSUM: usize = 2;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
const ACK: u8 = 0x10;

/// A packet's source and destination, which are in the same family.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ends {
    pub from: SocketAddr,
    pub to: SocketAddr,
}

impl Ends {
    pub fn reversed(self) -> Self {
        Self { from: self.to, to: self.from }
    }
}

#[derive(Debug, PartialEq)]
pub enum Packet<'a> {
    Tcp(Segment),
    Udp {
        ends: Ends,
        payload: &'a [u8],
    },
    /// An ICMP echo request. Its ports are zero.
    Ping(Ends),
}

/// What the headers of a TCP packet say.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Segment {
    pub ends: Ends,
    pub sequence: u32,
    acknowledged: u32,
    flags: u8,
    /// Where in the packet the TCP header starts, and where the data does.
    pub tcp_offset: usize,
    pub data_offset: usize,
    data_bytes: usize,
}

/// What the checksum field of a TCP header holds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Checksum {
    Complete,
    /// Only the sum of the pseudo-header. The kernel adds the rest if the packet ever needs it.
    Partial,
}

struct IpHeader {
    from: IpAddr,
    to: IpAddr,
    protocol: u8,
    length: usize,
}

fn u16_at(bytes: &[u8], offset: usize) -> u16 {
    u16::from_be_bytes([bytes[offset], bytes[offset + 1]])
}

fn set_u16(bytes: &mut [u8], offset: usize, value: u16) {
    bytes[offset..offset + 2].copy_from_slice(&value.to_be_bytes());
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// Returns `None` for a packet that is malformed, a fragment, meant for many hosts, or of another protocol.
pub fn parse(packet: &[u8]) -> Option<Packet<'_>> {
    const ECHO_REQUEST: u8 = 8;
    const ECHO_REQUEST_V6: u8 = 128;
    let ip = parse_ip_header(packet)?;
    if ip.to.is_multicast() || ip.to == IpAddr::from([255; 4]) {
        return None;
    }
    let body = packet.get(ip.length..)?;
    let start: &[u8; 8] = body.first_chunk()?;
    let ends = Ends { from: (ip.from, u16_at(start, 0)).into(), to: (ip.to, u16_at(start, 2)).into() };
    match (ip.protocol, start[0]) {
        (TCP, _) => {
            let header: &[u8; TCP_HEADER_BYTES] = body.first_chunk()?;
            let header_bytes = usize::from(header[12] >> 4) * 4;
            if header_bytes < TCP_HEADER_BYTES {
                return None;
            }
            Some(Packet::Tcp(Segment {
                ends,
                sequence: u32::from_be_bytes(*header[4..].first_chunk()?),
                acknowledged: u32::from_be_bytes(*header[8..].first_chunk()?),
                flags: header[13],
                tcp_offset: ip.length,
                data_offset: ip.length + header_bytes,
                data_bytes: body.len().checked_sub(header_bytes)?,
            }))
        }
        (UDP, _) => Some(Packet::Udp { ends, payload: &body[UDP_HEADER_BYTES..] }),
        (ICMP, ECHO_REQUEST) | (ICMP_V6, ECHO_REQUEST_V6) => {
            Some(Packet::Ping(Ends { from: (ip.from, 0).into(), to: (ip.to, 0).into() }))
        }
        _ => None,
    }
}

fn parse_ip_header(packet: &[u8]) -> Option<IpHeader> {
    match packet.first()? >> 4 {
        4 => {
            let header: &[u8; V4_HEADER_BYTES] = packet.first_chunk()?;
            let length = usize::from(header[0] & 15) * 4;
            let is_fragment = u16_at(header, 6) & 0x3fff != 0;
            if is_fragment || length < V4_HEADER_BYTES || usize::from(u16_at(header, 2)) != packet.len() {
                return None;
            }
            let from = IpAddr::from(*header[12..].first_chunk::<4>()?);
            let to = IpAddr::from(*header[16..].first_chunk::<4>()?);
            Some(IpHeader { from, to, protocol: header[9], length })
        }
        6 => {
            let header: &[u8; V6_HEADER_BYTES] = packet.first_chunk()?;
            if V6_HEADER_BYTES + usize::from(u16_at(header, 4)) != packet.len() {
                return None;
            }
            let from = IpAddr::from(*header[8..].first_chunk::<16>()?);
            let to = IpAddr::from(*header[24..].first_chunk::<16>()?);
            Some(IpHeader { from, to, protocol: header[6], length: V6_HEADER_BYTES })
        }
        _ => None,
    }
}

/// Adds `bytes` to `start` as 16-bit words in one's complement, which is how all these checksums are made.
fn sum(start: u16, bytes: &[u8]) -> u16 {
    let mut total = u64::from(start);
    let mut offset = 0;
    while offset + 1 < bytes.len() {
        total += u64::from(u16_at(bytes, offset));
        offset += 2;
    }
    if offset < bytes.len() {
        total += u64::from(bytes[offset]) << 8;
    }
    while total > 0xffff {
        total = (total >> 16) + (total & 0xffff);
    }
    total as u16
}

/// What a sum gains when `old` is replaced by `new`.
pub fn sum_difference(old: &[u8], new: &[u8]) -> u16 {
    sum(!sum(0, old), new)
}

/// `addresses` is the source followed by the destination.
fn pseudo_header_sum(addresses: &[u8], protocol: u8, body_bytes: usize) -> u16 {
    let [high, low] = (body_bytes as u16).to_be_bytes();
    sum(sum(0, addresses), &[0, protocol, high, low])
}

fn set_v4_checksum(header: &mut [u8]) {
    set_u16(header, V4_CHECKSUM, 0);
    set_u16(header, V4_CHECKSUM, !sum(0, header));
}

/// Puts an IP header in front of `body`, and fills in the checksum at `checksum_offset` in the body.
fn build(ends: Ends, protocol: u8, mut body: Vec<u8>, checksum_offset: usize) -> Vec<u8> {
    let addresses = [octets(ends.from.ip()), octets(ends.to.ip())].concat();
    let start = if protocol == ICMP { 0 } else { pseudo_header_sum(&addresses, protocol, body.len()) };
    let checksum = !sum(start, &body);
    // In UDP, zero would mean that there is no checksum. All ones is the same number in one's complement.
    set_u16(&mut body, checksum_offset, if checksum == 0 { 0xffff } else { checksum });
    let mut packet;
    if ends.from.is_ipv4() {
        packet = [&[0x45, 0, 0, 0, 0, 0, 0, 0, HOP_LIMIT, protocol, 0, 0], &addresses[..]].concat();
        set_u16(&mut packet, 2, (V4_HEADER_BYTES + body.len()) as u16);
        set_v4_checksum(&mut packet);
    } else {
        packet = [&[0x60, 0, 0, 0, 0, 0, protocol, HOP_LIMIT], &addresses[..]].concat();
        set_u16(&mut packet, 4, body.len() as u16);
    }
    packet.append(&mut body);
    packet
}

fn set_ports(header: &mut [u8], ends: Ends) {
    set_u16(header, 0, ends.from.port());
    set_u16(header, 2, ends.to.port());
}

pub fn udp(ends: Ends, payload: &[u8]) -> Vec<u8> {
    let mut body = [&[0; UDP_HEADER_BYTES], payload].concat();
    set_ports(&mut body, ends);
    set_u16(&mut body, 4, (UDP_HEADER_BYTES + payload.len()) as u16);
    build(ends, UDP, body, UDP_CHECKSUM)
}

fn tcp(ends: Ends, sequence: u32, acknowledged: u32, flags: u8, data: &[u8]) -> Vec<u8> {
    let mut body = [&[0; TCP_HEADER_BYTES], data].concat();
    set_ports(&mut body, ends);
    body[4..8].copy_from_slice(&sequence.to_be_bytes());
    body[8..12].copy_from_slice(&acknowledged.to_be_bytes());
    body[12] = (TCP_HEADER_BYTES as u8 / 4) << 4;
    body[13] = flags;
    build(ends, TCP, body, TCP_CHECKSUM)
}

/// The ICMP error "port unreachable" for `packet`, which went between `ends`. Of all ICMP errors, it is the
/// one that every kernel reports to a connected UDP socket.
pub fn unreachable(ends: Ends, packet: &[u8]) -> Vec<u8> {
    let (protocol, type_and_code) = if ends.from.is_ipv4() { (ICMP, [3, 3]) } else { (ICMP_V6, [1, 4]) };
    let body = [&type_and_code[..], &[0; 6], &packet[..packet.len().min(QUOTED_BYTES)]].concat();
    build(ends.reversed(), protocol, body, ICMP_CHECKSUM)
}

impl Segment {
    /// Whether this is the SYN with which a client opens a connection.
    pub fn is_opening(&self) -> bool {
        self.flags & (SYN | ACK | RST) == SYN
    }

    pub fn is_reset(&self) -> bool {
        self.flags & RST != 0
    }

    pub fn is_last(&self) -> bool {
        self.flags & FIN != 0
    }

    /// The reset with which a closed port answers this segment.
    pub fn reset(&self) -> Vec<u8> {
        if self.flags & ACK != 0 {
            return tcp(self.ends.reversed(), self.acknowledged, 0, RST, &[]);
        }
        let length = self.data_bytes as u32 + (self.flags & (SYN | FIN)).count_ones();
        tcp(self.ends.reversed(), 0, self.sequence.wrapping_add(length), RST | ACK, &[])
    }

    /// A bare acknowledgement of this SYN. A client that is still connecting ignores it. If the client has
    /// given up, which sends nothing, its kernel answers with a reset.
    pub fn probe(&self) -> Vec<u8> {
        tcp(self.ends.reversed(), 0, self.sequence.wrapping_add(1), ACK, &[])
    }

    /// Gives `packet`, from which this segment was parsed, other ends of the same family. It never reads the
    /// data.
    pub fn readdress(&self, packet: &mut [u8], ends: Ends, checksum: Checksum) {
        let (ip, tcp) = packet.split_at_mut(self.tcp_offset);
        let addresses = if self.ends.from.is_ipv4() { 12..V4_HEADER_BYTES } else { 8..V6_HEADER_BYTES };
        let sum_of_ends = |ip: &[u8], tcp: &[u8]| sum(sum(0, &ip[addresses.clone()]), &tcp[..4]);
        let old_sum = sum_of_ends(ip, tcp);
        let (from, to) = ip[addresses.clone()].split_at_mut(addresses.len() / 2);
        from.copy_from_slice(&octets(ends.from.ip()));
        to.copy_from_slice(&octets(ends.to.ip()));
        set_ports(tcp, ends);
        if self.ends.from.is_ipv4() {
            set_v4_checksum(ip);
        }
        let field = match checksum {
            Checksum::Partial => pseudo_header_sum(&ip[addresses.clone()], TCP, tcp.len()),
            // Adding a sum's complement takes it away (RFC 1624).
            Checksum::Complete => {
                let without_ends = sum(!u16_at(tcp, TCP_CHECKSUM), &(!old_sum).to_be_bytes());
                !sum(without_ends, &sum_of_ends(ip, tcp).to_be_bytes())
            }
        };
        set_u16(tcp, TCP_CHECKSUM, field);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::fuzzing::{damage, edits, seeded};
    use super::*;

    /// Unicast ends in the given family, made from any numbers.
    fn ends(is_v6: bool, numbers: [u128; 2]) -> Ends {
        let [from, to] = numbers.map(|number| {
            let bytes = (number >> 1).to_be_bytes();
            let address =
                if is_v6 { IpAddr::from(bytes) } else { IpAddr::from(*bytes.first_chunk::<4>().unwrap()) };
            SocketAddr::new(address, number as u16)
        });
        Ends { from, to }
    }

    fn segment_of(packet: &[u8]) -> Segment {
        let Some(Packet::Tcp(segment)) = parse(packet) else { panic!("not TCP: {packet:?}") };
        segment
    }

    /// Checks a packet's checksums as its receiver would.
    fn has_valid_checksums(packet: &[u8]) -> bool {
        let ip = parse_ip_header(packet).unwrap();
        let (header, body) = packet.split_at(ip.length);
        let addresses = [octets(ip.from), octets(ip.to)].concat();
        let start =
            if ip.protocol == ICMP { 0 } else { pseudo_header_sum(&addresses, ip.protocol, body.len()) };
        (ip.from.is_ipv6() || sum(0, header) == 0xffff) && sum(start, body) == 0xffff
    }

    #[test]
    fn a_reset_acknowledges_a_syn_and_continues_any_other_segment() {
        let ends = ends(false, [1 << 120, 2 << 120]);
        let reset = segment_of(&segment_of(&tcp(ends, u32::MAX, 0, SYN, b"early")).reset());
        assert_eq!((reset.ends, reset.flags, reset.acknowledged), (ends.reversed(), RST | ACK, 5));
        let reset = segment_of(&segment_of(&tcp(ends, 1, 77, ACK, b"late")).reset());
        assert_eq!((reset.flags, reset.sequence), (RST, 77));
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn a_readdressed_segment_keeps_its_data_and_a_valid_checksum(
            is_v6: bool, old: [u128; 2], new: [u128; 2], sequence: u32, data: Vec<u8>, is_partial: bool,
        ) {
            let mut packet = tcp(ends(is_v6, old), sequence, 0, ACK, &data);
            let segment = segment_of(&packet);
            let checksum = if is_partial { Checksum::Partial } else { Checksum::Complete };
            segment.readdress(&mut packet, ends(is_v6, new), checksum);
            if is_partial {
                let finished = !sum(0, &packet[segment.tcp_offset..]);
                set_u16(&mut packet, segment.tcp_offset + TCP_CHECKSUM, finished);
            }
            prop_assert!(has_valid_checksums(&packet));
            prop_assert_eq!(segment_of(&packet), Segment { ends: ends(is_v6, new), ..segment });
            prop_assert_eq!(&packet[segment.data_offset..], data);
        }

        #[test]
        fn whatever_is_read_from_a_damaged_packet_can_be_answered(
            is_v6: bool, is_tcp: bool, numbers: [u128; 2], data: Vec<u8>, edits in edits(),
        ) {
            let ends = ends(is_v6, numbers);
            let whole = if is_tcp { tcp(ends, 1, 2, SYN, &data) } else { udp(ends, &data) };
            prop_assert!(has_valid_checksums(&whole));
            let mut packet = damage(whole, &edits);
            match parse(&packet) {
                Some(Packet::Tcp(segment)) => {
                    prop_assert!(has_valid_checksums(&segment.reset()) && has_valid_checksums(&segment.probe()));
                    segment.readdress(&mut packet, segment.ends.reversed(), Checksum::Complete);
                    prop_assert_eq!(&packet[segment.tcp_offset..][..2], segment.ends.to.port().to_be_bytes());
                }
                Some(Packet::Udp { ends, .. } | Packet::Ping(ends)) => {
                    prop_assert!(has_valid_checksums(&unreachable(ends, &packet)));
                }
                None => {}
            }
        }
    }
}
