//! The address translations that turn captured connections towards the agent's listener. No I/O.
//!
//! Each connection has a port of its own on the mirror address, from which the listener sees it come.
//! A translation outlives the agent's socket, because the kernel may still have data to deliver.

use std::collections::{BTreeMap, VecDeque};

use super::packet::Ends;

const MAX_REFLECTIONS: usize = 4096;
/// This many connections are kept after both sides have finished, for their last acknowledgements.
const FINISHED_KEPT: usize = 256;

#[derive(Default)]
pub struct Reflections {
    by_port: BTreeMap<u16, Reflection>,
    ports: BTreeMap<Ends, u16>,
    /// The ports of finished connections, oldest first.
    finished: VecDeque<u16>,
    last_port: u16,
}

#[derive(Clone, Copy)]
pub struct Reflection {
    /// From the client to the address that it asked for.
    pub ends: Ends,
    pub port: u16,
    /// The sequence number of the client's SYN, which tells a repeated SYN from a new connection.
    pub first_sequence: u32,
    client_finished: bool,
    agent_finished: bool,
}

#[derive(Clone, Copy)]
pub enum Side {
    Client,
    Agent,
}

impl Reflection {
    fn is_finished(&self) -> bool {
        self.client_finished && self.agent_finished
    }
}

impl Reflections {
    pub fn at_port(&self, port: u16) -> Option<Reflection> {
        self.by_port.get(&port).copied()
    }

    pub fn between(&self, ends: Ends) -> Option<Reflection> {
        self.at_port(*self.ports.get(&ends)?)
    }

    /// Returns the new connection's port, or `None` if the table is full of connections that are in use.
    pub fn add(&mut self, ends: Ends, first_sequence: u32) -> Option<u16> {
        self.remove(ends);
        if self.by_port.len() == MAX_REFLECTIONS {
            // Ports are given out in turn, so the oldest connections come just after the last port.
            let mut oldest_first = self.by_port.range(self.last_port..).skip(1).chain(&self.by_port);
            let (_, ended) = oldest_first.find(|(_, reflection)| reflection.agent_finished)?;
            self.remove(ended.ends);
        }
        // Taking ports in turn also keeps a new connection clear of an old one that is in TIME-WAIT.
        let mut port = self.last_port.wrapping_add(1);
        while port == 0 || self.by_port.contains_key(&port) {
            port = port.wrapping_add(1);
        }
        self.last_port = port;
        self.ports.insert(ends, port);
        let reflection =
            Reflection { ends, port, first_sequence, client_finished: false, agent_finished: false };
        self.by_port.insert(port, reflection);
        Some(port)
    }

    pub fn remove(&mut self, ends: Ends) {
        if let Some(port) = self.ports.remove(&ends) {
            self.by_port.remove(&port);
        }
    }

    /// Notes that `side` has sent its FIN.
    pub fn finish(&mut self, port: u16, side: Side) {
        let Some(reflection) = self.by_port.get_mut(&port) else { return };
        let was_finished = reflection.is_finished();
        match side {
            Side::Client => reflection.client_finished = true,
            Side::Agent => reflection.agent_finished = true,
        }
        if was_finished || !reflection.is_finished() {
            return;
        }
        self.finished.push_back(port);
        if self.finished.len() > FINISHED_KEPT
            && let Some(oldest) = self.finished.pop_front().and_then(|port| self.at_port(port))
            && oldest.is_finished()
        {
            self.remove(oldest.ends);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ends(number: u32) -> Ends {
        Ends { from: (number.to_be_bytes(), 40000).into(), to: ([198, 18, 1, 1], 443).into() }
    }

    #[test]
    fn a_quiet_connection_outlasts_any_number_of_others_that_come_and_go() {
        let mut reflections = Reflections::default();
        let quiet = reflections.add(ends(0), 0).unwrap();
        for number in 1..70_000 {
            let port = reflections.add(ends(number), 0).unwrap();
            reflections.finish(port, Side::Agent);
            // Some clients never close their end.
            if number % 10 != 0 {
                reflections.finish(port, Side::Client);
            }
            assert!(port != 0 && reflections.by_port.len() <= MAX_REFLECTIONS);
        }
        assert_eq!(reflections.between(ends(0)).unwrap().port, quiet);
        assert_eq!(reflections.ports.len(), reflections.by_port.len());
    }

    #[test]
    fn a_table_that_is_full_of_open_connections_takes_no_more() {
        let mut reflections = Reflections::default();
        let added = (0..5000).filter_map(|number| reflections.add(ends(number), 0));
        assert_eq!(added.count(), MAX_REFLECTIONS);
    }
}
