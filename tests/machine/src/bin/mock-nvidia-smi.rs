//! Stands in for `nvidia-smi -L`. Like the real one, it has the dynamic linker find `libnvidia-ml.so.1`.

use anyhow::{Context, Result};
use nvml_wrapper::Nvml;

fn main() -> Result<()> {
    let nvml = Nvml::init().context("cannot load libnvidia-ml.so.1 and initialise it")?;
    for index in 0..nvml.device_count()? {
        let device = nvml.device_by_index(index).with_context(|| format!("GPU {index}"))?;
        println!("GPU {index}: {} (UUID: {})", device.name()?, device.uuid()?);
    }
    Ok(())
}
