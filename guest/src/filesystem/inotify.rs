//! Turns the kernel's notifications about one folder into events.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use berm_protocol::files::{RefusalKind, Refused};
use berm_protocol::filesystem::{FileEvent, FileEventKind, PENDING_EVENTS_LIMIT, Watch};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use walkdir::WalkDir;

use super::entries::{Describer, OrRefuse, display, require_folder};

const EVENT_KINDS: [(ReadFlags, FileEventKind); 5] = [
    (ReadFlags::CREATE.union(ReadFlags::MOVED_TO), FileEventKind::Create),
    (ReadFlags::MODIFY, FileEventKind::Write),
    (ReadFlags::DELETE.union(ReadFlags::DELETE_SELF), FileEventKind::Remove),
    (ReadFlags::MOVED_FROM.union(ReadFlags::MOVE_SELF), FileEventKind::Rename),
    (ReadFlags::ATTRIB, FileEventKind::Chmod),
];

pub struct EventCollector {
    inotify: File,
    root: PathBuf,
    is_recursive: bool,
    /// Set if events describe their files.
    describer: Option<Describer>,
    /// The watched folders, by the kernel's number for each watch.
    folders: HashMap<i32, PathBuf>,
    pending: Vec<FileEvent>,
    /// Why events are missing. Once this is set, no more are collected.
    failure: Option<String>,
}

impl EventCollector {
    pub fn open(root: PathBuf, watch: &Watch) -> Result<Self> {
        require_folder(&root)?;
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map_err(kernel_limit)?;
        let mut collector = Self {
            inotify: inotify.into(),
            root: root.clone(),
            is_recursive: watch.is_recursive,
            describer: watch.includes_entries.then(Describer::new),
            folders: HashMap::new(),
            pending: Vec::new(),
            failure: None,
        };
        collector.watch_tree(&root, |_, _| Ok(()))?;
        Ok(collector)
    }

    /// Another descriptor for the notifications, on which to wait for them.
    pub fn notifications(&self) -> io::Result<File> {
        self.inotify.try_clone()
    }

    /// Reads all notifications that are waiting. Returns false once the collector has failed.
    pub fn collect(&mut self) -> bool {
        if self.failure.is_none() {
            self.failure = self.read_notifications().err().map(|error| format!("{error:#}"));
        }
        self.failure.is_none()
    }

    /// Takes the events so far. After the last of them, fails if any were lost.
    pub fn take(&mut self) -> Result<Vec<FileEvent>> {
        self.collect();
        match &self.failure {
            Some(failure) if self.pending.is_empty() => {
                bail!(RefusalKind::LimitReached.because(format!("The watch has ended. {failure}")))
            }
            _ => Ok(std::mem::take(&mut self.pending)),
        }
    }

    fn read_notifications(&mut self) -> Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut reader = inotify::Reader::new(self.notifications()?, &mut buffer);
        loop {
            let notification = match reader.next() {
                Err(Errno::AGAIN) => return Ok(()),
                notification => notification?,
            };
            let name = notification.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
            self.handle(notification.wd(), notification.events(), name)?;
        }
    }

    /// `name` is `None` if the notification is about the watched folder itself.
    fn handle(&mut self, watch: i32, flags: ReadFlags, name: Option<&OsStr>) -> Result<()> {
        ensure!(
            !flags.contains(ReadFlags::QUEUE_OVERFLOW),
            "Files changed faster than they could be reported."
        );
        if flags.contains(ReadFlags::IGNORED) {
            self.folders.remove(&watch);
        }
        let Some(folder) = self.folders.get(&watch) else { return Ok(()) };
        let Some((_, kind)) = EVENT_KINDS.into_iter().find(|(of_kind, _)| flags.intersects(*of_kind)) else {
            return Ok(());
        };
        let path = match name {
            Some(name) => folder.join(name),
            None if *folder == self.root => folder.clone(),
            // The subfolder's parent reports the same change.
            None => return Ok(()),
        };
        self.push(&path, kind)?;
        match kind {
            _ if !(self.is_recursive && flags.contains(ReadFlags::ISDIR)) => {}
            // Files may have appeared in the new folder before it was watched.
            FileEventKind::Create => self.watch_tree(&path, Self::push_as_new)?,
            FileEventKind::Rename => self.unwatch_tree(&path),
            _ => {}
        }
        Ok(())
    }

    fn push(&mut self, path: &Path, kind: FileEventKind) -> Result<()> {
        ensure!(
            self.pending.len() < PENDING_EVENTS_LIMIT,
            "Over {PENDING_EVENTS_LIMIT} events were not fetched."
        );
        let relative = path.strip_prefix(&self.root)?;
        let name = if relative.as_os_str().is_empty() { ".".into() } else { display(relative) };
        let is_gone = matches!(kind, FileEventKind::Remove | FileEventKind::Rename);
        let describer = self.describer.as_ref().filter(|_| !is_gone);
        let entry = describer.and_then(|describer| describer.describe(path).ok());
        self.pending.push(FileEvent { name, kind, entry });
        Ok(())
    }

    fn push_as_new(&mut self, path: &Path) -> Result<()> {
        self.push(path, FileEventKind::Create)?;
        let has_content = path.symlink_metadata().is_ok_and(|found| found.is_file() && found.len() > 0);
        if has_content { self.push(path, FileEventKind::Write) } else { Ok(()) }
    }

    /// Watches `top`, and its subfolders if the watch is recursive. Calls `on_found` for each path below `top`.
    fn watch_tree(&mut self, top: &Path, on_found: fn(&mut Self, &Path) -> Result<()>) -> Result<()> {
        self.watch_folder(top)?;
        if !self.is_recursive {
            return Ok(());
        }
        // A path that cannot be read has been deleted meanwhile.
        for found in WalkDir::new(top).min_depth(1).into_iter().flatten() {
            if found.file_type().is_dir() {
                self.watch_folder(found.path())?;
            }
            on_found(self, found.path())?;
        }
        Ok(())
    }

    fn watch_folder(&mut self, folder: &Path) -> Result<()> {
        let reported = EVENT_KINDS.iter().fold(0, |bits, (flags, _)| bits | flags.bits());
        let flags = WatchFlags::from_bits_retain(reported) | WatchFlags::ONLYDIR;
        let watch = match inotify::add_watch(&self.inotify, folder, flags) {
            Err(Errno::NOENT | Errno::NOTDIR) => return Ok(()),
            Err(Errno::NOSPC) => bail!(kernel_limit(Errno::NOSPC)),
            added => added.or_refuse(folder)?,
        };
        self.folders.insert(watch, folder.into());
        Ok(())
    }

    fn unwatch_tree(&mut self, top: &Path) {
        for (watch, _) in self.folders.extract_if(|_, folder| folder.starts_with(top)) {
            inotify::remove_watch(&self.inotify, watch).ok();
        }
    }
}

fn kernel_limit(error: Errno) -> Refused {
    RefusalKind::LimitReached.because(format!("The kernel's limit on inotify watches is reached: {error}."))
}
