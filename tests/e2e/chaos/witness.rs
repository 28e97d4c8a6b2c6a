//! A server that each command calls first. It knows what ran, whatever becomes of a sandbox's files.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

pub struct Witness {
    pub port: u16,
    address: Ipv4Addr,
    heard: Arc<Mutex<Vec<String>>>,
}

impl Witness {
    pub fn start(address: Ipv4Addr) -> Self {
        let listener = TcpListener::bind((address, 0)).unwrap();
        let heard = Arc::<Mutex<Vec<String>>>::default();
        let port = listener.local_addr().unwrap().port();
        let weak_heard = Arc::downgrade(&heard);
        std::thread::spawn(move || {
            for mut caller in listener.incoming().flatten() {
                // The server ends at the first call after the `Witness` is gone.
                let Some(heard) = weak_heard.upgrade() else { break };
                std::thread::spawn(move || {
                    let mut line = String::new();
                    BufReader::new(&caller).read_line(&mut line)?;
                    if let Some(token) = line.strip_suffix('\n') {
                        heard.lock().unwrap().push(token.to_owned());
                    }
                    caller.write_all(b"\n")
                });
            }
        });
        Self { port, address, heard }
    }

    /// The tokens, in the order of their arrival.
    pub fn heard(self) -> Vec<String> {
        let Self { port, address, heard } = self;
        let tokens = heard.lock().unwrap().clone();
        drop(heard);
        // A last call wakes the server's thread, which then ends.
        TcpStream::connect((address, port)).ok();
        tokens
    }
}
