//! Stands between clients and a real server on loopback, and makes chosen requests fail or wait.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

/// What becomes of a piece that a client sends.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fate {
    Pass,
    Delay(Duration),
    /// The connection ends, and the server gets nothing.
    Cut,
    /// The server gets it, and the connection ends in place of the answer.
    LoseAnswer,
    /// The server gets nothing, and the client this HTTP status.
    Refuse(u16),
}

type Rule = Mutex<Box<dyn FnMut(&[u8]) -> Fate + Send>>;

pub struct Tap {
    pub address: SocketAddr,
    rule: Arc<Rule>,
    closed: Arc<AtomicBool>,
    /// How often it has gone silent.
    silences: Arc<AtomicUsize>,
}

impl Tap {
    pub fn before(server: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let tap = Self {
            address: listener.local_addr().unwrap(),
            rule: Arc::new(Mutex::new(Box::new(|_| Fate::Pass))),
            closed: Arc::default(),
            silences: Arc::default(),
        };
        let (rule, closed, silences) = (tap.rule.clone(), tap.closed.clone(), tap.silences.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !closed.load(SeqCst)) {
                let (rule, silences, at_start) = (rule.clone(), silences.clone(), silences.load(SeqCst));
                let is_silent = move || silences.load(SeqCst) != at_start;
                thread::spawn(move || carry(&client, &TcpStream::connect(server)?, &rule, &is_silent));
            }
        });
        tap
    }

    /// Asked about every piece.
    pub fn on_pieces(&self, rule: impl FnMut(&[u8]) -> Fate + Send + 'static) {
        *self.rule.lock().unwrap() = Box::new(rule);
    }

    /// Asked about each HTTP request, by its first line, and about each `COMMIT` to Postgres.
    pub fn on_steps(&self, mut rule: impl FnMut(&str) -> Fate + Send + 'static) {
        self.on_pieces(move |piece| {
            let line = str::from_utf8(piece.split(|byte| *byte == b'\r').next().unwrap_or_default());
            match line {
                Ok(line) if line.ends_with(" HTTP/1.1") => rule(line),
                _ if piece.ends_with(b"COMMIT\0") => rule("COMMIT"),
                _ => Fate::Pass,
            }
        });
    }

    /// As after a failover: the connections that are open now never carry anything again, and are not
    /// closed either. New ones work.
    pub fn go_silent(&self) {
        self.silences.fetch_add(1, SeqCst);
    }

    pub fn pass_all(&self) {
        self.on_pieces(|_| Fate::Pass);
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        self.closed.store(true, SeqCst);
        TcpStream::connect(self.address).ok();
    }
}

fn each_piece(mut source: &TcpStream, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let mut buffer = vec![0; 128 << 10];
    source.set_nodelay(true)?;
    loop {
        match source.read(&mut buffer)? {
            0 => return Ok(()),
            length => take(&buffer[..length])?,
        }
    }
}

fn carry(
    mut client: &TcpStream,
    mut server: &TcpStream,
    rule: &Rule,
    is_silent: &(impl Fn() -> bool + Sync),
) -> io::Result<()> {
    let (is_deaf, cut) = (&AtomicBool::new(false), || Err(io::ErrorKind::ConnectionAborted.into()));
    thread::scope(|scope| {
        scope.spawn(move || {
            each_piece(server, |piece| match (is_silent(), is_deaf.load(SeqCst)) {
                (true, _) => Ok(()),
                (false, true) => cut(),
                (false, false) => client.write_all(piece),
            })
            .ok();
            if is_silent() { Ok(()) } else { client.shutdown(Shutdown::Both) }
        });
        each_piece(client, |piece| {
            if is_silent() {
                return Ok(());
            }
            let fate = rule.lock().unwrap()(piece);
            match fate {
                Fate::Pass => {}
                Fate::Delay(time) => thread::sleep(time),
                Fate::Cut => return cut(),
                Fate::LoseAnswer => is_deaf.store(true, SeqCst),
                Fate::Refuse(status) => {
                    write!(
                        client,
                        "HTTP/1.1 {status} Refused\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
                    )?;
                    return io::copy(&mut client, &mut io::sink()).and(cut());
                }
            }
            server.write_all(piece)
        })
        .ok();
        server.shutdown(Shutdown::Both)
    })
}
