//! A web server on loopback that speaks HTTP/1 and HTTP/2, plainly and under TLS, and remembers what it receives.

use std::convert::Infallible;
use std::io::Write;
use std::sync::{Arc, Mutex};

use axum::body::Body;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::{HeaderMap, Request, Response, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

/// The server's certificate has all of these names but the last.
pub const NAMES: [&str; 4] = ["model.test", "pay.test", "other.test", "unproven.test"];
/// The server's root has this name, by which a client can tell whether its TLS was ended on the way.
pub const ROOT_NAME: &str = "Test root";

#[derive(Debug, Clone)]
pub struct Received {
    pub line: String,
    pub version: Version,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Received {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }
}

struct State {
    received: Mutex<Vec<Received>>,
    /// Replies that wait take a permit from here.
    releases: Semaphore,
}

pub struct WebServer {
    pub plain_port: u16,
    pub tls_port: u16,
    /// The same, without HTTP/2.
    pub old_tls_port: u16,
    /// Its root certificate, in PEM.
    pub root: String,
    state: Arc<State>,
    _runtime: tokio::runtime::Runtime,
}

impl WebServer {
    pub fn start() -> Self {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let state = Arc::new(State { received: Mutex::default(), releases: Semaphore::new(0) });
        let (root, config) = identity();
        let listen = |protocols: &[&str]| {
            let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
            let port = listener.local_addr().unwrap().port();
            let mut config = config.clone();
            config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
            let tls = (!protocols.is_empty()).then(|| tokio_rustls::TlsAcceptor::from(Arc::new(config)));
            runtime.spawn(accept_all(listener, tls, state.clone()));
            port
        };
        let [plain_port, tls_port, old_tls_port] = [&[][..], &["h2", "http/1.1"], &["http/1.1"]].map(listen);
        Self { plain_port, tls_port, old_tls_port, root, state, _runtime: runtime }
    }

    pub fn received(&self) -> Vec<Received> {
        self.state.received.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn last(&self) -> Received {
        self.received().pop().unwrap()
    }

    /// How many requests it has received with this body.
    pub fn count(&self, body: &str) -> usize {
        self.received().iter().filter(|request| request.body == body.as_bytes()).count()
    }

    /// Lets one waiting reply go on.
    pub fn release(&self) {
        self.state.releases.add_permits(1);
    }
}

#[expect(deprecated, reason = "it is the provider that Torpor uses")]
fn identity() -> (String, rustls::ServerConfig) {
    let mut root = CertificateParams::default();
    root.distinguished_name.push(DnType::CommonName, ROOT_NAME);
    root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let root = CertifiedIssuer::self_signed(root, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let names = Vec::from_iter(NAMES[..NAMES.len() - 1].iter().map(|name| name.to_string()));
    let certificate = CertificateParams::new(names).unwrap().signed_by(&key, &root).unwrap();
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder =
        rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    (
        root.pem(),
        builder.with_no_client_auth().with_single_cert(vec![certificate.into()], key.into()).unwrap(),
    )
}

async fn accept_all(listener: TcpListener, tls: Option<tokio_rustls::TlsAcceptor>, state: Arc<State>) {
    while let Ok((socket, _)) = listener.accept().await {
        let (tls, state) = (tls.clone(), state.clone());
        let service = hyper::service::service_fn(move |request| answer(request, state.clone()));
        tokio::spawn(async move {
            let mut http1 = http1::Builder::new();
            http1.half_close(true);
            let Some(tls) = tls else {
                return drop(http1.serve_connection(TokioIo::new(socket), service).with_upgrades().await);
            };
            let Ok(stream) = tls.accept(socket).await else { return };
            if stream.get_ref().1.alpn_protocol() == Some(b"h2") {
                drop(
                    http2::Builder::new(TokioExecutor::new())
                        .serve_connection(TokioIo::new(stream), service)
                        .await,
                );
                return;
            }
            let mut stream = BufReader::new(stream);
            if stream.fill_buf().await.is_ok_and(|start| start.starts_with(b"GET /abrupt ")) {
                stream.write_all(b"HTTP/1.0 200 OK\r\n\r\ndone").await.unwrap();
                return stream.flush().await.unwrap();
            }
            drop(http1.serve_connection(TokioIo::new(stream), service).with_upgrades().await);
        });
    }
}

async fn answer(mut request: Request<Incoming>, state: Arc<State>) -> Result<Response<Body>, Infallible> {
    let upgrade = hyper::upgrade::on(&mut request);
    let (head, body) = request.into_parts();
    let body = body.collect().await.map(|body| body.to_bytes().to_vec()).unwrap_or_default();
    let line = format!("{} {}", head.method, head.uri.path_and_query().unwrap());
    let received = Received { line, version: head.version, headers: head.headers, body };
    state.received.lock().unwrap().push(received.clone());

    let key = received.header("authorization").to_owned();
    let query = head.uri.query().unwrap_or_default();
    let reply = Response::builder();
    let reply = match head.uri.path() {
        "/echo" => reply.header("x-echo", &key).body(format!("got {key}.").into()),
        "/echo-gzip" => {
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
            write!(encoder, "got {key}.").unwrap();
            reply.header("content-encoding", "gzip").body(encoder.finish().unwrap().into())
        }
        "/echo-brotli" => reply.header("content-encoding", "br").body(key.into()),
        // The first piece ends in the middle of the key.
        "/stream" => {
            let (start, end) = key.split_at(key.len() / 2);
            let first = stream::iter([Ok(format!("first\n{start}"))]);
            let end = format!("{end}\n");
            let second = stream::once(async move {
                state.releases.acquire().await.map(|permit| permit.forget()).map(|()| end)
            });
            reply.body(Body::from_stream(first.chain(second)))
        }
        "/redirect" => reply.status(302).header("location", query).body(Body::empty()),
        "/zeros" => {
            let block = bytes::Bytes::from(vec![0; 1 << 20]);
            let blocks = stream::repeat(block).take(query.parse().unwrap()).map(Ok::<_, Infallible>);
            reply.body(Body::from_stream(blocks))
        }
        "/repo.git/info/refs" => reply.body(format!("{}\trefs/heads/main\n", "a".repeat(40)).into()),
        "/repo.git/HEAD" => reply.body("ref: refs/heads/main\n".into()),
        "/simple/demo/" => reply
            .header("content-type", "text/html")
            .body("<a href='demo-7.1.tar.gz'>demo-7.1.tar.gz</a>".into()),
        "/socket" => {
            tokio::spawn(greet_over_websocket(upgrade, key));
            let challenge =
                format!("{}258EAFA5-E914-47DA-95CA-C5AB0DC85B11", received.header("sec-websocket-key"));
            let proof = ring::digest::digest(&ring::digest::SHA1_FOR_LEGACY_USE_ONLY, challenge.as_bytes());
            let switching = reply.status(101).header("connection", "upgrade").header("upgrade", "websocket");
            switching.header("sec-websocket-accept", BASE64_STANDARD.encode(proof)).body(Body::empty())
        }
        _ if query == "slow" => {
            state.releases.acquire().await.unwrap().forget();
            reply.body("done".into())
        }
        _ if query == "fail" => reply.status(402).body("declined".into()),
        _ => reply.body("done".into()),
    };
    Ok(reply.unwrap())
}

/// Answers one short message with that message and the key.
async fn greet_over_websocket(upgrade: hyper::upgrade::OnUpgrade, key: String) {
    let mut socket = TokioIo::new(upgrade.await.unwrap());
    let mut head = [0; 6];
    socket.read_exact(&mut head).await.unwrap();
    let mut message = vec![0; usize::from(head[1] & 0x7f)];
    socket.read_exact(&mut message).await.unwrap();
    let mut greeting =
        Vec::from_iter(message.iter().zip(head[2..].iter().cycle()).map(|(byte, mask)| byte ^ mask));
    greeting.extend(format!(" {key}").bytes());
    socket.write_all(&[&[0x81, greeting.len() as u8], &greeting[..]].concat()).await.unwrap();
    socket.flush().await.unwrap();
    let _ = socket.read_u8().await;
}
