//! Answers DNS queries from the table of names. No query ever leaves the guest. No I/O.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::names::Names;

pub const PORT: u16 = 53;
const HEADER_BYTES: usize = 12;
const MAX_LABEL_BYTES: usize = 63;
/// The limit on an encoded name. It keeps every answer within the 512 bytes that any client takes over UDP.
const MAX_NAME_BYTES: usize = 255;
const TTL_SECONDS: u32 = 60;

const TYPE_A: u16 = 1;
const TYPE_AAAA: u16 = 28;
const CLASS_INTERNET: u16 = 1;

const IS_RESPONSE: u16 = 0x8000;
const OPCODE: u16 = 0x7800;
const AUTHORITATIVE: u16 = 0x0400;
const RECURSION_DESIRED: u16 = 0x0100;
const RECURSION_AVAILABLE: u16 = 0x0080;

const NO_ERROR: u16 = 0;
const FORMAT_ERROR: u16 = 1;
const NO_SUCH_NAME: u16 = 3;
const NOT_IMPLEMENTED: u16 = 4;

struct Question<'a> {
    /// The question as it was sent. Some clients check that the answer repeats its upper and lower case.
    encoded: &'a [u8],
    /// In lower case. It is `None` if no host could have this name.
    name: Option<String>,
    record_type: u16,
    class: u16,
}

/// Returns `None` for a message that is not a query.
pub fn answer(query: &[u8], names: &mut Names) -> Option<Vec<u8>> {
    let (header, body) = query.split_first_chunk::<HEADER_BYTES>()?;
    let flags = u16::from_be_bytes([header[2], header[3]]);
    if flags & IS_RESPONSE != 0 {
        return None;
    }
    if flags & OPCODE != 0 {
        return Some(response(header, NOT_IMPLEMENTED, None, None));
    }
    let has_one_question = header[4..6] == [0, 1];
    let (true, Some(question)) = (has_one_question, parse_question(body)) else {
        return Some(response(header, FORMAT_ERROR, None, None));
    };
    let Some(name) = &question.name else {
        return Some(response(header, NO_SUCH_NAME, Some(&question), None));
    };
    let is_local = name == "localhost" || name.ends_with(".localhost");
    let address = match (question.class, question.record_type) {
        (CLASS_INTERNET, TYPE_A) if is_local => Some(Ipv4Addr::LOCALHOST.octets().to_vec()),
        (CLASS_INTERNET, TYPE_AAAA) if is_local => Some(Ipv6Addr::LOCALHOST.octets().to_vec()),
        (CLASS_INTERNET, TYPE_A) => names.v4(name).map(|address| address.octets().to_vec()),
        (CLASS_INTERNET, TYPE_AAAA) => names.v6(name).map(|address| address.octets().to_vec()),
        _ => None,
    };
    Some(response(header, NO_ERROR, Some(&question), address.as_deref()))
}

/// Reads the first question. Its name cannot be compressed, since no name comes before it.
fn parse_question(body: &[u8]) -> Option<Question<'_>> {
    let mut labels = Vec::new();
    let mut offset = 0;
    loop {
        let length = usize::from(*body.get(offset)?);
        offset += 1;
        if length > MAX_LABEL_BYTES || offset + length > MAX_NAME_BYTES {
            return None;
        }
        if length == 0 {
            break;
        }
        labels.push(body.get(offset..offset + length)?);
        offset += length;
    }
    let fields: &[u8; 4] = body.get(offset..)?.first_chunk()?;
    Some(Question {
        encoded: &body[..offset + fields.len()],
        name: host_name(&labels),
        record_type: u16::from_be_bytes([fields[0], fields[1]]),
        class: u16::from_be_bytes([fields[2], fields[3]]),
    })
}

fn host_name(labels: &[&[u8]]) -> Option<String> {
    let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
    if labels.is_empty() || !labels.iter().all(|label| label.iter().all(is_allowed)) {
        return None;
    }
    String::from_utf8(labels.join(&b'.').to_ascii_lowercase()).ok()
}

fn response(
    query_header: &[u8; HEADER_BYTES],
    code: u16,
    question: Option<&Question>,
    address: Option<&[u8]>,
) -> Vec<u8> {
    let echoed_flags = u16::from_be_bytes([query_header[2], query_header[3]]) & (OPCODE | RECURSION_DESIRED);
    let flags = IS_RESPONSE | AUTHORITATIVE | RECURSION_AVAILABLE | echoed_flags | code;
    let mut message = query_header[..2].to_vec();
    for field in [flags, question.is_some().into(), address.is_some().into(), 0, 0] {
        message.extend_from_slice(&field.to_be_bytes());
    }
    let Some(question) = question else { return message };
    message.extend_from_slice(question.encoded);
    if let Some(address) = address {
        let pointer_to_name = 0xc000 | HEADER_BYTES as u16;
        for field in [pointer_to_name, question.record_type, question.class] {
            message.extend_from_slice(&field.to_be_bytes());
        }
        message.extend_from_slice(&TTL_SECONDS.to_be_bytes());
        message.extend_from_slice(&(address.len() as u16).to_be_bytes());
        message.extend_from_slice(address);
    }
    message
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use proptest::prelude::*;

    use super::super::fuzzing::{damage, edits, seeded};
    use super::*;

    const NAME: &str = "[a-zA-Z0-9_-]{1,61}(\\.[a-zA-Z0-9_-]{1,63}){0,3}";

    fn query(name: &str, record_type: u16) -> Vec<u8> {
        let mut query = vec![0xab, 0xcd, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
        for label in name.split('.') {
            query.push(label.len() as u8);
            query.extend_from_slice(label.as_bytes());
        }
        query.push(0);
        query.extend_from_slice(&record_type.to_be_bytes());
        query.extend_from_slice(&CLASS_INTERNET.to_be_bytes());
        query
    }

    /// The response code and the number of answers.
    fn outcome(query: &[u8]) -> (u16, u8) {
        let response = answer(query, &mut Names::default()).unwrap();
        (u16::from(response[3] & 15), response[7])
    }

    #[test]
    fn only_an_address_query_for_a_host_name_gets_a_record() {
        const TYPE_MX: u16 = 15;
        assert_eq!(outcome(&query("db.test", TYPE_A)), (NO_ERROR, 1));
        assert_eq!(outcome(&query("db.test", TYPE_MX)), (NO_ERROR, 0));
        assert_eq!(outcome(&query("two words.test", TYPE_A)), (NO_SUCH_NAME, 0));
        assert_eq!(outcome(&query(&"a".repeat(64), TYPE_A)), (FORMAT_ERROR, 0));
        assert_eq!(outcome(&query(&["a"; 128].join("."), TYPE_A)), (FORMAT_ERROR, 0));
        assert_eq!(outcome(&query(&["a"; 127].join("."), TYPE_A)), (NO_ERROR, 1));
    }

    #[test]
    fn names_under_localhost_stay_on_loopback() {
        let response = answer(&query("app.localhost", TYPE_A), &mut Names::default()).unwrap();
        assert!(response.ends_with(&[127, 0, 0, 1]));
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn an_answer_repeats_its_question_and_leads_back_to_the_name(name in NAME, wants_v6: bool) {
            let mut names = Names::default();
            let query = query(&name, if wants_v6 { TYPE_AAAA } else { TYPE_A });
            let response = answer(&query, &mut names).unwrap();
            prop_assert_eq!(&response[HEADER_BYTES..query.len()], &query[HEADER_BYTES..]);
            let address = if wants_v6 {
                IpAddr::from(*response.last_chunk::<16>().unwrap())
            } else {
                IpAddr::from(*response.last_chunk::<4>().unwrap())
            };
            let expected = name.to_lowercase();
            prop_assert_eq!(names.name_at(address), Some(expected.as_str()));
        }

        #[test]
        fn a_damaged_query_gets_a_short_response_with_its_id_or_none(name in NAME, edits in edits()) {
            let query = damage(query(&name, TYPE_AAAA), &edits);
            let mut names = Names::default();
            if let Some(response) = answer(&query, &mut names) {
                prop_assert!(response.len() <= 512 && response[..2] == query[..2]);
                prop_assert_eq!(answer(&response, &mut names), None);
            }
        }
    }
}
