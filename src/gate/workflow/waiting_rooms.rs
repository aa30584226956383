//! The clients that wait for each action at the boundary. None of this is stored, since no client outlives the
//! orchestrator.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, OnceLock, Weak};

use bytes::Bytes;
use hyper::Response;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::model::ActionId;

/// A client can leave unnoticed, so the oldest gives way to a retry that would pass this.
const MOST_CLIENTS: usize = 16;

#[derive(Default)]
pub struct WaitingRooms(Mutex<HashMap<ActionId, Weak<Room>>>);

#[derive(Default)]
pub struct Room {
    /// Each client's token, the oldest first. It is cancelled when the client must give way.
    clients: watch::Sender<VecDeque<CancellationToken>>,
    /// Held by the one client that is trying to carry the action out.
    pub turn: tokio::sync::Mutex<()>,
    /// The server's reply, if it was short enough to give to every client.
    pub reply: OnceLock<Response<Bytes>>,
    /// Cancelled when the action ends.
    pub ended: CancellationToken,
}

/// One client's place in a room, which it gives up when this is dropped.
pub struct Seat {
    pub room: Arc<Room>,
    pub displaced: CancellationToken,
}

impl WaitingRooms {
    pub fn room(&self, id: &ActionId) -> Arc<Room> {
        let mut rooms = self.0.lock();
        rooms.retain(|_, room| room.strong_count() > 0);
        let room = rooms.get(id).and_then(Weak::upgrade).unwrap_or_default();
        rooms.insert(id.clone(), Arc::downgrade(&room));
        room
    }

    pub fn take_seat(&self, id: &ActionId) -> Seat {
        let seat = Seat { room: self.room(id), displaced: CancellationToken::new() };
        seat.room.clients.send_modify(|clients| {
            if clients.len() == MOST_CLIENTS
                && let Some(oldest) = clients.pop_front()
            {
                oldest.cancel();
            }
            clients.push_back(seat.displaced.clone());
        });
        seat
    }
}

impl Room {
    pub async fn until_empty(&self) {
        let _ = self.clients.subscribe().wait_for(VecDeque::is_empty).await;
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.displaced.cancel();
        self.room.clients.send_modify(|clients| clients.retain(|client| !client.is_cancelled()));
    }
}
