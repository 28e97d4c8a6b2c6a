//! Answers one question: does the last checkpoint hold everything that the guest has written? When in
//! doubt, the answer is no.
//!
//! A *writer* is anything that the worker starts and that may write: a job, a terminal, or thawed
//! processes. Every process in the guest descends from a writer. So a checkpoint holds everything if no
//! writer was active when it began, the guest had no process running, and no writer has started since.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

#[derive(Debug, Default)]
pub struct SaveState {
    active_writers: u32,
    /// Rises whenever a writer starts or ends.
    generation: u64,
    last_checkpoint: LastCheckpoint,
}

#[derive(Debug, Default, PartialEq)]
enum LastCheckpoint {
    /// The last checkpoint may lack some writes. Every guest starts like this.
    #[default]
    MayLackWrites,
    /// The last checkpoint holds everything for as long as the state has this generation.
    Complete { generation: u64 },
    /// The volume was frozen for a checkpoint, and that checkpoint may or may not have committed.
    Unconfirmed,
}

/// A checkpoint that is being taken.
#[derive(Debug)]
pub struct Attempt {
    /// The generation at its start, if nothing in the guest could write then.
    quiet_generation: Option<u64>,
}

impl Attempt {
    /// Whether the checkpoint can hold everything, provided that the guest has no process running.
    pub fn may_be_complete(&self) -> bool {
        self.quiet_generation.is_some()
    }

    pub fn found_running_processes(&mut self) {
        self.quiet_generation = None;
    }
}

impl SaveState {
    pub fn is_saved(&self) -> bool {
        self.last_checkpoint == LastCheckpoint::Complete { generation: self.generation }
    }

    /// The guest only reports writes since the last freeze. While this is true, "nothing was written"
    /// therefore says nothing about the last checkpoint.
    pub fn is_unconfirmed(&self) -> bool {
        self.last_checkpoint == LastCheckpoint::Unconfirmed
    }

    /// `None` while a writer is active. Two equal numbers mean that no writer started in between.
    pub fn quiet_generation(&self) -> Option<u64> {
        (self.active_writers == 0).then_some(self.generation)
    }

    fn writer_started(&mut self) {
        self.active_writers += 1;
        self.generation += 1;
    }

    fn writer_ended(&mut self) {
        self.active_writers -= 1;
        self.generation += 1;
    }

    /// The volume reports a write that no writer explains, such as one by the guest's kernel.
    pub fn volume_was_written(&mut self) {
        if !self.is_unconfirmed() {
            self.last_checkpoint = LastCheckpoint::MayLackWrites;
        }
    }

    pub fn begin_checkpoint(&self) -> Attempt {
        Attempt { quiet_generation: self.quiet_generation() }
    }

    pub fn volume_will_be_frozen(&mut self) {
        self.last_checkpoint = LastCheckpoint::Unconfirmed;
    }

    pub fn holds_everything(&self, attempt: &Attempt) -> bool {
        attempt.quiet_generation == Some(self.generation)
    }

    pub fn checkpoint_committed(&mut self, attempt: Attempt) {
        self.last_checkpoint = match attempt.quiet_generation {
            Some(generation) => LastCheckpoint::Complete { generation },
            None => LastCheckpoint::MayLackWrites,
        };
    }
}

/// One guest's [`SaveState`], shared by its jobs, its checkpoints and its terminals.
#[derive(Clone, Default)]
pub struct SaveTracker(Arc<Mutex<SaveState>>);

/// Keeps the guest unsaved for as long as it lives.
#[must_use]
pub struct Writer(SaveTracker);

impl SaveTracker {
    pub fn state(&self) -> MutexGuard<'_, SaveState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Call before starting anything that may write.
    pub fn writer(&self) -> Writer {
        self.state().writer_started();
        Writer(self.clone())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.0.state().writer_ended();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[derive(Debug, Clone, Copy)]
    enum Event {
        WriterStarts,
        WriterEnds,
        WriterStartsProcess,
        ProcessesExit,
        SomethingWrites,
        KernelWrites,
        CheckpointAdvances,
        CheckpointFails,
    }

    enum Progress {
        Begun(Attempt),
        LookedForProcesses(Attempt),
        Frozen { attempt: Attempt, version: u32 },
    }

    /// A guest whose true state is known. Each write raises the version of its volume.
    #[derive(Default)]
    struct Model {
        state: SaveState,
        writers: u32,
        has_processes: bool,
        volume_version: u32,
        stored_version: u32,
        checkpoint: Option<Progress>,
    }

    impl Model {
        fn apply(&mut self, event: Event) {
            match event {
                Event::WriterStarts => {
                    self.writers += 1;
                    self.state.writer_started();
                }
                Event::WriterEnds if self.writers > 0 => {
                    self.writers -= 1;
                    self.state.writer_ended();
                }
                Event::WriterStartsProcess if self.writers > 0 => self.has_processes = true,
                Event::ProcessesExit => self.has_processes = false,
                Event::SomethingWrites if self.can_write() => self.volume_version += 1,
                Event::KernelWrites if self.checkpoint.is_none() => {
                    self.volume_version += 1;
                    self.state.volume_was_written();
                }
                Event::CheckpointAdvances => self.advance_checkpoint(),
                Event::CheckpointFails => self.checkpoint = None,
                _ => {}
            }
        }

        fn can_write(&self) -> bool {
            self.writers > 0 || self.has_processes
        }

        fn advance_checkpoint(&mut self) {
            self.checkpoint = match self.checkpoint.take() {
                None => Some(Progress::Begun(self.state.begin_checkpoint())),
                Some(Progress::Begun(mut attempt)) => {
                    if self.has_processes {
                        attempt.found_running_processes();
                    }
                    Some(Progress::LookedForProcesses(attempt))
                }
                Some(Progress::LookedForProcesses(attempt)) => {
                    self.state.volume_will_be_frozen();
                    Some(Progress::Frozen { attempt, version: self.volume_version })
                }
                Some(Progress::Frozen { attempt, version }) => {
                    let holds_everything = self.state.holds_everything(&attempt);
                    self.stored_version = version;
                    self.state.checkpoint_committed(attempt);
                    assert_eq!(self.state.is_saved(), holds_everything);
                    None
                }
            };
        }
    }

    fn events() -> impl Strategy<Value = Vec<Event>> {
        use Event::*;
        let others = vec![
            WriterStarts,
            WriterEnds,
            WriterEnds,
            WriterStartsProcess,
            ProcessesExit,
            SomethingWrites,
            KernelWrites,
            CheckpointFails,
        ];
        prop::collection::vec(prop_oneof![Just(CheckpointAdvances), prop::sample::select(others)], 0..60)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2048, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_saved_guest_has_no_write_outside_its_checkpoint_and_can_make_none(events in events()) {
            let mut model = Model::default();
            for event in events {
                model.apply(event);
                if model.state.is_saved() {
                    prop_assert_eq!(model.stored_version, model.volume_version);
                    prop_assert!(!model.can_write());
                }
            }
        }

        #[test]
        fn one_checkpoint_saves_a_guest_that_has_gone_quiet(events in events()) {
            let mut model = Model::default();
            events.into_iter().for_each(|event| model.apply(event));
            while model.writers > 0 {
                model.apply(Event::WriterEnds);
            }
            model.apply(Event::ProcessesExit);
            model.apply(Event::CheckpointFails);

            (0..4).for_each(|_| model.apply(Event::CheckpointAdvances));
            prop_assert!(model.state.is_saved());
        }
    }
}
