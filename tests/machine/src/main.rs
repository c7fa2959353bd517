use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use berth_machine::{Binaries, Machine, links, profile::Profile};
use berth_mock_nvml::state::{CallFault, Faults, State};
use clap::{Parser, Subcommand};

/// Makes a mock accelerator machine in a folder, and breaks it on request.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The machine's folder.
    #[arg(long, env = "BERTH_MACHINE")]
    root: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Writes the sysfs tree and the driver root.
    Create {
        /// A built-in profile's name, or a file.
        profile: String,
        /// Tells machines on one network apart.
        #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..255))]
        number: u8,
    },
    /// Prints the node labels that the machine's cloud would set, as KEY=VALUE lines.
    Labels,
    /// Adds the NICs' links to this network namespace.
    Plug {
        /// The network namespace that takes their far ends.
        switch: PathBuf,
    },
    /// Keeps the plugged links behaving like PCI devices, until it is killed.
    Keep { switch: PathBuf },
    /// Changes how the mock NVML answers, in running programs too.
    #[command(subcommand)]
    Fault(Fault),
}

#[derive(Subcommand)]
enum Fault {
    /// The GPU at /dev/nvidiaMINOR falls off the bus.
    Lose { minor: u32 },
    /// An exported function, such as nvmlDeviceGetUUID, returns this code.
    Fail { function: String, code: u32 },
    /// An exported function blocks.
    Hang { function: String },
    /// The kernel module is not loaded.
    Unload,
    /// All is well again.
    Clear,
}

fn main() -> Result<()> {
    let Arguments { root, command } = Arguments::parse();
    match command {
        Command::Create { profile, number } => {
            let (_, profile) = Profile::load(&profile)?;
            let empty = root.read_dir().map_or(true, |mut entries| entries.next().is_none());
            ensure!(empty, "{} is not empty; give --root a new folder", root.display());
            Machine { root, number, profile }.create(&Binaries::beside_this_program()?)
        }
        Command::Labels => {
            Machine::open(&root)?.profile.labels.iter().for_each(|(key, value)| println!("{key}={value}"));
            Ok(())
        }
        Command::Plug { switch } => links::create(&Machine::open(&root)?, &switch),
        Command::Keep { switch } => links::keep(&Machine::open(&root)?, &switch),
        Command::Fault(fault) => {
            let path = State::find(&root.join("driver")).with_context(|| format!("{} has no GPUs", root.display()))?;
            if let Fault::Lose { minor } = fault {
                ensure!(State::read(&path)?.gpus.iter().any(|gpu| gpu.minor == minor), "no GPU has minor {minor}");
            }
            Ok(State::update(&path, |state| inject(&mut state.faults, fault))?)
        }
    }
}

fn inject(faults: &mut Faults, fault: Fault) {
    match fault {
        Fault::Lose { minor } => faults.lost.push(minor),
        Fault::Fail { function, code } => faults.calls.extend([(function, CallFault::Fail(code))]),
        Fault::Hang { function } => faults.calls.extend([(function, CallFault::Hang)]),
        Fault::Unload => faults.unloaded = true,
        Fault::Clear => *faults = Faults::default(),
    }
}
