//! Random histories, against a model in memory.

use std::collections::BTreeMap;

use berm_harness::{Environment, Setup, column, in_parallel, text};
use rand::rngs::StdRng;
use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;

type Files = BTreeMap<String, String>;

struct Modelled {
    real: Environment,
    files: Files,
    checkpoints: Vec<(String, Files)>,
    revision: i64,
}

impl Modelled {
    fn new(real: Environment, files: Files) -> Self {
        Self { real, files, checkpoints: Vec::new(), revision: 0 }
    }

    fn check(&self, story: &[String]) {
        let names = column(&self.real.get("/files?limit=100").data(200), "path");
        let read = |name: String| {
            (text(&self.real.get(&format!("/files/{name}")).data(200)["content"]).to_owned(), name)
        };
        assert_eq!(
            names.into_iter().map(read).map(|(content, name)| (name, content)).collect::<Files>(),
            self.files,
            "{story:#?}"
        );
        assert_eq!(self.real.read()["platform"]["workspaceRevision"], self.revision, "{story:#?}");
    }

    /// Returns the child, after a fork.
    fn step(&mut self, random: &mut StdRng, choice: u32) -> Option<Self> {
        let (name, content) = (
            format!("d{}/f{}", random.random_range(0..2), random.random_range(0..4)),
            random.random::<u32>().to_string(),
        );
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
                self.real.request("DELETE", &format!("/files/{name}")).send().expect(if existed {
                    200
                } else {
                    404
                });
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
                return Some(Self::new(
                    self.real.fork_with(json!({ "name": "x", "snapshotId": snapshot })),
                    files,
                ));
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
        let (mut random, mut story) = (StdRng::seed_from_u64(seed as u64), Vec::new());
        let mut all = vec![Modelled::new(berm.environment(), Files::new())];
        all[0].check(&story);
        for _ in 0..100 {
            let (index, choice) = (random.random_range(0..all.len()), random.random_range(0..15));
            story.push(format!("step {choice} on {index}"));
            match choice {
                13 => all[index].check(&story),
                14 if all.len() > 2 => drop(all.remove(index).real.request("DELETE", "").send().expect(200)),
                _ => {
                    let child = all[index].step(&mut random, choice);
                    all.extend(child);
                }
            }
        }
        all.iter().for_each(|environment| environment.check(&story));
    });
}
