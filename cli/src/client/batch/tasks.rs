//! Reads a batch's task file, and gives each task a stable number.

use std::collections::HashMap;
use std::io::Read;

use anyhow::{Result, anyhow, bail, ensure};

const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_TASKS: usize = 100_000;

/// Returns the trimmed lines, without blank lines and, if `has_comments`, lines that start with `#`.
pub fn read(source: impl Read, has_comments: bool) -> Result<Vec<String>> {
    let mut bytes = Vec::new();
    source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is over 64 MiB");
    let line_at = |offset: usize| 1 + bytes[..offset].iter().filter(|byte| **byte == b'\n').count();
    let text = str::from_utf8(&bytes).map_err(|error| {
        anyhow!("line {} is not UTF-8; save the file as that", line_at(error.valid_up_to()))
    })?;
    if let Some(offset) = text.find('\0') {
        bail!("line {} has a NUL character; save the file as UTF-8", line_at(offset));
    }
    // Concatenated files can have a byte-order mark at the start of any line.
    let lines = text.split(['\n', '\r']).map(|line| line.trim_start_matches('\u{feff}').trim());
    let tasks: Vec<_> = lines
        .filter(|line| !(line.is_empty() || has_comments && line.starts_with('#')))
        .take(MAX_TASKS + 1)
        .map(String::from)
        .collect();
    ensure!(!tasks.is_empty(), "it has no task");
    ensure!(tasks.len() <= MAX_TASKS, "it has over 100,000 tasks");
    Ok(tasks)
}

/// Appends to `known` the tasks that are new, and returns each task's index in `known`. So a task keeps
/// its number when lines are added, moved or removed. A line that appears twice is two tasks.
pub fn register(known: &mut Vec<String>, tasks: &[String]) -> Vec<usize> {
    // For each line, the indexes that no task has claimed yet, with the lowest last.
    let mut unclaimed = HashMap::<String, Vec<usize>>::new();
    for (index, task) in known.iter().enumerate().rev() {
        unclaimed.entry(task.clone()).or_default().push(index);
    }
    let mut indexes = Vec::new();
    for task in tasks {
        match unclaimed.get_mut(task).and_then(Vec::pop) {
            Some(index) => indexes.push(index),
            None => {
                indexes.push(known.len());
                known.push(task.clone());
            }
        }
    }
    indexes
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_file_that_is_no_list_of_tasks_is_refused_with_the_cause() {
        for (bytes, cause) in [
            (&b"a\n\xe9"[..], "line 2 is not UTF-8"),
            (b"a\0\n\0", "line 1 has a NUL"),
            (b" \n# a", "no task"),
            (&b"a\n".repeat(100_001), "over 100,000"),
        ] {
            assert!(read(bytes, true).unwrap_err().to_string().contains(cause), "{cause}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn however_a_file_was_saved_it_has_the_same_tasks(
            tasks in prop::collection::vec("[a-c#é]([a-c ]?[a-c])?", 1..8), mark in "\u{feff}?", end in "[ \t]?(\n|\r\n|\r){1,2}", last: bool,
        ) {
            let saved = format!("{mark}{}{}", tasks.join(&end), if last { &end } else { "" });
            prop_assert_eq!(read(saved.as_bytes(), false).unwrap(), tasks);
        }

        #[test]
        fn a_task_keeps_its_number_through_any_edit(files in prop::collection::vec(prop::collection::vec("[a-d]", 0..8), 1..5)) {
            let mut known = Vec::new();
            let first: Vec<_> = files.iter().map(|tasks| register(&mut known, tasks)).collect();
            for (tasks, numbers) in files.iter().zip(first) {
                prop_assert_eq!(&register(&mut known, tasks), &numbers);
                prop_assert_eq!(&numbers.iter().map(|at| known[*at].clone()).collect::<Vec<_>>(), tasks);
                prop_assert_eq!(numbers.iter().collect::<std::collections::HashSet<_>>().len(), tasks.len());
            }
        }
    }
}
