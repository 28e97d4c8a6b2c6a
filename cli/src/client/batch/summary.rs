//! Sums a batch up: as a table and an exit code, as JSON Lines, and as JUnit XML for a CI system.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use berm_types::batches::TaskStatus;
use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};

use super::folder::Folder;
use super::status::TaskOutcome;
use crate::client::printing::{Columns, Printer, note};

const COLUMNS: Columns = &[
    ("TASK", "/number"),
    ("STATUS", "/status"),
    ("EXIT", "/exitCode"),
    ("FILES", "/changedFiles"),
    ("LINE", "/id /task"),
    ("ERROR", "/error/message"),
];
const COLUMNS_WITH_CHECK: Columns = &[
    ("TASK", "/number"),
    ("STATUS", "/status"),
    ("EXIT", "/exitCode"),
    ("CHECK", "/check/exitCode /check/status"),
    ("FILES", "/changedFiles"),
    ("LINE", "/id /task"),
    ("ERROR", "/error/message"),
];
/// How much of the end of a failed task's output, and of its check's, goes into the XML.
const TAIL_BYTES: u64 = 4096;

/// Prints the outcomes, and returns the batch's exit code.
pub fn print(printer: &Printer, folder: &Folder, outcomes: &[TaskOutcome]) -> Result<ExitCode> {
    let total = outcomes.len();
    let passed = outcomes.iter().filter(|outcome| outcome.has_passed()).count();
    let incomplete = outcomes.iter().filter(|outcome| !outcome.has_complete_results()).count();
    let has_check =
        |outcome: &TaskOutcome| matches!(outcome, TaskOutcome::Finished(result) if result.check.is_some());
    let (columns, success) = match outcomes.iter().any(has_check) {
        true => (COLUMNS_WITH_CHECK, "passed"),
        false => (COLUMNS, "exited with 0"),
    };
    printer.table(outcomes, columns)?;
    note(&format!("{passed} of {total} tasks {success}. The results are in {}.", folder.path.display()));
    ensure!(
        incomplete == 0,
        "the results of {incomplete} of them are missing or not whole; their errors say why"
    );
    Ok(if passed == total { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub fn write(folder: &Folder, suite: &str, outcomes: &[TaskOutcome]) -> Result<()> {
    let mut lines = Vec::new();
    for outcome in outcomes {
        let mut fields = serde_json::to_value(outcome)?;
        fields["outcome"] = outcome.outcome().as_str().into();
        serde_json::to_writer(&mut lines, &fields)?;
        lines.push(b'\n');
    }
    folder.write_file("summary.jsonl", &mut lines.as_slice())?;
    folder.write_file("junit.xml", &mut junit(folder, suite, outcomes)?.as_slice())
}

/// The element that marks a test case, unless it has passed.
fn element_of(outcome: &TaskOutcome) -> Option<&'static str> {
    match outcome.outcome() {
        TaskStatus::Passed => None,
        TaskStatus::Failed => Some("failure"),
        _ => Some("error"),
    }
}

fn junit(folder: &Folder, suite: &str, outcomes: &[TaskOutcome]) -> io::Result<Vec<u8>> {
    let count =
        |element| outcomes.iter().filter(|outcome| element_of(outcome) == Some(element)).count().to_string();
    let suite = for_xml(suite);
    let mut xml = Writer::new_with_indent(Vec::new(), b' ', 2);
    xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    xml.create_element("testsuites").write_inner_content(|xml| {
        xml.create_element("testsuite")
            .with_attributes([("name", &*suite), ("tests", &outcomes.len().to_string())])
            .with_attributes([("failures", &*count("failure")), ("errors", &count("error"))])
            .write_inner_content(|xml| {
                outcomes.iter().try_for_each(|outcome| test_case(xml, folder, &suite, outcome))
            })
            .map(drop)
    })?;
    Ok(xml.into_inner())
}

fn test_case(
    xml: &mut Writer<Vec<u8>>,
    folder: &Folder,
    suite: &str,
    outcome: &TaskOutcome,
) -> io::Result<()> {
    let times = match outcome {
        TaskOutcome::Finished(result) => result.started_at.zip(result.finished_at),
        TaskOutcome::NotBegun { .. } => None,
    };
    let seconds = format!("{:.3}", times.map_or(0.0, |(start, end)| (end - start).as_seconds_f64()));
    let name = for_xml(&outcome.name());
    let case = xml.create_element("testcase").with_attributes([
        ("classname", suite),
        ("name", &name),
        ("time", &seconds),
    ]);
    let Some(element) = element_of(outcome) else { return case.write_empty().map(drop) };

    let cause = outcome.error().map(|error| format!(" {error}")).unwrap_or_default();
    let message = for_xml(&format!("Task {} {}.{cause}", outcome.number(), outcome.describe()));
    let task_folder = folder.task_folder(outcome.number());
    let output = ["output", "check-output"].map(|name| tail(&task_folder, name).unwrap_or_default()).concat();
    case.write_inner_content(|xml| {
        let marked = xml.create_element(element).with_attribute(("message", &*message));
        marked.write_text_content(BytesText::new(&for_xml(&output))).map(drop)
    })
    .map(drop)
}

fn tail(folder: &Folder, name: &str) -> io::Result<String> {
    let mut file = File::open(folder.path.join(name))?;
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL_BYTES)))?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// Replaces the characters that XML cannot hold, even when they are escaped.
fn for_xml(text: &str) -> String {
    let is_forbidden =
        |c: char| (c < ' ' && !matches!(c, '\t' | '\n' | '\r')) || matches!(c, '\u{fffe}' | '\u{ffff}');
    text.replace(is_forbidden, "\u{fffd}")
}
