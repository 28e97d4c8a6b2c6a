//! The stages and steps of a build.

use std::fmt::{self, Display};

use anyhow::{Result, ensure};
use berm_types::failure::{Code, Failure};

use crate::effects::{Effect, ImageState, Root};

pub const STEP_LIMIT: usize = 500;
/// How much of a step's text the log and an error quote.
const QUOTED_CHARS: usize = 120;

/// The stages that the image needs, in order. The last stage is the image.
pub struct Recipe {
    pub stages: Vec<Stage>,
    /// What the user should know before the build starts.
    pub warnings: Vec<String>,
}

pub struct Stage {
    /// What [`Root::Stage`] refers to.
    pub number: usize,
    pub base: Root,
    pub origin: Origin,
    pub steps: Vec<Step>,
}

pub struct Step {
    pub origin: Origin,
    /// Whether this step and all later ones must run even if they are cached.
    pub skips_cache: bool,
    pub(crate) instruction: Box<dyn Instruction>,
}

/// An instruction of a Dockerfile or of a template.
pub(crate) trait Instruction: Send + Sync {
    fn apply(&self, image: &mut ImageState) -> Result<Vec<Effect>>;
}

impl Step {
    /// Changes the image's variables and configuration, and returns what must be done to its files.
    pub fn apply(&self, image: &mut ImageState) -> Result<Vec<Effect>> {
        let effects = self.instruction.apply(image)?;
        image.check_size()?;
        effects.iter().try_for_each(Effect::check_size)?;
        Ok(effects)
    }
}

pub(crate) fn check_step_count(steps: usize) -> Result<()> {
    ensure!(steps <= STEP_LIMIT, "a build may have at most {STEP_LIMIT} steps");
    Ok(())
}

/// Where a step was written.
#[derive(Debug, Clone)]
pub struct Origin {
    pub position: Position,
    /// The start of the step, on one line.
    text: String,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Position {
    Line(usize),
    /// A template's base image, and the step that makes it fit for E2B's SDKs.
    TemplateBase,
    /// Counts from 1.
    TemplateStep(usize),
    TemplateStart,
}

impl Position {
    /// The position as E2B's SDKs read it.
    pub fn id(self) -> String {
        match self {
            Self::Line(number) | Self::TemplateStep(number) => number.to_string(),
            Self::TemplateBase => "base".into(),
            Self::TemplateStart => "finalize".into(),
        }
    }
}

impl Origin {
    pub(crate) fn new(position: Position, text: &str) -> Self {
        let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
        let text = match line.char_indices().nth(QUOTED_CHARS) {
            Some((end, _)) => format!("{}…", &line[..end]),
            None => line,
        };
        Self { position, text }
    }

    /// Adds the step to a failure's message.
    pub fn blame(&self, failure: Failure) -> Failure {
        let cause = failure.message.trim_end_matches('.');
        Failure { detail: failure.detail, ..Failure::new(failure.code, format!("{self}: {cause}.")) }
    }

    /// The failure for a step that is refused before the build starts.
    pub(crate) fn refuse(&self, cause: impl Display) -> Failure {
        self.blame(Failure::new(Code::InvalidRequest, cause))
    }
}

impl Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.position {
            Position::Line(number) => write!(formatter, "Line {number}")?,
            Position::TemplateStep(number) => write!(formatter, "Step {number}")?,
            Position::TemplateBase => formatter.write_str("Base")?,
            Position::TemplateStart => formatter.write_str("Start")?,
        }
        write!(formatter, " ({})", self.text)
    }
}
