//! A server on loopback that receives webhooks.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU16};
use std::sync::{Arc, Mutex};

use serde_json::Value;

#[derive(Clone)]
pub struct Received {
    /// The names are in lower case.
    pub headers: HashMap<String, String>,
    pub body: String,
    /// The status that the receiver answered with.
    pub status: u16,
}

impl Received {
    pub fn event(&self) -> Value {
        self.body.parse().unwrap()
    }
}

pub struct Receiver {
    address: SocketAddr,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    status: AtomicU16,
    received: Mutex<Vec<Received>>,
    is_closed: AtomicBool,
}

impl Receiver {
    pub fn start(ip: impl Into<IpAddr>) -> Self {
        let listener = TcpListener::bind((ip.into(), 0)).unwrap();
        let state = Arc::new(State { status: 204.into(), ..State::default() });
        let receiver = Self { address: listener.local_addr().unwrap(), state: state.clone() };
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| !state.is_closed.load(SeqCst)) {
                let state = state.clone();
                std::thread::spawn(move || answer(&stream, &state));
            }
        });
        receiver
    }

    pub fn url(&self) -> String {
        format!("http://{}/hook", self.address)
    }

    pub fn answer_with(&self, status: u16) {
        self.state.status.store(status, SeqCst);
    }

    pub fn received(&self) -> Vec<Received> {
        self.state.received.lock().unwrap().clone()
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.state.is_closed.store(true, SeqCst);
        TcpStream::connect(self.address).ok();
    }
}

/// Returns `None` if the sender goes away.
fn answer(mut stream: &TcpStream, state: &State) -> Option<()> {
    let mut reader = BufReader::new(stream);
    let head = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let as_header =
        |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
    let headers: HashMap<_, _> = head.filter_map(as_header).collect();
    let mut body = vec![0; headers.get("content-length")?.parse().ok()?];
    reader.read_exact(&mut body).ok()?;

    let status = state.status.load(SeqCst);
    state.received.lock().unwrap().push(Received { headers, body: String::from_utf8(body).unwrap(), status });
    write!(stream, "HTTP/1.1 {status} Status\r\nLocation: /moved\r\nConnection: close\r\n\r\n").ok()
}
