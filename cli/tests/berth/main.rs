//! The built `berth`, on files.
#![cfg(test)]

mod input;
mod pack;
mod replay;

use std::{fs, process::Command};

use serde_json::Value;
use tempfile::TempDir;

/// It starts with the sample in it.
struct Folder(TempDir);

#[derive(Debug)]
struct Ran {
    code: Option<i32>,
    out: String,
    errors: String,
}

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        folder.text("sample .");
        folder
    }

    fn put(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        fs::write(self.0.path().join(name), content).unwrap();
        self
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_berth"));
        command.arg("simulate").args(line.split(' ')).current_dir(&self.0);
        command
    }

    fn run(&self, line: &str) -> Ran {
        let output = self.command(line).output().unwrap();
        let [out, errors] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        Ran { code: output.status.code(), out, errors }
    }

    #[track_caller]
    fn text(&self, line: &str) -> String {
        let ran = self.run(line);
        assert!(ran.code == Some(0) && ran.errors.is_empty(), "{ran:?}");
        ran.out
    }

    #[track_caller]
    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{line} -o json"))).unwrap()
    }

    #[track_caller]
    fn refuses(&self, line: &str, words: &str) {
        let ran = self.run(line);
        assert!(ran.code == Some(1) && ran.errors.contains(words), "{ran:?}");
    }
}

const PACK: &str = "pack --nodes nodes.csv --pods pods.csv";
const REPLAY: &str = "replay --queues queues.yaml --nodes nodes.csv --jobs jobs.csv";
