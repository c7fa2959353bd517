//! What every call goes through: finding the machine, applying its faults, and writing results to C.

use std::{
    ffi::{CStr, OsStr, c_char, c_uint, c_void},
    mem::MaybeUninit,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use nix::libc;
pub use nvml_wrapper_sys::bindings::{
    nvmlReturn_enum_NVML_ERROR_ARGUMENT_VERSION_MISMATCH as VERSION_MISMATCH,
    nvmlReturn_enum_NVML_ERROR_DRIVER_NOT_LOADED as DRIVER_NOT_LOADED,
    nvmlReturn_enum_NVML_ERROR_GPU_IS_LOST as GPU_IS_LOST,
    nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_SIZE as INSUFFICIENT_SIZE,
    nvmlReturn_enum_NVML_ERROR_INVALID_ARGUMENT as INVALID_ARGUMENT,
    nvmlReturn_enum_NVML_ERROR_LIBRARY_NOT_FOUND as LIBRARY_NOT_FOUND,
    nvmlReturn_enum_NVML_ERROR_NOT_FOUND as NOT_FOUND, nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED as NOT_SUPPORTED,
    nvmlReturn_enum_NVML_ERROR_UNINITIALIZED as UNINITIALIZED, nvmlReturn_enum_NVML_SUCCESS as SUCCESS,
    nvmlReturn_t as Code,
};

use crate::state::{CallFault, State};

pub type Outcome<T = ()> = Result<T, Code>;

pub static INITIALISED: AtomicU32 = AtomicU32::new(0);

/// Defines exported functions whose bodies see the machine's state, once NVML is initialised.
macro_rules! export {
    ($(fn $name:ident($state:pat $(, $argument:ident: $type:ty)*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> Code {
            let body = |$state: &State| -> Outcome { $body };
            initialised().and_then(|()| body(&enter(stringify!($name))?)).err().unwrap_or(SUCCESS)
        }
    )*};
}
pub(crate) use export;

pub fn initialised() -> Outcome {
    if INITIALISED.load(Ordering::SeqCst) > 0 { Ok(()) } else { Err(UNINITIALIZED) }
}

/// The machine as this process sees it, unless `function` is set to fail.
pub fn enter(function: &str) -> Outcome<State> {
    let (root, path) = locate().ok_or(DRIVER_NOT_LOADED)?;
    loop {
        let mut state = State::read(&path).ok().filter(|state| !state.faults.unloaded).ok_or(DRIVER_NOT_LOADED)?;
        match state.faults.calls.get(function) {
            Some(CallFault::Fail(code)) => return Err(*code),
            Some(CallFault::Hang) => std::thread::sleep(Duration::from_millis(50)),
            None => {
                state.gpus.retain(|gpu| root.join(format!("dev/nvidia{}", gpu.minor)).exists());
                return Ok(state);
            }
        }
    }
}

/// The driver root that this copy of the library lies in, and its state file.
fn locate() -> Option<(PathBuf, PathBuf)> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: when dladdr succeeds it has filled `info`, whose file name lives as long as this library is loaded.
    let library = unsafe {
        let found = libc::dladdr(locate as *const c_void, info.as_mut_ptr()) != 0;
        CStr::from_ptr(found.then(|| info.assume_init().dli_fname)?)
    };
    let root = Path::new(OsStr::from_bytes(library.to_bytes()))
        .ancestors()
        .find(|root| root.join("dev/nvidiactl").exists())?;
    Some((root.into(), State::find(root)?))
}

/// A pointer through which a C caller takes a result. Only the caller can make one, under NVML's contract.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn put(&self, value: T) -> Outcome {
        let target = std::ptr::NonNull::new(self.0).ok_or(INVALID_ARGUMENT)?;
        // SAFETY: a pointer that is not null is valid for writing a `T`.
        unsafe { target.write(value) };
        Ok(())
    }

    /// Checks the size and version with which the caller has begun a versioned struct.
    pub fn version(&self, version: usize) -> Outcome<c_uint> {
        // SAFETY: every versioned struct, of any version, starts with an unsigned integer that the caller sets.
        let given = *unsafe { self.0.cast::<c_uint>().as_ref() }.ok_or(INVALID_ARGUMENT)?;
        if given as usize == size_of::<T>() | version << 24 { Ok(given) } else { Err(VERSION_MISMATCH) }
    }
}

impl Out<c_char> {
    pub fn put_text(&self, text: &str, capacity: c_uint) -> Outcome {
        if self.0.is_null() {
            return Err(INVALID_ARGUMENT);
        }
        // SAFETY: the caller's buffer holds `capacity` characters.
        fill(unsafe { std::slice::from_raw_parts_mut(self.0, capacity as usize) }, text)
    }
}

/// A C string that the caller passes in.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn get(&self) -> Outcome<&str> {
        if self.0.is_null() {
            return Err(INVALID_ARGUMENT);
        }
        // SAFETY: a pointer that is not null leads to a terminated string, which outlives the call.
        unsafe { CStr::from_ptr(self.0) }.to_str().map_err(|_| INVALID_ARGUMENT)
    }
}

pub fn fill(buffer: &mut [c_char], text: &str) -> Outcome {
    let target = buffer.get_mut(..=text.len()).ok_or(INSUFFICIENT_SIZE)?;
    for (to, byte) in target.iter_mut().zip(text.bytes().chain([0])) {
        *to = c_char::from_ne_bytes([byte]);
    }
    Ok(())
}
