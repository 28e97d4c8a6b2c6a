//! E2B's protocol.

mod access;
mod bad_input;
mod lifecycle;
mod load;
mod sdks;

use berm_harness::{Cluster, E2bSandbox, Setup, wait_until};
use serde_json::json;

/// A running E2B sandbox keeps its memory, so the worker needs room for several.
fn setup() -> Setup {
    Setup::containers().set("CAPACITY_MIB", 64 << 10)
}

fn start() -> (Cluster, E2bSandbox) {
    let berm = setup().start();
    let sandbox = berm.e2b_sandbox(json!({}));
    (berm, sandbox)
}

/// Answers each request to the port with the request's own headers.
fn serve_headers(sandbox: &E2bSandbox, port: u16) {
    let server = format!(
        r#"exec perl -MIO::Socket::INET -e '
        $listener = IO::Socket::INET->new(LocalAddr => "127.0.0.1:{port}", Listen => 5) or die;
        open READY, ">/tmp/ready.{port}";
        while ($client = $listener->accept) {{
            $head = "";
            $head .= $_ while ($_ = <$client>) =~ /\S/;
            print $client "HTTP/1.0 200 OK\r\n\r\n$head";
            close $client;
        }}'"#
    );
    sandbox.start(&server).next();
    wait_until("the server", || sandbox.read(&format!("/tmp/ready.{port}")).status == 200);
}
