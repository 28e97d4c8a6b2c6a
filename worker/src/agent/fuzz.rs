//! The fuzz target for all that a guest sends. Inputs begin as well-formed frames of replies, so that
//! they get past the multiplexer, and are then damaged. `BERM_FUZZ_CASES` and `BERM_FUZZ_SEED` make a
//! longer or another run.

use std::cell::Cell;

use berm_protocol::agent::processes::Spawn;
use berm_protocol::agent::{Exec, Exit, NetworkRequest};
use berm_protocol::files::FileInfo;
use berm_protocol::filesystem::PathChange;
use berm_protocol::link::MESSAGE_LIMIT;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

const REQUESTS: u8 = 15;
const PROCESS: &str = "proc_000000000000000000000000";
const OUTPUT_LIMIT: usize = 100;

/// Makes one request of a guest that answers with `bytes` and then hangs up. Returns whether the bytes were
/// accepted as an answer.
async fn request_from_fake_guest(request: u8, bytes: Vec<u8>) -> bool {
    let (worker, mut guest) = UnixStream::pair().unwrap();
    tokio::spawn(async move {
        let (mut reader, mut writer) = guest.split();
        // The first frame is a ping, and the second opens the channel.
        reader.read_exact(&mut [0; 24]).await.ok();
        let answering = async {
            writer.write_all(&bytes).await.ok();
            for _ in 0..20 {
                tokio::task::yield_now().await;
            }
            writer.shutdown().await
        };
        let mut sink = tokio::io::sink();
        drop(tokio::join!(answering, tokio::io::copy(&mut reader, &mut sink)));
    });
    let agent = Agent::new(worker, Lease::default());
    let mut output_bytes = 0;
    let exec = Exec { output_limit: OUTPUT_LIMIT, ..Exec::default() };
    let outcome = match request {
        0 => agent
            .exec(exec, None, std::future::pending(), |_, piece| output_bytes += piece.len())
            .await
            .map(drop),
        1 => agent
            .diff(None, Default::default(), |_| {})
            .await
            .map(|report| assert!(report.diff.files.iter().all(|file| !file.path.contains('\0')))),
        2 => agent.edit(Edit::Seed, Some(futures::stream::iter([Ok("x".into())]).boxed())).await.map(drop),
        3 => agent
            .read_file("file")
            .await
            .map(|content| assert!(content.unwrap_or_default().len() as u64 <= FILE_LIMIT)),
        4 => agent.while_frozen(async { Ok(()) }).await,
        5 => agent.flush(None).await.map(drop),
        6 => agent.has_running_processes().await.map(drop),
        7 => agent.server_output().await.map(drop),
        8 => agent.probe_server().await.map(drop),
        9 => agent.refresh().await,
        10 => {
            let spawn =
                Spawn { id: PROCESS.into(), exec, terminal: None, secrets: Vec::new(), program: None };
            agent.spawn(spawn).await.map(|pid| assert!(pid >= 0))
        }
        11 => agent
            .await_exit(&[PROCESS.parse().unwrap()])
            .await
            .map(|(id, _)| assert_eq!(id.as_str(), PROCESS)),
        12 => {
            let change = PathChange::Write { files: Vec::new(), metadata: Default::default() };
            agent.change_paths("root".into(), change, false, Some(content_from("x"))).await.map(drop)
        }
        13 => agent.measure_usage().await.map(drop),
        _ => {
            async { Ok(agent.next_network_request().await?.1.read_to_end(&mut Vec::new()).await.map(drop)?) }
                .await
        }
    };
    assert!(output_bytes <= OUTPUT_LIMIT);
    assert!(outcome.as_ref().err().is_none_or(|error| error.to_string().chars().count() <= 2000));
    agent.closed().await;
    outcome.is_ok()
}

fn replies() -> impl Strategy<Value = Reply> {
    let text = || prop_oneof![9 => "[a/\0é]{0,9}", 1 => Just("é".repeat(3000))];
    let bytes = || {
        prop_oneof![9 => 0..80usize, 1 => Just(MAX_PAYLOAD_BYTES)].prop_map(|size| Bytes::from(vec![7; size]))
    };
    prop_oneof![
        prop::strategy::LazyJust::new(|| Reply::Ready),
        text().prop_map(Reply::Failed),
        text().prop_map(Reply::NoPatch),
        text().prop_map(|text| Reply::Refused(RefusalKind::NotFound.because(text))),
        bytes().prop_map(Reply::Output),
        bytes().prop_map(Reply::ErrorOutput),
        any::<u64>().prop_map(|bytes| {
            Reply::Usage(Usage {
                cpu_time: Duration::MAX,
                memory_bytes: bytes,
                cache_bytes: 0,
                disk_bytes: 0,
            })
        }),
        any::<u8>().prop_map(|code| Reply::Exit(Exit::Code(code, None))),
        prop_oneof![0..9u64, any::<u64>()].prop_map(Reply::Count),
        prop_oneof![text(), Just(PROCESS.to_owned())].prop_map(|id| Reply::ProcessEnded { id, exit: None }),
        any::<u64>().prop_map(|size| Reply::File(FileInfo { size, sha256: [0; 32], line_count: None })),
        prop::strategy::LazyJust::new(|| Reply::VolumeChanges(VolumeChanges::Something)),
        text().prop_map(|name| Reply::NetworkRequest(NetworkRequest::Lookup(name))),
        bytes().prop_map(|output| Reply::Server { running: true, output }),
        text().prop_map(|path| Reply::Changes { files: vec![(path, agent::Change::Added)], more: false }),
    ]
}

/// A frame of yamux: a version, a type, flags, a channel and a length.
fn frame(kind: u8, flags: u16, channel: u32, length: u32, body: &[u8]) -> Vec<u8> {
    [&[0, kind][..], &flags.to_be_bytes(), &channel.to_be_bytes(), &length.to_be_bytes(), body].concat()
}

fn message(length: usize, body: &[u8]) -> Vec<u8> {
    let message = [&(length as u32).to_be_bytes(), body].concat();
    frame(0, 0, 1, message.len() as u32, &message)
}

fn encoded(reply: &Reply) -> Vec<u8> {
    let body = postcard::to_stdvec(reply).unwrap();
    message(body.len(), &body)
}

fn inputs() -> impl Strategy<Value = Vec<u8>> {
    let noise = || prop::collection::vec(prop_oneof![0..14u8, any::<u8>()], 0..40);
    let length = || prop_oneof![0..50u32, Just(MESSAGE_LIMIT as u32 + 1), Just(u32::MAX), any::<u32>()];
    let piece = prop_oneof![
        12 => replies().prop_map(|reply| encoded(&reply)),
        4 => Just(encoded(&Reply::Done)),
        // An empty message ends a stream.
        3 => replies().prop_map(|reply| [encoded(&reply), message(0, &[])].concat()),
        3 => noise().prop_map(|body| message(body.len(), &body)),
        1 => (length(), noise()).prop_map(|(length, body)| message(length as usize, &body)),
        3 => (0..5u8, 0..16u16, 0..4u32, length()).prop_map(|(kind, flags, channel, length)| frame(kind, flags, channel, length, &[])),
        1 => noise(),
    ];
    let damage = prop::option::weighted(0.3, prop::collection::vec(any::<(Index, u8)>(), 1..4));
    (prop::collection::vec(piece, 1..8), damage).prop_map(|(pieces, damage)| {
        let mut bytes = [pieces.concat(), vec![0]].concat();
        damage.into_iter().flatten().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        bytes
    })
}

fn setting<T: std::str::FromStr>(name: &str, default: T) -> T {
    std::env::var(name).ok().and_then(|value| value.parse().ok()).unwrap_or(default)
}

#[test]
fn no_bytes_from_a_guest_cause_a_panic_or_a_hang_or_pass_a_limit() {
    // The runtime would swallow a panic in the multiplexer's task.
    thread_local!(static PANICKED: Cell<bool> = const { Cell::new(false) });
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        PANICKED.set(true);
        report(panic);
    }));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    // One bit for each request that some input has answered.
    let answered = Cell::new(0u16);
    let config = ProptestConfig {
        cases: setting("BERM_FUZZ_CASES", 5000),
        rng_seed: RngSeed::Fixed(setting("BERM_FUZZ_SEED", 1)),
        ..Default::default()
    };
    proptest!(config, |(request in 0..REQUESTS, bytes in inputs())| {
        PANICKED.set(false);
        let is_answered = runtime.block_on(async { tokio::time::timeout(FAST_TIMEOUT / 2, request_from_fake_guest(request, bytes)).await })?;
        answered.update(|requests| requests | u16::from(is_answered) << request);
        prop_assert!(!PANICKED.get());
    });
    assert_eq!(answered.get(), (1 << REQUESTS) - 1, "the inputs never got far enough to answer some request");
}
