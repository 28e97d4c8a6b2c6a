//! Reads a batch's task file, and gives each task a stable number.

use std::collections::HashMap;
use std::io::Read;

use anyhow::{Context, Result, anyhow, bail, ensure};
use berm_types::batches::{MAX_TASKS, NewTask};
use encoding_rs::{Encoding, UTF_8};
use serde_json::Value;

const MAX_FILE_BYTES: u64 = 64 << 20;
/// The most JSON that is sent in one request. The API takes 2 MiB.
pub const MAX_REQUEST_BYTES: usize = 2_000_000;

/// What a line of the task file is.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Script,
    Prompt,
    /// The value of `$TASK`, for the batch's command.
    Argument,
    /// An object. It needs no command if the batch has one.
    Json {
        has_command: bool,
    },
}

#[derive(Debug, PartialEq)]
pub struct Line {
    /// Counts from 1.
    pub position: usize,
    /// What tells this task from others: the trimmed line, or the object in a fixed form.
    pub text: String,
    pub task: NewTask,
}

/// Fails at the first line that is no task, or that repeats an id.
pub fn read(source: impl Read, format: Format) -> Result<Vec<Line>> {
    let mut lines = Vec::new();
    let mut positions_by_id = HashMap::new();
    for (position, line) in (1..).zip(read_text(source)?.split('\n')) {
        // Concatenated files can have a byte-order mark at the start of any line.
        let line = line.trim_start_matches('\u{feff}').trim();
        if line.is_empty() || format == Format::Script && line.starts_with('#') {
            continue;
        }
        let task = parse(line, format).with_context(|| format!("line {position}"))?;
        if let Some(id) = &task.id
            && let Some(earlier) = positions_by_id.insert(id.clone(), position)
        {
            bail!("line {position} repeats the id {id:?} of line {earlier}");
        }
        let text = if let Format::Json { .. } = format { serde_json::to_string(&task)? } else { line.into() };
        lines.push(Line { position, text, task });
        ensure!(lines.len() <= MAX_TASKS, "it has over 100,000 tasks");
    }
    ensure!(!lines.is_empty(), "it has no task");
    Ok(lines)
}

/// Takes UTF-8, or UTF-16 with a byte-order mark. Every line of the result ends in LF.
fn read_text(source: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is over 64 MiB");
    let (text, encoding, has_errors): (_, &Encoding, _) = UTF_8.decode(&bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    if has_errors {
        let position =
            1 + text.split('\n').take_while(|line| !line.contains(char::REPLACEMENT_CHARACTER)).count();
        bail!("line {position} is not {}; save the file as UTF-8", encoding.name());
    }
    Ok(text)
}

fn parse(line: &str, format: Format) -> Result<NewTask> {
    let task = match format {
        Format::Script => NewTask { command: Some(line.into()), ..NewTask::default() },
        Format::Prompt => NewTask { prompt: Some(line.into()), ..NewTask::default() },
        Format::Argument => {
            NewTask { env: Some([("TASK".into(), line.into())].into()), ..NewTask::default() }
        }
        Format::Json { has_command } => {
            let task = parse_object(line)?;
            let has_work = has_command || task.command.is_some() || task.prompt.is_some();
            ensure!(has_work, "it needs a `command` or a `prompt`, unless you pass --command");
            task
        }
    };
    let texts = [&task.id, &task.command, &task.prompt, &task.base].into_iter().flatten();
    let has_nul = texts.chain(task.env.iter().flat_map(|env| env.values())).any(|text| text.contains('\0'));
    ensure!(!has_nul, "it has a NUL character; save the file as UTF-8");
    berm_api::check_task(&task)?;
    ensure!(serde_json::to_vec(&task)?.len() <= MAX_REQUEST_BYTES, "it is over 2 MB");
    Ok(task)
}

fn parse_object(line: &str) -> Result<NewTask> {
    let not_json = |error: serde_json::Error| anyhow!("it is not JSON, at column {}", error.column());
    let mut object: Value = serde_json::from_str(line).map_err(not_json)?;
    ensure!(object.is_object(), "it is not a JSON object");
    ensure!(object.get("number").is_none(), "it has a `number`, which berm chooses; use `id`");
    // Data sets often number their tasks, and many programs write each number with a fraction.
    if let Some(id @ Value::Number(_)) = object.get_mut("id") {
        *id = id.to_string().into();
    }
    if let Some(seconds) = object.get_mut("timeoutSeconds")
        && let Some(whole) = seconds.as_f64().filter(|number| number.fract() == 0.0)
    {
        *seconds = (whole as i64).into();
    }
    serde_path_to_error::deserialize(object).map_err(|error| anyhow!("{error}"))
}

/// Fails if a line has the id of a task in `known`, and differs from that task.
pub fn require_unchanged_ids(known: &[String], lines: &[Line]) -> Result<()> {
    let with_id = |text| Some((serde_json::from_str::<NewTask>(text).ok()?.id?, text));
    let known: HashMap<String, &str> = known.iter().map(String::as_str).filter_map(with_id).collect();
    for Line { position, text, task } in lines {
        let has_changed =
            task.id.as_ref().and_then(|id| known.get(id)).is_some_and(|earlier| earlier != text);
        ensure!(
            !has_changed,
            "line {position} has the id of an earlier task that was different; give it a new id"
        );
    }
    Ok(())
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

    const JSON: Format = Format::Json { has_command: false };

    fn texts(bytes: &[u8], format: Format) -> Vec<String> {
        read(bytes, format).unwrap().into_iter().map(|line| line.text).collect()
    }

    #[test]
    fn a_file_that_is_no_list_of_tasks_is_refused_with_the_line_and_the_cause() {
        for (format, bytes, cause) in [
            (Format::Script, &b"a\n\xe9"[..], "line 2 is not UTF-8"),
            (Format::Script, b"a\0\n\0", "line 1: it has a NUL"),
            (Format::Script, b" \n# a", "no task"),
            (Format::Script, &b"a\n".repeat(100_001), "over 100,000"),
            (Format::Script, &[&b"a\r\n\r\n"[..], &[b'a'; 32_001]].concat(), "line 3: `command` must have"),
            (JSON, b"\n{\"command\": \"a\"", "line 2: it is not JSON"),
            (JSON, b"[]", "line 1: it is not a JSON object"),
            (JSON, br#"{"id": "a"}"#, "line 1: it needs a `command`"),
            (JSON, br#"{"comand": "a"}"#, "unknown field `comand`"),
            (JSON, br#"{"command": "a", "env": {"A": 1}}"#, "line 1: env.A: invalid type"),
            (JSON, br#"{"command": "a", "prompt": "b"}"#, "excludes `prompt`"),
            (
                JSON,
                b"{\"id\": 7, \"prompt\": \"a\"}\r{\"id\": \"7\", \"prompt\": \"b\"}",
                "line 2 repeats the id \"7\" of line 1",
            ),
        ] {
            let refusal = format!("{:#}", read(bytes, format).unwrap_err());
            assert!(refusal.contains(cause), "{refusal}");
        }
    }

    #[test]
    fn an_object_is_the_same_task_however_it_is_spelled() {
        let plain = texts(br#"{"id":"1","command":"a","timeoutSeconds":5}"#, JSON);
        assert_eq!(
            texts(br#"{ "timeoutSeconds": 5.0, "env": null, "command": "\u0061", "id": 1 }"#, JSON),
            plain
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn however_a_file_was_saved_it_has_the_same_tasks(
            prompts in prop::collection::vec("[a-c#é]([a-c ]?[a-c])?", 1..8), mark in "\u{feff}?",
            end in "[ \t]?(\n|\r\n|\r){1,2}", last: bool,
        ) {
            let objects = prompts.iter().map(|prompt| serde_json::json!({ "prompt": prompt }).to_string()).collect();
            for (format, tasks) in [(JSON, objects), (Format::Prompt, prompts)] {
                let text = tasks.join(&end) + if last { &end } else { "" };
                prop_assert_eq!(&texts(format!("{mark}{text}").as_bytes(), format), &tasks);
                let utf16: Vec<_> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
                prop_assert_eq!(&texts(&utf16, format), &tasks);
            }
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
