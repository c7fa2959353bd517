//! For `LD_PRELOAD`: kills a program at its Nth `fsync` from now, where N is in the file that `$TRIPWIRE` names.
//!
//! The agent syncs just before and just after it replaces a file, and the mock NVML just after it changes a GPU. So
//! counting up from 1 stops the agent between every two steps that outlast it.

use std::{env, ffi::c_int, fs, sync::Mutex};

use nix::sys::signal::{Signal, raise};

/// Syncs nothing, since the machine stays up.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
extern "C" fn fsync(_: c_int) -> c_int {
    static COUNTING: Mutex<()> = Mutex::new(());
    let (_counting, file) = (COUNTING.lock(), env::var_os("TRIPWIRE").unwrap_or_default());
    let _ = match fs::read_to_string(&file).ok().and_then(|left| left.trim().parse::<u32>().ok()) {
        Some(..=1) => fs::remove_file(&file).and_then(|()| Ok(raise(Signal::SIGKILL)?)),
        Some(left) => fs::write(&file, (left - 1).to_string()),
        None => Ok(()),
    };
    0
}
