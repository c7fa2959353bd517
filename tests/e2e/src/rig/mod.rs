//! Drives clusters the way a user does: with `hack/cluster`, kubectl and helm.

mod audit;
mod cluster;
mod dice;
pub mod manifests;
pub mod metrics;
mod network;
mod node;
pub mod reader;
mod stage;

use std::{
    env,
    fmt::Debug,
    io::Write,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
pub use audit::Audit;
pub use cluster::{Cluster, Own, condition};
pub use dice::Dice;
pub use network::NETWORK_STATE;
use serde_json::Value;
pub use stage::{CPU_NODE, NODE_1, NODE_2, Stage};

/// One that has ended holds nothing, though it may be listed a moment longer.
pub const LIVE_PODS: &str = "pods --field-selector=status.phase!=Succeeded,status.phase!=Failed";
const USUAL_PATIENCE: u64 = 120;
/// In seconds.
static PATIENCE: AtomicU64 = AtomicU64::new(USUAL_PATIENCE);

pub struct Patient;

/// For an emulated machine, until the result is dropped.
pub fn be_patient() -> Patient {
    PATIENCE.store(5 * USUAL_PATIENCE, Ordering::Relaxed);
    Patient
}

impl Drop for Patient {
    fn drop(&mut self) {
        PATIENCE.store(USUAL_PATIENCE, Ordering::Relaxed);
    }
}

/// Where Cargo has put the programs.
pub fn built(name: &str) -> PathBuf {
    env::current_exe().unwrap().parent().unwrap().with_file_name(name)
}

/// A path in the repository.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// Tests kill what others depend on, and a small machine has room for one at a time.
pub fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What a program printed, or else how it failed.
pub fn run(command: &mut Command, input: &str) -> Result<String> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    child.stdin.take().unwrap().write_all(input.as_bytes())?;
    let output = child.wait_with_output()?;
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    ensure!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    Ok(stdout.trim().into())
}

/// A process that ends with its owner.
pub struct Background(pub Child);

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Looks until `accept` is content, and returns what was seen.
#[track_caller]
pub fn until<T: Debug>(look: impl Fn() -> T, accept: impl Fn(&T) -> bool) -> T {
    let deadline = Instant::now() + Duration::from_secs(PATIENCE.load(Ordering::Relaxed));
    loop {
        let (start, seen) = (Instant::now(), look());
        if accept(&seen) {
            return seen;
        }
        assert!(Instant::now() < deadline, "gave up waiting; last seen: {seen:#?}");
        // A look that is dear is taken less often, so that what is waited for has the machine.
        sleep((3 * start.elapsed()).clamp(Duration::from_millis(100), Duration::from_millis(600)));
    }
}

#[track_caller]
pub fn becomes<T: Debug + PartialEq<U>, U>(look: impl Fn() -> T, expected: U) {
    until(look, |seen| *seen == expected);
}

#[track_caller]
pub fn comes_to_say(look: impl Fn() -> String, words: &str) {
    until(look, |seen| seen.contains(words));
}

#[track_caller]
pub fn assert_refused(result: Result<String>, words: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
}

/// Spaces in a row count as one.
#[track_caller]
pub fn assert_says(text: &str, all: &[&str]) {
    let plain = Vec::from_iter(text.split(' ').filter(|it| !it.is_empty())).join(" ");
    all.iter().for_each(|words| assert!(plain.contains(words), "{words:?} is not in:\n{text}"));
}

/// The elements of a JSON list, of which an absent one has none.
pub fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}
