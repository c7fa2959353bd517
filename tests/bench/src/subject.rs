//! A program that is measured from outside.

use std::{
    fs::{self, File},
    path::Path,
    process::{Child, Command},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use nix::{
    sys::signal::{Signal, kill},
    time::clock_getcpuclockid,
    unistd::Pid,
};

pub struct Subject(Child);

impl Drop for Subject {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Subject {
    pub fn start(command: &[String], log: &Path) -> Result<Self> {
        let log = File::create(log)?;
        let child = Command::new(&command[0]).args(&command[1..]).stdout(log.try_clone()?).stderr(log).spawn();
        Ok(Self(child.with_context(|| format!("starting {}", command[0]))?))
    }

    pub fn ensure_running(&mut self) -> Result<()> {
        self.0.try_wait()?.map_or(Ok(()), |status| bail!("it has ended, with {status}"))
    }

    fn pid(&self) -> Result<Pid> {
        Ok(Pid::from_raw(self.0.id().try_into()?))
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(self.pid()?, signal)?)
    }

    pub fn cpu_time(&self) -> Result<Duration> {
        Ok(clock_getcpuclockid(self.pid()?)?.now()?.into())
    }

    /// `VmRSS` is what is resident now, and `VmHWM` the most that was.
    pub fn mebibytes(&self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let kib = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1));
        Ok(kib.context("it has exited")?.parse::<f64>()? / 1024.0)
    }
}

pub fn last_words(log: &Path) -> String {
    let log = fs::read_to_string(log).unwrap_or_default();
    let lines = Vec::from_iter(log.lines());
    lines[lines.len().saturating_sub(30)..].join("\n")
}
