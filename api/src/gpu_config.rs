//! NVIDIA's `GpuConfig` and `MigDeviceConfig`: the opaque parameters of a claim or a class for `gpu.nvidia.com`.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::Deserialize;
use serde_json::Value;

use crate::{quantity, report::decode};

const API_VERSION: &str = "resource.nvidia.com/v1beta1";
const MIB: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub kind: Kind,
    pub sharing: Option<Sharing>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum Kind {
    /// For whole GPUs and shares.
    GpuConfig,
    MigDeviceConfig,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Sharing {
    TimeSlicing(Option<Interval>),
    Mps(Mps),
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum Interval {
    Default,
    Short,
    Medium,
    Long,
}

/// Memory is in bytes, for each process.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mps {
    pub threads: Option<u32>,
    pub memory: Option<u64>,
    /// By UUID, or by index among the devices that the config applies to.
    pub device_memory: BTreeMap<String, u64>,
    pub multi_user: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Written {
    api_version: String,
    kind: Kind,
    sharing: Option<WrittenSharing>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct WrittenSharing {
    strategy: Strategy,
    time_slicing_config: Option<WrittenTimeSlicing>,
    mps_config: Option<WrittenMps>,
}

#[derive(Deserialize)]
enum Strategy {
    TimeSlicing,
    #[serde(rename = "MPS")]
    Mps,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenTimeSlicing {
    interval: Option<Interval>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct WrittenMps {
    default_active_thread_percentage: Option<u32>,
    default_pinned_device_memory_limit: Option<Quantity>,
    default_per_device_pinned_memory_limit: Option<BTreeMap<String, Quantity>>,
    multi_user: Option<bool>,
}

impl Config {
    /// An error starts with the path of the field within the parameters.
    pub fn parse(parameters: &Value) -> Result<Self, String> {
        // First, or a kind that is not served would be refused for its fields.
        decode::<Option<Kind>>(&parameters["kind"]).map_err(|why| format!("kind: {why}"))?;
        let Written { api_version, kind, sharing } = decode(parameters)?;
        if api_version != API_VERSION {
            return Err(format!("apiVersion: {api_version:?} is not served; write {API_VERSION}"));
        }
        let sharing = sharing.map(|WrittenSharing { strategy, time_slicing_config, mps_config }| {
            match (strategy, time_slicing_config, mps_config) {
                (_, Some(_), _) if kind == Kind::MigDeviceConfig => {
                    Err("sharing.timeSlicingConfig: a MIG device has no time slice of its own; remove it".into())
                }
                (Strategy::Mps, Some(_), _) => Err("sharing.timeSlicingConfig: the strategy is MPS; remove one".into()),
                (Strategy::TimeSlicing, _, Some(_)) => {
                    Err("sharing.mpsConfig: the strategy is TimeSlicing; remove one".into())
                }
                (Strategy::TimeSlicing, config, None) => Ok(Sharing::TimeSlicing(config.and_then(|it| it.interval))),
                (Strategy::Mps, None, config) => {
                    mps(config.unwrap_or_default()).map(Sharing::Mps).map_err(|why| format!("sharing.mpsConfig.{why}"))
                }
            }
        });
        Ok(Self { kind, sharing: sharing.transpose()? })
    }
}

fn mps(written: WrittenMps) -> Result<Mps, String> {
    let limit = |field: &str, Quantity(text)| match quantity::bytes(&text) {
        Ok(..MIB) => Err(format!("{field}: {text} is too little; write 1Mi or more")),
        parsed => parsed.map_err(|error| format!("{field}: {text:?} {error}")),
    };
    if let Some(percent @ 101..) = written.default_active_thread_percentage {
        return Err(format!("defaultActiveThreadPercentage: {percent} is too much; write 0 to 100"));
    }
    let each = written.default_per_device_pinned_memory_limit.into_iter().flatten().map(|(device, amount)| {
        let field = format!("defaultPerDevicePinnedMemoryLimit[{device}]");
        if device.parse::<u8>().is_err() && !device.starts_with("GPU-") && !device.starts_with("MIG-") {
            return Err(format!("{field}: the key must be a device's index or UUID"));
        }
        Ok((device, limit(&field, amount)?))
    });
    let memory = written.default_pinned_device_memory_limit.map(|it| limit("defaultPinnedDeviceMemoryLimit", it));
    Ok(Mps {
        // MPS has no setting of zero.
        threads: written.default_active_thread_percentage.filter(|percent| *percent > 0),
        memory: memory.transpose()?,
        device_memory: each.collect::<Result<_, String>>()?,
        multi_user: written.multi_user.unwrap_or(false),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(kind: &str, sharing: Value) -> Result<Option<Sharing>, String> {
        Config::parse(&json!({ "apiVersion": API_VERSION, "kind": kind, "sharing": sharing })).map(|it| it.sharing)
    }

    #[test]
    fn both_strategies_are_read() {
        let long = json!({ "strategy": "TimeSlicing", "timeSlicingConfig": { "interval": "Long" } });
        assert_eq!(parse("GpuConfig", long), Ok(Some(Sharing::TimeSlicing(Some(Interval::Long)))));
        let config = json!({
            "defaultActiveThreadPercentage": 50,
            "defaultPinnedDeviceMemoryLimit": "10Gi",
            "defaultPerDevicePinnedMemoryLimit": { "0": 2_097_152 },
        });
        let device_memory = [("0".into(), 2 << 20)].into();
        let expected = Mps { threads: Some(50), memory: Some(10 << 30), device_memory, multi_user: false };
        assert_eq!(
            parse("MigDeviceConfig", json!({ "strategy": "MPS", "mpsConfig": config })),
            Ok(Some(Sharing::Mps(expected)))
        );
    }

    #[test]
    fn a_fuzzed_config_is_refused_or_has_limits_that_mps_takes() {
        let limits = json!({ "defaultActiveThreadPercentage": 50, "defaultPinnedDeviceMemoryLimit": "10Gi", "defaultPerDevicePinnedMemoryLimit": { "GPU-a": "1Gi" } });
        let samples = [
            json!({ "strategy": "MPS", "mpsConfig": limits }),
            json!({ "strategy": "TimeSlicing", "timeSlicingConfig": { "interval": "Long" } }),
        ];
        let samples = samples.map(|it| json!({ "apiVersion": API_VERSION, "kind": "GpuConfig", "sharing": it }));
        berth_fuzz::json(10_000, &samples, |parameters| {
            let Ok(config) = Config::parse(parameters) else { return false };
            if let Some(Sharing::Mps(Mps { threads, memory, device_memory, .. })) = config.sharing {
                assert!(threads.is_none_or(|it| (1..=100).contains(&it)));
                assert!(memory.iter().chain(device_memory.values()).all(|it| *it >= MIB));
            }
            true
        });
    }

    #[test]
    fn a_mistake_is_named_by_its_field() {
        let mps = |config| json!({ "strategy": "MPS", "mpsConfig": config });
        let slicing = |config| json!({ "strategy": "TimeSlicing", "timeSlicingConfig": config });
        for (kind, sharing, start) in [
            ("VfioDeviceConfig", Value::Null, "kind: unknown variant `VfioDeviceConfig`"),
            ("GpuConfig", json!({}), "sharing: missing field `strategy`"),
            (
                "GpuConfig",
                slicing(json!({ "interval": "long" })),
                "sharing.timeSlicingConfig.interval: unknown variant",
            ),
            (
                "GpuConfig",
                slicing(json!({ "intervall": "Long" })),
                "sharing.timeSlicingConfig.intervall: unknown field",
            ),
            ("MigDeviceConfig", slicing(json!({})), "sharing.timeSlicingConfig: a MIG device"),
            ("GpuConfig", json!({ "strategy": "TimeSlicing", "mpsConfig": {} }), "sharing.mpsConfig: the strategy"),
            (
                "GpuConfig",
                mps(json!({ "defaultActiveThreadPercentage": 101 })),
                "sharing.mpsConfig.defaultActiveThread",
            ),
            ("GpuConfig", mps(json!({ "defaultActiveThreadPercentage": -1 })), "sharing.mpsConfig.defaultActiveThread"),
            ("GpuConfig", mps(json!({ "defaultPinnedDeviceMemoryLimit": "1m" })), "sharing.mpsConfig.defaultPinned"),
            (
                "GpuConfig",
                mps(json!({ "defaultPerDevicePinnedMemoryLimit": { "0\nquit": "1Gi" } })),
                "sharing.mpsConfig.defaultPer",
            ),
        ] {
            let error = parse(kind, sharing).unwrap_err();
            assert!(error.starts_with(start), "{error}");
        }
        assert!(
            Config::parse(&json!({ "apiVersion": "v1", "kind": "GpuConfig" })).unwrap_err().starts_with("apiVersion")
        );
    }
}
