//! The signals that ask this process to end.

use std::mem::MaybeUninit;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// Returns a token that the next SIGINT, SIGTERM or SIGHUP cancels. Under `nohup`, SIGHUP stays ignored.
pub fn on_signal() -> Result<CancellationToken> {
    let token = on_interrupt()?;
    cancel_on(SignalKind::hangup(), token.clone())?;
    Ok(token)
}

/// Returns a token that only the next signal of this kind cancels.
pub fn on_only(kind: SignalKind) -> Result<CancellationToken> {
    let token = CancellationToken::new();
    cancel_on(kind, token.clone())?;
    Ok(token)
}

/// Returns a token that the next SIGINT or SIGTERM cancels.
pub fn on_interrupt() -> Result<CancellationToken> {
    let token = CancellationToken::new();
    cancel_on(SignalKind::interrupt(), token.clone())?;
    cancel_on(SignalKind::terminate(), token.clone())?;
    Ok(token)
}

fn cancel_on(kind: SignalKind, token: CancellationToken) -> Result<()> {
    if kind == SignalKind::hangup() && is_hangup_ignored() {
        return Ok(());
    }
    let mut signals = signal(kind)?;
    tokio::spawn(async move {
        signals.recv().await;
        token.cancel();
    });
    Ok(())
}

fn is_hangup_ignored() -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action, the call only writes the present one, and all zeroes are a valid action too.
    let action = unsafe {
        libc::sigaction(libc::SIGHUP, std::ptr::null(), action.as_mut_ptr());
        action.assume_init()
    };
    action.sa_sigaction == libc::SIG_IGN
}
