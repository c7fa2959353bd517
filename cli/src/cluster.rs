//! Which cluster a command is for, as kubectl would choose it.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig},
};

#[derive(Args, Clone)]
pub struct Cluster {
    /// [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// A context of the kubeconfig.
    #[arg(long, global = true)]
    pub context: Option<String>,
}

impl Cluster {
    pub async fn config(&self) -> Result<Config> {
        let file = match &self.kubeconfig {
            Some(path) => Kubeconfig::read_from(path).with_context(|| format!("reading {}", path.display()))?,
            None => Kubeconfig::read().context("there is no kubeconfig; give --kubeconfig")?,
        };
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        Ok(Config::from_custom_kubeconfig(file, &options).await?)
    }
}
