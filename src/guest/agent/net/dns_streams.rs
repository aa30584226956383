//! Serves DNS over TCP, for the clients that choose it. No answer is long enough to need it.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use rustix::io::Errno;

use super::dns;
use super::names::Names;
use crate::flow::READS_PER_TURN;
use crate::poller::{Poller, Token};

/// Past this many connections, the oldest is closed.
const MAX_CLIENTS: usize = 64;
const MAX_QUERY_BYTES: usize = 1024;

#[derive(Default)]
pub struct DnsStreams {
    clients: VecDeque<Client>,
}

struct Client {
    socket: OwnedFd,
    unanswered: Vec<u8>,
}

impl DnsStreams {
    pub fn add(&mut self, socket: OwnedFd, poller: &Poller) {
        if poller.watch(&socket, Token::DnsStreams).is_err() {
            return;
        }
        if self.clients.len() == MAX_CLIENTS {
            self.clients.pop_front();
        }
        self.clients.push_back(Client { socket, unanswered: Vec::new() });
    }

    pub fn serve(&mut self, names: &mut Names, poller: &mut Poller) {
        self.clients.retain_mut(|client| client.serve(names, poller));
    }
}

impl Client {
    /// Returns whether the connection stays open.
    fn serve(&mut self, names: &mut Names, poller: &mut Poller) -> bool {
        let mut buffer = [0; MAX_QUERY_BYTES];
        for _ in 0..READS_PER_TURN {
            match rustix::io::read(&self.socket, &mut buffer) {
                Ok(count @ 1..) => self.unanswered.extend_from_slice(&buffer[..count]),
                outcome => return outcome == Err(Errno::AGAIN),
            }
            if !self.answer_whole_queries(names) {
                return false;
            }
        }
        poller.again(Token::DnsStreams);
        true
    }

    /// Each message comes after its length. Returns false if the client sent something else, or has
    /// stopped reading.
    fn answer_whole_queries(&mut self, names: &mut Names) -> bool {
        while let Some((length, rest)) = self.unanswered.split_first_chunk() {
            let length = usize::from(u16::from_be_bytes(*length));
            let Some(query) = rest.get(..length) else { return length <= MAX_QUERY_BYTES };
            let Some(response) = dns::answer(query, names) else { return false };
            let message = [&(response.len() as u16).to_be_bytes()[..], &response].concat();
            if rustix::io::write(&self.socket, &message) != Ok(message.len()) {
                return false;
            }
            self.unanswered.drain(..size_of::<u16>() + length);
        }
        true
    }
}
