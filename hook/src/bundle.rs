//! The container that the runtime is about to start.

use std::{collections::BTreeMap, fs, io, path::PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;

pub struct Bundle {
    pub root: PathBuf,
    pub annotations: BTreeMap<String, String>,
}

impl Bundle {
    /// The runtime sends the container's state on standard input.
    pub fn read() -> Result<Self> {
        #[derive(Deserialize)]
        struct State {
            bundle: PathBuf,
        }
        #[derive(Deserialize)]
        struct Config {
            root: Root,
            #[serde(default)]
            annotations: BTreeMap<String, String>,
        }
        #[derive(Deserialize)]
        struct Root {
            path: PathBuf,
        }
        let state: State = serde_json::from_reader(io::stdin().lock()).context("reading the container's state")?;
        let path = state.bundle.join("config.json");
        let config = fs::read(&path).with_context(|| format!("reading {}", path.display()))?;
        let config: Config = serde_json::from_slice(&config).with_context(|| format!("reading {}", path.display()))?;
        Ok(Self { root: state.bundle.join(config.root.path), annotations: config.annotations })
    }
}
