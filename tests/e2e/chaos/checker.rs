//! Reads what the clients were told, what the witness heard and the database's journal.

use std::collections::{BTreeMap, HashMap, HashSet};

use berm_harness::{Database, text};
use serde_json::Value;

use super::clients::{Deed, Entry, LATE};

/// What is known of a file.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
enum Known {
    /// The file may be there.
    Possible,
    /// The file is there, unless an event says that state was lost.
    Written,
    /// The file is there, even after state was lost.
    Saved,
}

type Files = BTreeMap<String, Known>;

/// Returns a line for each breach of a guarantee.
pub fn check(
    history: &[Entry],
    database: &Database,
    heard: &[String],
    worker_names: &HashMap<String, String>,
) -> Vec<String> {
    let select =
        "SELECT to_jsonb(j) || jsonb_build_object('accepted', jobs.seq, 'ahead', ahead, 'kind', kind)
        FROM journal j LEFT JOIN jobs USING (id) ORDER BY j.seq";
    let journal: Vec<Value> = database.sql(select).iter().map(|row| row.parse().unwrap()).collect();
    let entries = history.iter().map(|entry| (text(&entry.job["id"]), entry)).collect();
    [
        executions(history, heard),
        writers(&journal, worker_names),
        order(&journal, &entries, heard),
        durability(&journal, &entries),
    ]
    .concat()
}

/// The files that a command has printed, or `None` if the command did not get to its end.
fn printed(entry: &Entry) -> Option<HashSet<&str>> {
    let result = &entry.job["result"];
    let exited_well = result["exit_code"] == 0 || result["exitCode"] == 0;
    exited_well.then(|| text(&result["output"]).lines().collect())
}

/// G2 and G6. A command runs at most once, and a job that does not succeed gives a reason.
fn executions(history: &[Entry], heard: &[String]) -> Vec<String> {
    let mut findings = Vec::new();
    let mut counts = HashMap::<&String, u64>::new();
    for token in heard {
        *counts.entry(token).or_default() += 1;
    }
    for entry in history {
        let job = &entry.job;
        let lacks_reason = job["error"].is_null() || job["error"]["code"] == "internal_error";
        if job["status"] != "succeeded" && lacks_reason {
            findings.push(format!("a job ended without a reason: {job}"));
        }
        let (Deed::Execute(token) | Deed::Spawn(token)) = &entry.deed else { continue };
        let count = counts.get(token).copied().unwrap_or(0);
        let attempts = job["attempts"].as_u64().unwrap();
        let ran_too_often = count > attempts || attempts > 1;
        let ran_unheard = count == 0 && printed(entry).is_some();
        if ran_too_often || ran_unheard {
            findings.push(format!("a command ran {count} times: {job}"));
        }
    }
    findings
}

/// G4. A worker's transaction begins on a sandbox that the worker holds or is creating.
fn writers(journal: &[Value], worker_names: &HashMap<String, String>) -> Vec<String> {
    let mut findings = Vec::new();
    let mut begun = HashSet::new();
    let is_holder =
        |row: &Value| row["holder"].as_str().is_some_and(|holder| row["writer"] == *worker_names[holder]);
    for row in journal.iter().filter(|row| text(&row["writer"]).starts_with("worker-")) {
        let is_first_write = begun.insert((&row["tx"], &row["owner"]));
        if is_first_write && row["what"] != "created" && !is_holder(row) {
            findings.push(format!("a stale worker's write was accepted: {row}"));
        }
    }
    findings
}

/// G1 and G3. Clients know the jobs that ran, and a sandbox's jobs run one at a time, in order.
fn order(journal: &[Value], entries: &HashMap<&str, &Entry>, heard: &[String]) -> Vec<String> {
    let arrivals: HashMap<_, _> = heard.iter().zip(0..).collect();
    let mut findings = Vec::new();
    // By owner: the job that is running, the place in the queue of the last job to begin, and the place
    // at which the witness heard the last command.
    let mut running = HashMap::<&Value, &Value>::new();
    let mut last_begun = HashMap::new();
    let mut last_heard = HashMap::new();
    for row in journal.iter().filter(|row| row["source"] == "jobs") {
        let owner = &row["owner"];
        let entry = entries.get(text(&row["id"]));
        if row["what"] != "running" {
            running.retain(|_, job| *job != &row["id"]);
            continue;
        }
        if let Some(other) = running.insert(owner, &row["id"]) {
            findings.push(format!("a job began beside {other}: {row}"));
        }
        if row["ahead"] == false {
            let accepted = row["accepted"].as_i64();
            let previous = last_begun.insert(owner, accepted).flatten();
            if previous > accepted {
                findings.push(format!("a job began out of order: {row}"));
            }
        }
        match entry {
            None if !["start", "stop", "pause"].contains(&text(&row["kind"])) => {
                findings.push(format!("no client knows this job: {row}"))
            }
            Some(entry @ Entry { deed: Deed::Execute(token), .. }) if printed(entry).is_some() => {
                let arrival = arrivals.get(token);
                let previous = last_heard.insert(owner, arrival).flatten();
                if previous > arrival {
                    findings.push(format!("a command ran out of order: {row}"));
                }
            }
            _ => {}
        }
    }
    findings
}

/// G5. Plays the journal on a model of each sandbox's files, which every command's output must fit.
fn durability(journal: &[Value], entries: &HashMap<&str, &Entry>) -> Vec<String> {
    let mut findings = Vec::new();
    // By the id of a sandbox, a commit or a checkpoint.
    let mut model = HashMap::<&str, Files>::new();
    for row in journal {
        let mut files = model.remove(text(&row["owner"])).unwrap_or_default();
        if row["what"] == "state_lost" {
            reclassify(&mut files, Known::Written, Known::Possible);
        }
        // A client's job takes effect at the row that records the job's final status.
        let ended = entries.get(text(&row["id"])).filter(|entry| entry.job["status"] == row["what"]);
        if let Some(entry) = ended {
            let succeeded = row["what"] == "succeeded";
            let mut is_saved = entry.made().is_some();
            match &entry.deed {
                Deed::Execute(token) | Deed::Write(token) if entry.job["attempts"] != 0 => {
                    let is_there = printed(entry).is_some() || (succeeded && entry.job["kind"] == "write");
                    files.insert(token.clone(), if is_there { Known::Written } else { Known::Possible });
                }
                Deed::Save | Deed::SaveThenSee(_) => is_saved = succeeded,
                Deed::Return(id) if succeeded => files = model[id.as_str()].clone(),
                Deed::Fork(Some(id)) => {
                    is_saved = false;
                    if let Some(child) = entry.made() {
                        let inherited = model[id.as_str()].clone();
                        model.insert(child, inherited);
                    }
                }
                _ => {}
            }
            if let Some(seen) = printed(entry) {
                findings.extend(mismatch(&files, &seen, row));
                files = as_seen(&files, &seen);
            }
            if is_saved {
                reclassify(&mut files, Known::Written, Known::Saved);
                if let Some(id) = entry.made() {
                    model.insert(id, files.clone());
                }
            }
            if let Deed::SaveThenSee(token) = &entry.deed {
                files.insert(token.clone(), Known::Written);
            }
        }
        model.insert(text(&row["owner"]), files);
    }
    findings
}

fn reclassify(files: &mut Files, from: Known, to: Known) {
    for known in files.values_mut() {
        if *known == from {
            *known = to;
        }
    }
}

/// A finding, if the files that a command has seen do not fit the model.
fn mismatch(files: &Files, seen: &HashSet<&str>, row: &Value) -> Option<String> {
    let missing: Vec<_> = files
        .iter()
        .filter(|(name, known)| **known > Known::Possible && !seen.contains(name.as_str()))
        .collect();
    // A writer that has outlived its Run may write at any time.
    let strange: Vec<_> =
        seen.iter().filter(|name| !files.contains_key(**name) && !name.ends_with(LATE)).collect();
    if missing.is_empty() && strange.is_empty() {
        return None;
    }
    Some(format!("files were lost, {missing:?}, or came from nowhere, {strange:?}: {row}"))
}

/// The model after a command has printed all files: exactly the files seen exist, and saved files stay saved.
fn as_seen(files: &Files, seen: &HashSet<&str>) -> Files {
    let mut present = Files::new();
    for &name in seen {
        let is_saved = files.get(name) == Some(&Known::Saved);
        let known = if is_saved { Known::Saved } else { Known::Written };
        present.insert(name.to_owned(), known);
    }
    present
}
