//! For `LD_PRELOAD`: kills a program at its Nth step from now, where N is in the file that `$TRIPWIRE` names. With
//! `pause` after the number, it stops the program instead.
//!
//! A step is an `fsync`, or a message to what `$TRIPWIRE_SENDS` names: `netlink` or `nri`. The agent syncs just before and
//! just after it replaces a file, and the mock NVML just after it changes a GPU. So counting up from 1 stops the agent
//! between every two steps that outlast it.

use std::{
    env,
    ffi::{c_int, c_void},
    fs, ptr,
    sync::Mutex,
};

use nix::{
    libc,
    sys::{
        signal::{Signal, raise},
        socket::{NetlinkAddr, UnixAddr, getpeername, getsockname},
    },
};

/// Syncs nothing, since the machine stays up.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
extern "C" fn fsync(_: c_int) -> c_int {
    step();
    0
}

#[allow(unsafe_code)]
#[unsafe(no_mangle)]
unsafe extern "C" fn send(socket: c_int, bytes: *const c_void, size: usize, flags: c_int) -> isize {
    let is_step = match env::var("TRIPWIRE_SENDS").as_deref() {
        Ok("netlink") => getsockname::<NetlinkAddr>(socket).is_ok(),
        Ok("nri") => {
            getpeername::<UnixAddr>(socket).is_ok_and(|it| it.path().is_some_and(|it| it.ends_with("nri.sock")))
        }
        _ => false,
    };
    if is_step {
        step();
    }
    // SAFETY: with no address, this is `send`, and the arguments are its caller's.
    unsafe { libc::sendto(socket, bytes, size, flags, ptr::null(), 0) }
}

fn step() {
    static COUNTING: Mutex<()> = Mutex::new(());
    let (_counting, file) = (COUNTING.lock(), env::var_os("TRIPWIRE").unwrap_or_default());
    let text = fs::read_to_string(&file).unwrap_or_default();
    let (left, action) = text.trim().split_once(' ').unwrap_or((text.trim(), ""));
    let signal = if action == "pause" { Signal::SIGSTOP } else { Signal::SIGKILL };
    let _ = match left.parse::<u32>() {
        Ok(..=1) => fs::remove_file(&file).and_then(|()| Ok(raise(signal)?)),
        Ok(left) => fs::write(&file, format!("{} {action}", left - 1)),
        Err(_) => Ok(()),
    };
}
