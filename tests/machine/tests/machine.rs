//! The driver crate against mock machines, with no root and no cluster.
#![cfg(test)]

use std::{fs, path::Path, process::Command};

use berth_driver::{gpu, pci::Sysfs};
use berth_machine::{Binaries, Machine, profile::Profile};
use nvml_wrapper::{Nvml, error::NvmlError};
use tempfile::TempDir;

fn machine(profile: &str) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    let binaries = Binaries {
        nvml: std::env::current_exe().unwrap().with_file_name("libberth_mock_nvml.so"),
        nvidia_smi: env!("CARGO_BIN_EXE_mock-nvidia-smi").into(),
    };
    Machine { root: root.path().into(), number: 1, profile: Profile::load(profile).unwrap().1 }
        .create(&binaries)
        .unwrap();
    root
}

fn load(root: &TempDir) -> Result<gpu::Driver, gpu::Error> {
    gpu::Driver::load(root.path(), &["/absent".into(), "/driver".into()])
}

fn fault(root: &TempDir, fault: &str) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_berth-machine"));
    assert!(command.arg("--root").arg(root.path()).arg("fault").args(fault.split(' ')).status().unwrap().success());
}

#[test]
fn nvml_and_sysfs_agree_on_every_profile() {
    for (profile, count, product) in [
        ("a3-high", 8, "H100"),
        ("a3-mega", 8, "H100"),
        ("a3-ultra", 8, "H200"),
        ("a4", 8, "B200"),
        ("a4x", 4, "GB200"),
        ("a100", 8, "A100"),
        ("t4", 4, "T4"),
    ] {
        let root = machine(profile);
        let gpus = load(&root).unwrap().survey().unwrap().gpus;
        let functions = Sysfs(root.path().join("sys")).functions().unwrap();
        let in_sysfs: Vec<_> = functions.iter().filter(|f| f.is_gpu()).map(|f| f.address).collect();
        assert_eq!(gpus.iter().map(|gpu| gpu.address).collect::<Vec<_>>(), in_sysfs, "{profile}");
        assert!(gpus.len() == count && gpus[0].product.contains(product), "{profile}: {gpus:?}");
        assert_eq!(gpus[0].mig_enabled, (profile != "t4").then_some(false), "{profile}");
        let clique = (profile == "a4x").then_some("00000000-0000-0000-0000-000000000001.32766");
        assert_eq!(gpus[0].clique.as_deref(), clique, "{profile}");
    }
    for profile in ["cpu", "tpu-v6e"] {
        assert!(matches!(load(&machine(profile)), Err(gpu::Error::NoDriver(_))), "{profile}");
    }
}

#[test]
fn a_lost_gpu_leaves_the_others_and_can_return() {
    let root = machine("a3-ultra");
    let driver = load(&root).unwrap();
    fault(&root, "lose 3");
    let survey = driver.survey().unwrap();
    assert_eq!(survey.gpus.iter().map(|gpu| gpu.minor).collect::<Vec<_>>(), [0, 1, 2, 4, 5, 6, 7]);
    assert!(matches!(survey.failed[..], [(3, gpu::Error::Query(_, NvmlError::GpuLost))]));
    fault(&root, "clear");
    assert_eq!(driver.survey().unwrap().gpus.len(), 8);
}

#[test]
fn a_gpu_that_cannot_report_its_memory_is_kept() {
    let root = machine("t4");
    fault(&root, "fail nvmlDeviceGetMemoryInfo_v2 3");
    let gpus = load(&root).unwrap().survey().unwrap().gpus;
    assert_eq!(gpus.iter().map(|gpu| gpu.memory).collect::<Vec<_>>(), [None; 4]);
}

#[test]
fn an_unloaded_module_is_told_from_a_missing_library() {
    let root = machine("t4");
    fault(&root, "unload");
    assert!(matches!(load(&root), Err(gpu::Error::Start(_, NvmlError::DriverNotLoaded))));
}

#[test]
fn a_hung_call_returns_once_the_fault_is_cleared() {
    let root = machine("t4");
    let nvml =
        Nvml::builder().lib_path(root.path().join("driver/usr/lib64/libnvidia-ml.so.1").as_os_str()).init().unwrap();
    fault(&root, "hang nvmlDeviceGetCount_v2");
    std::thread::scope(|scope| {
        let count = scope.spawn(|| nvml.device_count().unwrap());
        // What the call returns shows that it did not read the machine before this.
        fault(&root, "lose 0");
        assert!(!count.is_finished());
        fs::remove_file(root.path().join("driver/dev/nvidia3")).unwrap();
        fault(&root, "clear");
        assert_eq!(count.join().unwrap(), 3);
    });
}

fn load_edited(edit: impl FnOnce(String) -> String) -> anyhow::Result<Profile> {
    let text = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../profiles/a3-ultra.yaml")).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, edit(text)).unwrap();
    Ok(Profile::load(file.path().to_str().unwrap())?.1)
}

#[test]
fn a_profile_saved_on_windows_reads_the_same() {
    let clean = serde_json::to_value(load_edited(|text| text).unwrap()).unwrap();
    let saved = load_edited(|text| format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    assert_eq!(serde_json::to_value(saved).unwrap(), clean);
}

#[test]
fn a_bad_profile_is_refused_with_the_field_named() {
    for (from, to, expected) in [
        ("cpus:", "cpu:", "unknown field `cpu`"),
        ("pci0000:8c/", "../../", "is no device path"),
        ("0000:90:00.0", "0000:8f:00.0", "two devices are at 0000:8f:00.0"),
        ("gpu1rdma0", "\"a up\"", "NIC name \"a up\""),
        ("model: gvnic", "model: other", "add its model \"other\" to nicModels"),
        ("570.172.08", "../x", "driver.version"),
    ] {
        let error = format!("{:#}", load_edited(|text| text.replace(from, to)).err().unwrap());
        assert!(error.contains(expected), "{error}");
    }
}
