//! A download through the relay, beside the same straight from the server.

use berm_harness::{Internet, Setup, bash, driver};

use crate::figures::{medians, milliseconds};

pub fn run() {
    let internet = Internet::start();
    let driver = driver();
    let berm = internet.behind(Setup::new(&driver)).start();
    let downloader = berm.app();
    let bystander = berm.app();
    let download =
        |host: &str| format!("curl -sSf -o /dev/null -w '%{{speed_download}}' http://{host}/large");
    let mib = |speed: &str| speed.parse::<f64>().unwrap() / f64::from(1 << 20);
    downloader.sh("true");
    bystander.sh("true");
    let before = berm.worker(1).pid.peak_mib();

    let relayed_speed = || mib(&downloader.sh(&download("a.test")));
    let direct_speed = || mib(&bash("/", &download(&internet.address.to_string())));
    let [relayed, direct] = medians([&relayed_speed, &direct_speed]);
    println!(
        "  {driver}: 1 GiB at {relayed:.0} MiB/s, direct {direct:.0} MiB/s: {:.0}%",
        100.0 * relayed / direct
    );

    let command = |app: &berm_harness::App| milliseconds(|| drop(app.sh("true")));
    let [at_rest] = medians([&|| command(&downloader)]);
    // Downloads go on in the background while commands are timed.
    downloader.sh(&format!("for n in $(seq 200); do {}; done >speeds & echo $! >loop", download("a.test")));
    let [same, other] = medians([&|| command(&downloader), &|| command(&bystander)]);
    downloader.sh("kill $(cat loop)");
    println!(
        "  a command meanwhile: {same:.0} ms in that sandbox and {other:.0} ms in another, against {at_rest:.0} ms at rest"
    );
    println!("  the worker's peak memory: {} MiB, {before} MiB before", berm.worker(1).pid.peak_mib());
}
