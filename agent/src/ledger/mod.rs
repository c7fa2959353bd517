//! The ledger: who holds each device. It is the last word, whatever the scheduler or the kubelet believe.
//!
//! A change is on disk before it is visible, and so before any hardware is touched or any caller is answered.

mod records;

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
pub use records::*;
use serde::{Deserialize, Serialize};

use crate::files;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<R> {
    version: u32,
    records: R,
}

pub struct Ledger {
    path: PathBuf,
    records: Records,
    /// Keeps a second agent out.
    _lock: File,
}

impl Ledger {
    /// A ledger that cannot be read is an error, and is left as it is: an empty one would give out devices in use.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join("ledger.json");
        let lock = fs::create_dir_all(folder).and_then(|()| File::create(folder.join("lock")));
        let lock = lock.with_context(|| format!("opening {}", folder.display()))?;
        lock.try_lock().with_context(|| format!("another agent is using {}", folder.display()))?;
        let records = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Records::default(),
            content => content.map_err(Into::into).and_then(|content| decode(&content)).with_context(|| {
                format!("cannot read {}; to start afresh, drain the node and move the file away", path.display())
            })?,
        };
        Ok(Self { path, records, _lock: lock })
    }

    pub fn records(&self) -> &Records {
        &self.records
    }

    /// If the change or the write fails, nothing has changed.
    pub fn update<T>(&mut self, change: impl FnOnce(&mut Records) -> Result<T>) -> Result<T> {
        let mut records = self.records.clone();
        let result = change(&mut records)?;
        if records != self.records {
            files::replace(&self.path, &serde_json::to_vec(&Stored { version: VERSION, records: &records })?, 0o600)?;
            self.records = records;
        }
        Ok(result)
    }
}

fn decode(content: &[u8]) -> Result<Records> {
    let Stored { version, records } = serde_json::from_slice::<Stored<serde_json::Value>>(content)?;
    ensure!(version == VERSION, "it has version {version}, and this agent reads only {VERSION}; run the newer agent");
    Ok(serde_json::from_value(records)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{LEDGER_V1, records};

    #[test]
    fn version_1_opens_whole() {
        let again =
            serde_json::to_value(Stored { version: 1, records: decode(LEDGER_V1.as_bytes()).unwrap() }).unwrap();
        assert_eq!(again, serde_json::from_str::<serde_json::Value>(LEDGER_V1).unwrap());
    }

    #[test]
    fn what_was_written_is_there_for_the_next_agent_and_a_failed_change_is_not() {
        let folder = tempfile::tempdir().unwrap();
        let mut ledger = Ledger::open(folder.path()).unwrap();
        ledger.update(|all| Ok(std::mem::replace(all, records()))).unwrap();
        let failing = |all: &mut Records| -> Result<()> {
            all.gpu_claims.clear();
            anyhow::bail!("no")
        };
        assert!(ledger.update(failing).is_err() && *ledger.records() == records());
        assert!(Ledger::open(folder.path()).err().unwrap().to_string().starts_with("another agent"));
        drop(ledger);
        assert_eq!(*Ledger::open(folder.path()).unwrap().records(), records());
    }

    #[test]
    fn a_damaged_or_newer_ledger_is_refused_and_kept() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("ledger.json");
        for content in ["", &LEDGER_V1[..100], r#"{"version":1,"records":{}}"#, &LEDGER_V1.replacen(": 1,", ": 2,", 1)]
        {
            fs::write(&path, content).unwrap();
            assert!(Ledger::open(folder.path()).err().unwrap().to_string().contains("drain the node"));
            assert_eq!(fs::read_to_string(&path).unwrap(), content);
        }
    }
}
