use std::time::Duration;

use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::peer::{Peer, connect, connect_after};
use crate::guest::wire::{self, Hooks, MAX_DATA, Open, Reply, Request, WINDOW, json, kind};
use crate::guest::{Guest, Secret, Service, Wake, blocking_failure};
use crate::model::{Error, ErrorKind, Output};

fn open() -> Vec<u8> {
    json(&Open { service: Service::Proxy, gated_command: None })
}

async fn freeze(guest: &Guest, peer: &mut Peer) {
    tokio::join!(guest.freeze(), peer.answer(Reply::Done)).0.unwrap();
}

async fn resume_on_a_new_socket(guest: &Guest, resumed: bool) -> (Peer, wire::Hello) {
    let (socket, mut peer) = Peer::pair();
    let agent = async {
        let hello = peer.greet(resumed).await;
        assert!(matches!(peer.answer(Reply::Done).await.1, Request::Resume(_)));
        hello
    };
    let (outcome, hello) = tokio::join!(guest.resume(Some(socket)), agent);
    outcome.unwrap();
    (peer, hello)
}

#[tokio::test]
async fn connecting_skips_a_backed_up_port_and_fails_at_its_end() {
    let mut stale = vec![9; 1 << 20];
    wire::put_greeting(&mut stale, b"0123456789abcdef", &wire::Hello::default());
    wire::put_frame(&mut stale, kind::DATA, 1, &[0; 500]);
    let (guest, mut peer) = connect_after(&stale[..stale.len() - 300], Duration::from_secs(600)).await;
    tokio::join!(guest.thaw(), peer.answer(Reply::Done)).0.unwrap();

    let (socket, _) = Peer::pair();
    assert_eq!(Guest::connect(socket, Duration::MAX).await.unwrap_err().kind, ErrorKind::Unavailable);
}

#[tokio::test]
async fn a_guest_that_breaks_a_rule_loses_its_channel() {
    const STREAM: u32 = 3;
    let scripts: Vec<Vec<(u8, u32, Vec<u8>)>> = vec![
        vec![(kind::DATA, STREAM, vec![0; WINDOW + 1])],
        vec![(kind::DATA, STREAM, vec![])],
        vec![(kind::DATA, 99, vec![1])],
        vec![(kind::CREDIT, STREAM, 1u32.to_le_bytes().into())],
        vec![(kind::REPLY, 99, json(&Reply::Done))],
        vec![(kind::OPEN, 5, open())],
        vec![(kind::OPEN, 2, open()); 2],
        vec![(kind::OPEN, 2, open()), (kind::EOF, 2, vec![]), (kind::EOF, 2, vec![])],
        (1..=wire::MAX_GUEST_STREAMS as u32 + 1).map(|n| (kind::OPEN, n * 2, open())).collect(),
        vec![(200, STREAM, vec![])],
    ];
    for script in scripts {
        let (guest, mut peer) = connect().await;
        let (mut command, stream) = peer.spawn(&guest).await;
        assert_eq!(stream, STREAM);
        for (kind, id, payload) in script {
            peer.send(kind, id, &payload).await;
        }
        assert!(guest.closed().await.message.contains("broke the protocol"));
        assert!(matches!(command.output.recv().await, Some(Output::Lost(_))));
    }
}

#[tokio::test]
async fn an_unread_command_holds_up_nothing_else_and_loses_nothing() {
    let (guest, mut peer) = connect().await;
    let (mut slow, slow_stream) = peer.spawn(&guest).await;
    let (mut quick, quick_stream) = peer.spawn(&guest).await;
    for _ in 0..WINDOW / MAX_DATA {
        peer.send(kind::DATA, slow_stream, &[1; MAX_DATA]).await;
    }
    peer.send(kind::CLOSE, slow_stream, &3u32.to_le_bytes()).await;
    peer.send(kind::STDERR, quick_stream, b"quick").await;
    assert_eq!(quick.output.recv().await, Some(Output::Stderr("quick".into())));

    guest.close(Error::unavailable("it went to sleep"));
    let lost = Error::unavailable("detached from command 7: it went to sleep");
    assert_eq!(quick.output.recv().await, Some(Output::Lost(lost)));
    let mut total = 0;
    let last = loop {
        match slow.output.recv().await {
            Some(Output::Stdout(bytes)) => total += bytes.len(),
            last => break last,
        }
    };
    assert_eq!((total, last), (WINDOW, Some(Output::Exit(3))));
}

#[tokio::test]
async fn a_writer_stops_at_the_window_and_a_delimiter_in_its_data_stays_data() {
    let (guest, mut peer) = connect().await;
    let (stream, (id, _)) = tokio::join!(guest.dial(80), peer.answer(Reply::Done));
    let mut stream = stream.unwrap();
    let data = [&wire::DELIMITER[..], b"0123456789abcdef", &vec![0; WINDOW - 32]].concat();
    let receive = async {
        let mut received = Vec::new();
        while received.len() < WINDOW {
            received.extend(peer.frame().await.2);
        }
        received
    };
    assert!(tokio::join!(stream.write_all(&data), receive).1 == data);
    assert!(stream.write(b"more").now_or_never().is_none());
    peer.send(kind::CREDIT, id, &2u32.to_le_bytes()).await;
    assert_eq!(stream.write(b"more").await.unwrap(), 2);
}

#[tokio::test]
async fn a_connection_half_closes_and_a_reset_is_not_an_end() {
    let (guest, mut peer) = connect().await;
    for (kind, id, payload) in
        [(kind::OPEN, 2, open()), (kind::DATA, 2, b"hi".into()), (kind::EOF, 2, vec![])]
    {
        peer.send(kind, id, &payload).await;
    }
    let mut stream = guest.accept().await.unwrap().stream;
    let mut text = String::new();
    stream.read_to_string(&mut text).await.unwrap();
    stream.write_all(text.as_bytes()).await.unwrap();
    assert_eq!(peer.frame().await, (kind::DATA, 2, b"hi".into()));

    peer.send(kind::OPEN, 4, &open()).await;
    peer.send(kind::CLOSE, 4, &[]).await;
    assert!(guest.accept().await.unwrap().stream.read(&mut [0]).await.is_err());
}

#[tokio::test]
async fn streams_and_calls_carry_on_across_a_snapshot_that_cuts_the_socket() {
    let (guest, mut peer) = connect().await;
    let (mut command, stream) = peer.spawn(&guest).await;
    freeze(&guest, &mut peer).await;
    command.stdin.send("typed".into()).await.unwrap();
    let mut call = std::pin::pin!(guest.thaw());
    assert!((&mut call).now_or_never().is_none());
    drop(peer);

    let (mut peer, hello) = resume_on_a_new_socket(&guest, true).await;
    assert_eq!((hello.sent, hello.received), (2, 2), "nothing is sent while the channel is quiet");
    tokio::join!(call, peer.answer(Reply::Done)).0.unwrap();
    assert_eq!(peer.frame().await, (kind::DATA, stream, b"typed".into()));
    peer.send(kind::CLOSE, stream, &0u32.to_le_bytes()).await;
    assert_eq!(command.output.recv().await, Some(Output::Exit(0)));
}

#[tokio::test]
async fn frames_lost_by_a_failed_freeze_reset_the_streams_and_not_the_guest() {
    let (guest, mut peer) = connect().await;
    let (mut command, _) = peer.spawn(&guest).await;
    drop(peer);
    assert!(guest.freeze().await.is_err());
    let (mut peer, _) = resume_on_a_new_socket(&guest, false).await;
    assert!(matches!(command.output.recv().await, Some(Output::Lost(_))));
    peer.spawn(&guest).await;
}

#[tokio::test]
async fn a_silent_guest_is_an_error_and_its_late_answer_is_no_offence() {
    let (guest, mut peer) = connect_after(&[], Duration::from_millis(10)).await;
    assert!(guest.thaw().await.unwrap_err().message.contains("did not answer"));
    peer.answer(Reply::Done).await;
    peer.send(kind::OPEN, 2, &open()).await;
    guest.accept().await.unwrap();
}

#[tokio::test]
async fn dropping_the_last_handle_closes_the_channel_under_a_running_command() {
    let (guest, mut peer) = connect().await;
    let (mut command, _) = peer.spawn(&guest).await;
    drop(guest);
    assert!(matches!(command.output.recv().await, Some(Output::Lost(_))));
    assert_eq!(peer.socket.read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn a_stalled_wake_is_sent_afresh_and_only_required_hooks_block() {
    let (guest, mut peer) = connect().await;
    let wake = Wake { thaw: true, slept: Some(Duration::from_secs(9)), ..Wake::default() };
    let agent = async {
        peer.answer(Reply::Uptime(1_000_000)).await;
        let hooks = Hooks { names: vec!["a.optional".into(), "b".into()], ..Hooks::default() };
        let (_, request) = peer.answer(Reply::Woke { checks: vec![], hooks }).await;
        assert!(matches!(request, Request::Wake(wake) if wake.clock.expires_uptime_ms > 1_000_000));
        for _ in 0..2 {
            let (stream, request) = peer.answer(Reply::Started(1)).await;
            assert!(matches!(request, Request::Spawn(spawn) if spawn.env["TORPOR_SLEPT_SECONDS"] == "9"));
            peer.send(kind::STDERR, stream, b"\x1b[2Jno\n").await;
            peer.send(kind::CLOSE, stream, &1u32.to_le_bytes()).await;
        }
    };
    let checks = tokio::join!(guest.wake(&wake), agent).0.unwrap();
    let failure = blocking_failure(&checks).unwrap().to_check(false);
    assert_eq!((&*failure.name, &*failure.detail), ("hook:b", "exit status 1: \\x1b[2Jno"));
}

#[tokio::test]
async fn a_credential_is_never_printed_nor_written_outside_its_directory() {
    let credentials = Some([("../x".into(), Secret(vec![123; 4]))].into());
    let wake = Wake { credentials, ..Wake::default() };
    assert!(!format!("{wake:?}").contains("123"));
    assert_eq!(connect().await.0.wake(&wake).await.unwrap_err().kind, ErrorKind::Invalid);
}
