//! What sandboxes take for the internet: real servers on a loopback address of their own. A name
//! server gives that address to every name under `.test`, and knows no others.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Process, Setup, bash, is_alone, wait_until};

pub struct Internet {
    pub address: Ipv4Addr,
    /// dnsmasq, fcgiwrap, nginx and tinyproxy.
    servers: [Process; 4],
    folder: tempfile::TempDir,
}

/// The same command, for which files in `folder` stand in for those of the same names in `/etc`.
pub(crate) fn with_own_etc(command: &Command, folder: &Path, files: &str) -> Command {
    let script = format!("for file in {files}; do mount --bind \"$0/$file\" /etc/$file; done; exec \"$@\"");
    let mut wrapped = Command::new("unshare");
    wrapped
        .args(["--mount", "sh", "-ec", &script])
        .arg(folder)
        .arg(command.get_program())
        .args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => wrapped.env(name, value),
            None => wrapped.env_remove(name),
        };
    }
    wrapped
}

impl Internet {
    pub fn start() -> Self {
        Self::start_at(Ipv4Addr::new(
            127,
            rand::random_range(1..255),
            rand::random(),
            rand::random_range(1..255),
        ))
    }

    /// Runs the calling test again, in a network namespace that has only a loopback interface, with
    /// this address on it. That run gets the servers, and this one `None` once it has passed.
    pub fn start_alone(address: Ipv4Addr) -> Option<Self> {
        is_alone("--net", &format!("ip link set lo up; ip address add {address} dev lo"))
            .then(|| Self::start_at(address))
    }

    fn start_at(address: Ipv4Addr) -> Self {
        let folder = tempfile::tempdir().unwrap();
        bash(&folder, &format!("ADDRESS={address}\n{}", include_str!("internet.sh")));
        let lines = [
            "dnsmasq -C dnsmasq.conf",
            "fcgiwrap -s unix:cgi",
            "nginx -p \"$PWD\" -e stderr -c nginx.conf",
            "tinyproxy -d -c tinyproxy.conf",
        ];
        let servers = lines.map(|line| {
            let mut command = with_own_etc(
                Command::new("sh").args(["-c", &format!("PATH=$PATH:/usr/sbin; exec {line}")]),
                folder.path(),
                "hosts resolv.conf",
            );
            command.current_dir(&folder);
            Process::start(command, &folder.path().join(format!("{}.log", &line[..5])))
        });
        wait_until("the servers", || {
            servers.iter().for_each(|server| assert!(server.pid.is_alive(), "{}", server.log()));
            [53, 443, 3128].iter().all(|port| TcpStream::connect((address, *port)).is_ok())
                && folder.path().join("cgi").exists()
        });
        Self { address, servers, folder }
    }

    /// Workers ask this name server, may reach this address and trust its certificate.
    pub fn behind(&self, setup: Setup) -> Setup {
        setup
            .resolving_by(self.folder.path())
            .set("EGRESS_ALLOW_PRIVATE", self.address)
            .variable("SSL_CERT_FILE", self.file("ca.pem").display())
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A command that leaves the certificate to trust in `/tmp/ca.pem`.
    pub fn certificate_command(&self) -> String {
        format!("echo '{}' >/tmp/ca.pem", std::fs::read_to_string(self.file("ca.pem")).unwrap())
    }

    /// Whether the name server was asked for this name.
    pub fn was_asked(&self, name: &str) -> bool {
        self.servers[0].log().contains(&format!("] {name} from"))
    }

    pub fn proxy_log(&self) -> String {
        self.servers[3].log()
    }

    /// Serves this many connections, each with `greeting` and then an echo. Returns the port.
    pub fn echo(&self, connections: usize, greeting: &'static str) -> u16 {
        let listener = TcpListener::bind((self.address, 0)).unwrap();
        let port = listener.local_addr().unwrap().port();
        let serve = move |stream: TcpStream| {
            (&stream).write_all(greeting.as_bytes()).and_then(|()| std::io::copy(&mut &stream, &mut &stream))
        };
        std::thread::spawn(move || {
            listener
                .incoming()
                .take(connections)
                .flatten()
                .for_each(|stream| drop(std::thread::spawn(move || serve(stream))))
        });
        port
    }
}
