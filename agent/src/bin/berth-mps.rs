//! `berth-mps`: runs a node's MPS control daemons, in a pod that is not replaced when the agent's is.

use std::{collections::BTreeMap, fs, path::PathBuf, thread, time::Duration};

use berth_driver::gpu::{Programs, mps::Folder};
use clap::Parser;

const POLL: Duration = Duration::from_millis(250);
const BACK_OFF: Duration = Duration::from_secs(2);

/// Runs the MPS control daemons that berth-agent asks for.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The agent's.
    #[arg(long, default_value = "/var/run/berth")]
    run_dir: PathBuf,
}

fn main() {
    let Arguments { run_dir } = Arguments::parse();
    let mut threads = BTreeMap::<PathBuf, thread::JoinHandle<()>>::new();
    loop {
        threads.retain(|_, thread| !thread.is_finished());
        let folders = fs::read_dir(run_dir.join("mps")).into_iter().flatten().flatten().map(|it| Folder(it.path()));
        for folder in folders.filter(|folder| folder.wish().exists()) {
            let programs = Programs(run_dir.join("driver"));
            threads.entry(folder.0.clone()).or_insert_with(|| thread::spawn(move || supervise(&folder, &programs)));
        }
        thread::sleep(POLL);
    }
}

fn supervise(folder: &Folder, programs: &Programs) {
    println!("{}: starting", folder.0.display());
    match folder.supervise(programs) {
        Ok(()) => println!("{}: stopped", folder.0.display()),
        Err(error) => {
            eprintln!("{}: {:#}", folder.0.display(), anyhow::Error::new(error));
            thread::sleep(BACK_OFF);
        }
    }
}
