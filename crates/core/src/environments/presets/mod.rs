//! The scripts that run the ready-made coding agents. They are part of berm and not of an image, so an upgrade
//! reaches every Environment.

use berm_types::environments::Preset;
use berm_types::failure::Failure;

/// The user of a new Environment that has a preset, and names no user. The default image has this user.
pub const DEFAULT_USER: &str = "editor";

/// Fails if the agent would run as root. `user` is the Run's.
pub fn script(preset: Preset, user: Option<&str>) -> Result<&'static str, Failure> {
    if user.is_none_or(|user| matches!(user, "root" | "0")) {
        let advice = "Set the Environment's `user`, and give that user the workspace";
        return Err(Failure::invalid(format!(
            "The preset `{preset}` runs only as an ordinary user. {advice}."
        )));
    }
    Ok(match preset {
        Preset::ClaudeCode => include_str!("claude-code.sh"),
        Preset::Codex => include_str!("codex.sh"),
        Preset::Opencode => include_str!("opencode.sh"),
    })
}
