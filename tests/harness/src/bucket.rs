//! A bucket in a real S3 server on loopback: SeaweedFS.

use std::net::TcpListener;
use std::process::Command;

use crate::{Process, Setup, Tap, output_of, tool, wait_until};

const KEY: &str = "berm";
const SECRET: &str = "only-for-tests";
const PARTS: [&str; 4] = ["s3", "master", "volume", "filer"];
/// Below those of the private Postgres, and those that Linux gives to outgoing connections.
const PORTS: std::ops::Range<u16> = 10_000..20_000;

pub struct Bucket {
    /// berm reaches the server through this.
    pub tap: Tap,
    /// Each part has two.
    first_port: u16,
    server: Process,
    _folder: tempfile::TempDir,
}

impl Bucket {
    pub const URL: &str = "s3://berm/fleet";

    pub fn start() -> Self {
        let is_free =
            |first: &u16| (*first..first + 8).all(|port| TcpListener::bind(("127.0.0.1", port)).is_ok());
        let first_port =
            std::iter::repeat_with(|| rand::random_range(PORTS) & !7).take(1000).find(is_free).unwrap();
        let (folder, mut weed) = (tempfile::tempdir().unwrap(), tool("weed"));
        let settings = "-logtostderr server -s3 -dir=. -ip=127.0.0.1 -master.telemetry=false -volume.max=32 \
            -master.volumeSizeLimitMB=4096 -master.electionTimeout=200ms -master.heartbeatInterval=50ms \
            -volume.minFreeSpace=1GiB -s3.port.iceberg=0 -s3.iam=false -filer.localSocket=filer.sock -s3.localSocket=s3.sock";
        weed.args(settings.split_whitespace()).current_dir(&folder);
        for (part, port) in PARTS.iter().zip((first_port..).step_by(2)) {
            weed.args([format!("-{part}.port={port}"), format!("-{part}.port.grpc={}", port + 1)]);
        }
        weed.env("AWS_ACCESS_KEY_ID", KEY).env("AWS_SECRET_ACCESS_KEY", SECRET);
        let server = Process::start(weed, &folder.path().join("log"));
        let bucket = Self {
            tap: Tap::before(([127, 0, 0, 1], first_port).into()),
            first_port,
            server,
            _folder: folder,
        };
        wait_until("the bucket", || {
            assert!(bucket.server.pid.is_alive(), "{}", bucket.server.log());
            bucket.curl("").args(["-X", "PUT"]).output().unwrap().status.success()
        });
        // Once it has a volume, the master refuses writes until it is 15 s old, and others fail with
        // those. The first request makes that volume.
        let assign = format!("http://127.0.0.1:{}/dir/assign?collection=berm", first_port + 2);
        for what in ["a volume", "the master to warm up"] {
            wait_until(what, || {
                let reply = Command::new("curl").args(["-s", "--noproxy", "*", &assign]).output().unwrap();
                String::from_utf8_lossy(&reply.stdout).contains(r#""fid""#)
            });
        }
        bucket
    }

    fn curl(&self, rest: &str) -> Command {
        let mut curl = Command::new("curl");
        curl.args([
            "-sSf",
            "--noproxy",
            "*",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "-u",
            &format!("{KEY}:{SECRET}"),
        ]);
        curl.args([
            "-H",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
            &format!("http://127.0.0.1:{}/berm{rest}", self.first_port),
        ]);
        curl
    }

    /// What a process needs to reach it.
    pub fn variables(&self) -> [(&'static str, String); 3] {
        [
            ("AWS_ENDPOINT_URL", format!("http://{}", self.tap.address)),
            ("AWS_ACCESS_KEY_ID", KEY.into()),
            ("AWS_SECRET_ACCESS_KEY", SECRET.into()),
        ]
    }

    /// It is the cluster's store.
    pub fn behind(&self, setup: Setup) -> Setup {
        self.variables()
            .iter()
            .fold(setup.set("STORE_URL", Self::URL), |setup, (name, value)| setup.variable(name, value))
    }

    /// The first objects that are neither an image, a template nor the store's marker.
    pub fn sandbox_data(&self) -> Vec<String> {
        let listing = output_of(&mut self.curl("?list-type=2"));
        let keys = listing.split("<Key>fleet/").skip(1).filter_map(|rest| rest.split('<').next());
        let is_shared =
            |key: &str| ["images/", "templates/", "store.json"].iter().any(|start| key.starts_with(start));
        keys.filter(|key| !is_shared(key) && !key.ends_with('/')).map(String::from).collect()
    }
}

impl Drop for Bucket {
    fn drop(&mut self) {
        // No setting moves these sockets.
        for (part, port) in PARTS.iter().zip((self.first_port + 1..).step_by(2)) {
            std::fs::remove_file(format!("/tmp/seaweedfs-{part}-grpc-{port}.sock")).ok();
        }
    }
}
