//! Reads what the clients were told, what the witness heard and the database's journal.

use std::collections::{BTreeMap, HashMap, HashSet};

use berm_harness::{Database, text};
use serde_json::Value;

use super::clients::{Deed, Entry, LATE};

/// What is known of a file.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
enum Known {
    /// It may be there.
    Possible,
    /// It is there, unless an event says that state was lost.
    Written,
    Saved,
}

type Files = BTreeMap<String, Known>;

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

/// The files that a command has printed, if it got to its end.
fn printed(entry: &Entry) -> Option<HashSet<&str>> {
    let result = &entry.job["result"];
    (result["exit_code"] == 0 || result["exitCode"] == 0).then(|| text(&result["output"]).lines().collect())
}

/// G2 and G6.
fn executions(history: &[Entry], heard: &[String]) -> Vec<String> {
    let (mut findings, mut counts) = (Vec::new(), HashMap::<_, u64>::new());
    heard.iter().for_each(|token| *counts.entry(token).or_default() += 1);
    for entry @ Entry { job, .. } in history {
        if job["status"] != "succeeded"
            && (job["error"].is_null() || job["error"]["code"] == "internal_error")
        {
            findings.push(format!("a job ended without a reason: {job}"));
        }
        let Deed::Execute(token) = &entry.deed else { continue };
        let (count, attempts) = (counts.get(token).copied().unwrap_or(0), job["attempts"].as_u64().unwrap());
        if count > attempts || attempts > 1 || (count == 0 && printed(entry).is_some()) {
            findings.push(format!("a command ran {count} times: {job}"));
        }
    }
    findings
}

/// G4. A worker's transaction begins on a sandbox that it holds, or on one that it creates.
fn writers(journal: &[Value], worker_names: &HashMap<String, String>) -> Vec<String> {
    let mut begun = HashSet::new();
    let firsts = journal.iter().filter(|row| {
        text(&row["writer"]).starts_with("worker-") && begun.insert((&row["tx"], &row["owner"]))
    });
    let is_holder =
        |row: &Value| row["holder"].as_str().is_some_and(|holder| row["writer"] == *worker_names[holder]);
    firsts
        .filter(|row| row["what"] != "created" && !is_holder(row))
        .map(|row| format!("a stale worker's write was accepted: {row}"))
        .collect()
}

/// G1 and G3.
fn order(journal: &[Value], entries: &HashMap<&str, &Entry>, heard: &[String]) -> Vec<String> {
    let arrivals: HashMap<_, _> = heard.iter().zip(0..).collect();
    let (mut findings, mut running, mut last_begun, mut last_heard) =
        (Vec::new(), HashMap::new(), HashMap::new(), HashMap::new());
    for row in journal.iter().filter(|row| row["source"] == "jobs") {
        let (owner, entry) = (&row["owner"], entries.get(text(&row["id"])));
        if row["what"] != "running" {
            running.retain(|_, job| *job != &row["id"]);
            continue;
        }
        if let Some(other) = running.insert(owner, &row["id"]) {
            findings.push(format!("a job began beside {other}: {row}"));
        }
        if row["ahead"] == false
            && last_begun.insert(owner, row["accepted"].as_i64()).flatten() > row["accepted"].as_i64()
        {
            findings.push(format!("a job began out of order: {row}"));
        }
        match entry {
            None if !["start", "stop", "pause"].contains(&text(&row["kind"])) => {
                findings.push(format!("no client knows this job: {row}"))
            }
            Some(entry @ Entry { deed: Deed::Execute(token), .. })
                if printed(entry).is_some()
                    && last_heard.insert(owner, arrivals.get(token)).flatten() > arrivals.get(token) =>
            {
                findings.push(format!("a command ran out of order: {row}"));
            }
            _ => {}
        }
    }
    findings
}

/// G5. Plays the journal on a model of each sandbox's files, which every command's output must fit.
fn durability(journal: &[Value], entries: &HashMap<&str, &Entry>) -> Vec<String> {
    // By the id of a sandbox, a commit or a checkpoint.
    let (mut findings, mut model) = (Vec::new(), HashMap::<&str, Files>::new());
    let change = |files: &mut Files, from, to| {
        files.values_mut().filter(|known| **known == from).for_each(|known| *known = to)
    };
    for row in journal {
        let mut files = model.remove(text(&row["owner"])).unwrap_or_default();
        if row["what"] == "state_lost" {
            change(&mut files, Known::Written, Known::Possible);
        }
        if let Some(entry) = entries.get(text(&row["id"])).filter(|entry| entry.job["status"] == row["what"])
        {
            let (succeeded, mut is_saved) = (row["what"] == "succeeded", entry.made().is_some());
            match &entry.deed {
                Deed::Execute(token) | Deed::Write(token) if entry.job["attempts"] != 0 => {
                    let is_there = printed(entry).is_some() || (succeeded && entry.job["kind"] == "write");
                    files.insert(token.clone(), if is_there { Known::Written } else { Known::Possible });
                }
                Deed::Save | Deed::SaveThenSee(_) => is_saved = succeeded,
                Deed::Return(id) if succeeded => files = model[&**id].clone(),
                Deed::Fork(Some(id)) => {
                    is_saved = false;
                    model.extend(entry.made().map(|child| (child, model[&**id].clone())));
                }
                _ => {}
            }
            if let Some(seen) = printed(entry) {
                let missing: Vec<_> = files
                    .iter()
                    .filter(|(name, known)| **known > Known::Possible && !seen.contains(&***name))
                    .collect();
                // A writer that has outlived its Run may write at any time.
                let strange: Vec<_> =
                    seen.iter().filter(|name| !files.contains_key(**name) && !name.ends_with(LATE)).collect();
                if !missing.is_empty() || !strange.is_empty() {
                    findings.push(format!(
                        "files were lost, {missing:?}, or came from nowhere, {strange:?}: {row}"
                    ));
                }
                let is_saved = |name: &str| files.get(name) == Some(&Known::Saved);
                files = seen
                    .iter()
                    .map(|name| {
                        (name.to_string(), if is_saved(name) { Known::Saved } else { Known::Written })
                    })
                    .collect();
            }
            if is_saved {
                change(&mut files, Known::Written, Known::Saved);
                model.extend(entry.made().map(|id| (id, files.clone())));
            }
            if let Deed::SaveThenSee(token) = &entry.deed {
                files.insert(token.clone(), Known::Written);
            }
        }
        model.insert(text(&row["owner"]), files);
    }
    findings
}
