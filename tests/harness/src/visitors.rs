//! Those who reach a sandbox from outside: by the address of an App or a port, or at a terminal.

use std::net::TcpStream;

use serde_json::{Value, json};
use tungstenite::client::ClientRequestBuilder;
use tungstenite::{Message, WebSocket};

use crate::{App, Client, Environment, Reply, Request, patience, text};

/// Sends its requests to the API's listener, under an App's name.
#[derive(Clone)]
pub struct Visitor {
    pub client: Client,
    pub host: String,
    pub cookie: String,
}

/// Returns the status of a refusal.
fn web_socket(
    client: &Client,
    url: &str,
    headers: &[(&str, &str)],
    protocols: &[&str],
) -> Result<WebSocket<TcpStream>, u16> {
    let stream = TcpStream::connect(client.url.trim_start_matches("http://")).unwrap();
    stream.set_read_timeout(Some(patience())).unwrap();
    let request =
        headers.iter().fold(ClientRequestBuilder::new(url.parse().unwrap()), |request, (name, value)| {
            request.with_header(*name, *value)
        });
    match tungstenite::client(
        protocols.iter().fold(request, |request, protocol| request.with_sub_protocol(*protocol)),
        stream,
    ) {
        Ok((socket, _)) => Ok(socket),
        Err(tungstenite::HandshakeError::Failure(tungstenite::Error::Http(refusal))) => {
            Err(refusal.status().as_u16())
        }
        Err(error) => panic!("{error}"),
    }
}

impl Visitor {
    /// Also returns the URL's path and query.
    pub fn at(client: &Client, url: &str) -> (Self, String) {
        let rest = url.split_once("://").unwrap().1;
        let (host, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        (Self { client: client.with_token(""), host: host.into(), cookie: String::new() }, path.into())
    }

    /// Opens a private link, and keeps the cookie that it sets.
    #[track_caller]
    pub fn with_link(client: &Client, url: &str) -> Self {
        let (visitor, path) = Self::at(client, url);
        let cookie = visitor.get(&path).header("set-cookie").split(';').next().unwrap().into();
        Self { cookie, ..visitor }
    }

    pub fn request(&self, method: &str, path: &str) -> Request {
        self.client.request(method, path).header("Host", &self.host).header("Cookie", &self.cookie)
    }

    pub fn get(&self, path: &str) -> Reply {
        self.request("GET", path).send()
    }

    /// The client requires that the server agrees to the subprotocol.
    pub fn web_socket(&self, protocol: &str) -> Result<WebSocket<TcpStream>, u16> {
        web_socket(
            &self.client,
            &format!("ws://{}/", self.host),
            &[("Cookie", &self.cookie), ("Origin", &format!("http://{}", self.host))],
            &[protocol],
        )
    }
}

impl App {
    /// Makes `tests/node/mirror.js` its server.
    pub fn install_mirror(&self, version: &str) {
        let files = [
            ("mirror.mjs", include_str!("../../node/mirror.js")),
            ("berm.toml", "dev = 'node mirror.mjs'\nstart = 'node mirror.mjs'\n"),
            ("version", version),
        ];
        files
            .iter()
            .for_each(|(name, content)| drop(self.write(name, content.as_bytes()).send().expect(200)));
    }

    /// One who has swapped the signed URL for a cookie.
    #[track_caller]
    pub fn preview(&self) -> Visitor {
        Visitor::with_link(&self.client, text(&self.post("/preview", json!({})).send().expect(200)["url"]))
    }

    pub fn production(&self) -> Visitor {
        Visitor::at(&self.client, text(&self.get("").expect(200)["url"])).0
    }

    pub fn deploy(&self) -> Request {
        self.post("/deployments", json!({}))
    }

    /// Oldest first.
    pub fn log(&self, query: &str) -> Vec<String> {
        crate::column(&self.get(&format!("/logs?limit=100&{query}")).expect(200)["results"], "text")
            .into_iter()
            .rev()
            .collect()
    }
}

pub struct Terminal {
    pub socket: WebSocket<TcpStream>,
    pub output: Vec<u8>,
}

impl Environment {
    #[track_caller]
    pub fn link(&self, port: u16) -> String {
        text(&self.post(&format!("/ports/{port}/links"), json!({})).send().data(201)["url"]).into()
    }

    #[track_caller]
    pub fn visitor(&self, port: u16) -> Visitor {
        Visitor::with_link(&self.client, &self.link(port))
    }

    /// Signs in as a browser has to.
    pub fn terminal(&self, query: &str) -> Result<Terminal, u16> {
        let (url, token) = (
            format!("{}{}/terminal?{query}", self.client.url.replace("http", "ws"), self.path),
            format!("bearer.{}", self.client.token),
        );
        web_socket(&self.client, &url, &[], &["berm.terminal", &token])
            .map(|socket| Terminal { socket, output: Vec::new() })
    }
}

impl Terminal {
    /// A second handle on an open terminal's connection, for a thread that only sends.
    pub fn sending_on(stream: TcpStream) -> Self {
        let socket = WebSocket::from_raw_socket(stream, tungstenite::protocol::Role::Client, None);
        Self { socket, output: Vec::new() }
    }

    pub fn type_in(&mut self, text: &str) {
        self.socket.send(Message::binary(text.to_owned())).unwrap();
    }

    pub fn control(&mut self, message: &Value) {
        self.socket.send(Message::text(message.to_string())).unwrap();
    }

    #[track_caller]
    pub fn await_output(&mut self, text: &str) {
        while !String::from_utf8_lossy(&self.output).contains(text) {
            match self.socket.read() {
                Ok(Message::Binary(bytes)) => self.output.extend(bytes),
                Ok(Message::Ping(_)) => {}
                other => panic!("{other:?} came after {:?}", String::from_utf8_lossy(&self.output)),
            }
        }
    }

    /// Reads to the end, and returns the exit code, if one came, and the reason for closing.
    pub fn finish(&mut self) -> (Option<i64>, String) {
        let mut code = None;
        loop {
            match self.socket.read().unwrap() {
                Message::Binary(bytes) => self.output.extend(bytes),
                Message::Text(text) => code = text.parse::<Value>().unwrap()["exitCode"].as_i64(),
                Message::Close(frame) => return (code, frame.unwrap().reason.to_string()),
                _ => {}
            }
        }
    }
}
