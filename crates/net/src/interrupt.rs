//! Stops a download on a blocking thread, once nothing waits for it any longer.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;

/// Runs `work` on a blocking thread. Dropping the future sets the flag that `work` is given.
pub async fn run_interruptible<T: Send + 'static>(
    work: impl FnOnce(&AtomicBool) -> Result<T> + Send + 'static,
) -> Result<T> {
    struct SetOnDrop(Arc<AtomicBool>);

    impl Drop for SetOnDrop {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let interrupt = Arc::new(AtomicBool::new(false));
    let _set_on_drop = SetOnDrop(interrupt.clone());
    tokio::task::spawn_blocking(move || work(&interrupt)).await?
}

/// A reader that fails once its flag is set.
pub struct Interruptible<'a, R> {
    pub source: R,
    pub interrupt: &'a AtomicBool,
}

impl<R: Read> Read for Interruptible<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.interrupt.load(Ordering::Relaxed) {
            return Err(io::Error::other("it was interrupted"));
        }
        self.source.read(buffer)
    }
}
