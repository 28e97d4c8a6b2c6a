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
        let (listener, heard) = (TcpListener::bind((address, 0)).unwrap(), Arc::<Mutex<Vec<_>>>::default());
        let (port, shared) = (listener.local_addr().unwrap().port(), Arc::downgrade(&heard));
        std::thread::spawn(move || {
            for (mut caller, heard) in
                listener.incoming().flatten().map_while(|caller| Some((caller, shared.upgrade()?)))
            {
                std::thread::spawn(move || {
                    let mut line = String::new();
                    BufReader::new(&caller).read_line(&mut line)?;
                    heard.lock().unwrap().extend(line.strip_suffix('\n').map(String::from));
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
        TcpStream::connect((address, port)).ok();
        tokens
    }
}
