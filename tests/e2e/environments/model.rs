//! Random histories, against a model in memory.

use std::collections::BTreeMap;

use berm_harness::{Environment, Setup, column, in_parallel, text};
use rand::rngs::StdRng;
use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;

type Files = BTreeMap<String, String>;

/// A real Environment, with the state that the model expects of the Environment.
struct Modelled {
    real: Environment,
    files: Files,
    /// Each checkpoint's snapshot id and files.
    checkpoints: Vec<(String, Files)>,
    revision: i64,
}

impl Modelled {
    fn new(real: Environment, files: Files) -> Self {
        Self { real, files, checkpoints: Vec::new(), revision: 0 }
    }

    fn check(&self, story: &[String]) {
        let names = column(&self.real.get("/files?limit=100").data(200), "path");
        let mut real_files = Files::new();
        for name in names {
            let file = self.real.get(&format!("/files/{name}")).data(200);
            real_files.insert(name, text(&file["content"]).to_owned());
        }
        assert_eq!(real_files, self.files, "{story:#?}");
        assert_eq!(self.real.read()["platform"]["workspaceRevision"], self.revision, "{story:#?}");
    }

    /// Applies the operation that `choice` selects to the Environment and the model. A fork returns the child.
    fn step(&mut self, random: &mut StdRng, choice: u32) -> Option<Self> {
        let name = format!("d{}/f{}", random.random_range(0..2), random.random_range(0..4));
        let content = random.random::<u32>().to_string();
        let earlier = self.checkpoints.iter().choose(random).cloned();
        match (choice, earlier) {
            (0..3, _) => {
                self.real
                    .request("PUT", &format!("/files/{name}"))
                    .json(&json!({ "content": content }))
                    .send()
                    .expect(200);
                self.files.insert(name, content);
            }
            (3, _) => {
                let existed = self.files.remove(&name).is_some();
                let status = if existed { 200 } else { 404 };
                self.real.request("DELETE", &format!("/files/{name}")).send().expect(status);
                // A failed delete makes no revision, so cancel the increment below.
                self.revision -= i64::from(!existed);
            }
            (4..7, _) => {
                let run = self.real.run(&format!("mkdir -p d0 d1; printf {content} >>{name}"));
                let change = if self.files.contains_key(&name) { "modified" } else { "added" };
                assert_eq!(run["diff"]["files"], json!([{ "path": name, "change": change }]));
                self.files.entry(name).or_default().push_str(&content);
                self.checkpoints.push((text(&run["checkpoint"]["snapshotId"]).into(), self.files.clone()));
            }
            (7..9, Some((snapshot, files))) => {
                self.real
                    .post("/rollbacks", json!({ "snapshotId": snapshot, "expectedRevision": self.revision }))
                    .send()
                    .expect(200);
                self.files = files;
            }
            (9, Some((snapshot, files))) => {
                let child = self.real.fork_with(json!({ "name": "x", "snapshotId": snapshot }));
                return Some(Self::new(child, files));
            }
            (10, _) => return Some(Self::new(self.real.fork(), self.files.clone())),
            (11, _) => {
                self.real.stop();
                return None;
            }
            _ => {
                let checkpoint = self.real.post("/checkpoints", json!({})).send().data(201);
                self.checkpoints.push((text(&checkpoint["id"]).into(), self.files.clone()));
                return None;
            }
        }
        self.revision += 1;
        None
    }
}

#[test]
fn every_environment_holds_exactly_the_files_of_its_model() {
    let berm = Setup::containers().workers(2).start();
    in_parallel(2, |seed| {
        let mut random = StdRng::seed_from_u64(seed as u64);
        let mut story = Vec::new();
        let mut all = vec![Modelled::new(berm.environment(), Files::new())];
        all[0].check(&story);
        for _ in 0..100 {
            let index = random.random_range(0..all.len());
            let choice = random.random_range(0..15);
            story.push(format!("step {choice} on {index}"));
            match choice {
                13 => all[index].check(&story),
                14 if all.len() > 2 => {
                    let removed = all.remove(index);
                    removed.real.request("DELETE", "").send().expect(200);
                }
                _ => {
                    let child = all[index].step(&mut random, choice);
                    all.extend(child);
                }
            }
        }
        for environment in &all {
            environment.check(&story);
        }
    });
}
