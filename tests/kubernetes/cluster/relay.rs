//! A TCP relay on loopback. It stands for a node's link, which can be cut, and for a Service's address.

use std::sync::Arc;

use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::watch;

pub struct Relay {
    pub port: u16,
    is_cut: watch::Sender<bool>,
}

impl Relay {
    /// Each connection goes to the next of `targets` that accepts it.
    pub fn start(runtime: &Runtime, targets: Vec<u16>) -> Self {
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let port = listener.local_addr().unwrap().port();
        let (is_cut, state) = watch::channel(false);
        let targets = Arc::new(targets);
        runtime.spawn(async move {
            for turn in 0.. {
                let Ok((client, _)) = listener.accept().await else { continue };
                tokio::spawn(carry(client, targets.clone(), turn, state.clone()));
            }
        });
        Self { port, is_cut }
    }

    /// While it is cut, nothing is answered and nothing is refused.
    pub fn set_cut(&self, is_cut: bool) {
        self.is_cut.send_replace(is_cut);
    }
}

async fn carry(
    mut client: TcpStream,
    targets: Arc<Vec<u16>>,
    turn: usize,
    mut is_cut: watch::Receiver<bool>,
) {
    let copy = async {
        for port in targets.iter().cycle().skip(turn % targets.len()).take(targets.len()) {
            if let Ok(mut server) = TcpStream::connect(("127.0.0.1", *port)).await {
                let _ = client.set_nodelay(true).and(server.set_nodelay(true));
                let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
                return;
            }
        }
    };
    let mut copy = std::pin::pin!(copy);
    tokio::select! {
        biased;
        _ = is_cut.wait_for(|is_cut| *is_cut) => {}
        () = &mut copy => return,
    }
    let _ = is_cut.wait_for(|is_cut| !is_cut).await;
}
