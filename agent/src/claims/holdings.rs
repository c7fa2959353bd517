//! Works out what a claim holds: each of its devices, with the config that applies to it.

use anyhow::{Result, anyhow, bail, ensure};
use berth_api::{
    claim::{memory_of, takes},
    gpu_config::{Config, Interval, Kind, Mps as MpsConfig, Sharing},
};
use berth_driver::gpu::TimeSlice;
use berth_layout::Part;
use k8s_openapi::api::resource::v1::DeviceRequestAllocationResult as Allocated;

use super::{Allocation, field, names};
use crate::{
    accelerator::Accelerator,
    gpus::mps,
    ledger::{Holding, Mps},
};

struct Parsed<'a> {
    index: usize,
    requests: &'a [String],
    config: Config,
}

/// `parts` has an entry for each of the allocation's devices, and so has the result. Admin access holds nothing, and
/// so changes no setting.
pub fn holdings(allocation: &Allocation, parts: &[(&Accelerator<'_>, Part)]) -> Result<Vec<Option<Holding>>> {
    let configs = parse(allocation)?;
    let mut chosen = Vec::new();
    for (device, (accelerator, part)) in allocation.devices.iter().zip(parts) {
        ensure!(configs.is_empty() || accelerator.gpu().is_some(), "a TPU takes no devices.config; remove it");
        chosen.push(choose(&configs, device, *part)?.filter(|_| takes(device)));
    }
    let mut holdings = Vec::new();
    for ((device, (accelerator, part)), config) in allocation.devices.iter().zip(parts).zip(&chosen) {
        let memory = share_of(device, accelerator, *part);
        let mut holding = Holding {
            accelerator: accelerator.id.clone(),
            part: *part,
            memory,
            time_slice: None,
            exclusive: false,
            mps: None,
        };
        match config.and_then(|it| Some((it.index, it.config.sharing.as_ref()?))) {
            Some((_, Sharing::TimeSlicing(interval))) => holding.time_slice = interval.map(time_slice),
            Some((index, Sharing::Mps(config))) => {
                let all = allocation.devices.iter().zip(parts).zip(&chosen);
                let group =
                    Vec::from_iter(all.filter(|(_, it)| it.is_some_and(|it| it.index == index)).map(|(it, _)| it));
                let limit = memory_limit(config, &group, device).map_err(|why| anyhow!("{}{why}", field(index)))?;
                // The daemon sees a card once, however many shares of it the claim has.
                let same_card = group.iter().filter(|(_, (other, _))| other.id == accelerator.id);
                let shares = same_card
                    .filter_map(|(device, (_, part))| share_of(device, accelerator, *part))
                    .reduce(u64::saturating_add);
                let (daemon, memory) = (mps::of_claim(&allocation.uid, index), limit.into_iter().chain(shares).min());
                holding.mps = Some(Mps { daemon, threads: config.threads, memory, multi_user: config.multi_user });
                holding.exclusive = *part == Part::Whole;
            }
            None => {}
        }
        holdings.push(takes(device).then_some(holding));
    }
    Ok(holdings)
}

/// Weakest first: a claim's config wins over its class's, and a later over an earlier.
fn parse(allocation: &Allocation) -> Result<Vec<Parsed<'_>>> {
    let mut all = Vec::from_iter(&allocation.configs);
    all.sort_by_key(|(_, config)| config.source == "FromClaim");
    let parsed = all.into_iter().filter_map(|(index, config)| {
        let parsed =
            Config::parse(&config.opaque.as_ref()?.parameters.0).map_err(|why| anyhow!("{}{why}", field(*index)));
        Some(parsed.map(|parsed| Parsed {
            index: *index,
            requests: config.requests.as_deref().unwrap_or_default(),
            config: parsed,
        }))
    });
    parsed.collect()
}

/// One that names no request is for every device of its kind.
fn choose<'a>(configs: &'a [Parsed<'a>], device: &Allocated, part: Part) -> Result<Option<&'a Parsed<'a>>> {
    let kind = if part.partition().is_some() { Kind::MigDeviceConfig } else { Kind::GpuConfig };
    for parsed in configs.iter().rev() {
        match (parsed.requests.iter().any(|it| names(it, &device.request)), parsed.config.kind == kind) {
            (true, false) => bail!(
                "{}kind: request {} got {}, which takes a {kind:?}",
                field(parsed.index),
                device.request,
                device.device
            ),
            (named, true) if named || parsed.requests.is_empty() => return Ok(Some(parsed)),
            _ => {}
        }
    }
    Ok(None)
}

fn share_of(device: &Allocated, accelerator: &Accelerator<'_>, part: Part) -> Option<u64> {
    match part {
        Part::Slot { of, .. } => accelerator.model.slot_memory(of),
        Part::Pool { .. } => memory_of(device).or(accelerator.model.shareable),
        Part::Whole | Part::Mig(_) => None,
    }
}

type Member<'a, 'v> = (&'a Allocated, &'a (&'a Accelerator<'v>, Part));

fn memory_limit(config: &MpsConfig, group: &[Member<'_, '_>], device: &Allocated) -> Result<Option<u64>, String> {
    let mut limit = config.memory;
    for (key, memory) in &config.device_memory {
        let by_uuid = || group.iter().find(|(_, (accelerator, part))| accelerator.uuid(*part) == Some(key));
        match key.parse().map_or_else(|_| by_uuid(), |index: usize| group.get(index)) {
            Some((meant, _)) if std::ptr::eq(*meant, device) => limit = Some(*memory),
            Some(_) => {}
            None => {
                let field = format!("sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit[{key}]");
                return Err(format!("{field}: the config has no such device; use an index below {}", group.len()));
            }
        }
    }
    Ok(limit)
}

fn time_slice(interval: Interval) -> TimeSlice {
    match interval {
        Interval::Default => TimeSlice::Default,
        Interval::Short => TimeSlice::Short,
        Interval::Medium => TimeSlice::Medium,
        Interval::Long => TimeSlice::Long,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{testing::view, view::Driver};

    fn config(source: &str, requests: &[&str], kind: &str, sharing: Value) -> Value {
        let parameters = json!({ "apiVersion": "resource.nvidia.com/v1beta1", "kind": kind, "sharing": sharing });
        json!({ "source": source, "requests": requests, "opaque": { "driver": "gpu.nvidia.com", "parameters": parameters } })
    }

    fn slicing(source: &str, requests: &[&str], interval: &str) -> Value {
        config(
            source,
            requests,
            "GpuConfig",
            json!({ "strategy": "TimeSlicing", "timeSlicingConfig": { "interval": interval } }),
        )
    }

    /// For a whole GPU, a share of a half and a whole GPU with admin access, as the requests `a/x`, `b` and `c`.
    fn held(configs: &[Value]) -> Result<Vec<Option<Holding>>> {
        let result = |request| json!({ "driver": "gpu.nvidia.com", "pool": "n", "device": "d", "request": request, "adminAccess": request == "c" });
        let status =
            json!({ "allocation": { "devices": { "results": (["a/x", "b", "c"].map(result)), "config": configs } } });
        let object = serde_json::from_value(json!({ "metadata": { "uid": "u" }, "status": status })).unwrap();
        let view = view();
        let all = view.accelerators();
        let parts = [(&all[0], Part::Whole), (&all[1], Part::Slot { index: 0, of: 2 }), (&all[2], Part::Whole)];
        holdings(&Allocation::read(object, "n/c".into(), Driver::Gpu, "n")?, &parts)
    }

    #[test]
    fn a_claims_config_wins_over_its_classs_and_a_later_over_an_earlier() {
        let slices =
            |configs: &[Value]| Vec::from_iter(held(configs).unwrap().into_iter().flatten().map(|it| it.time_slice));
        let configs = [
            slicing("FromClaim", &["a"], "Short"),
            slicing("FromClaim", &["a/x"], "Long"),
            slicing("FromClass", &[], "Medium"),
        ];
        assert_eq!(slices(&configs), [Some(TimeSlice::Long), Some(TimeSlice::Medium)]);
        assert_eq!(slices(&[config("FromClaim", &[], "MigDeviceConfig", Value::Null)]), [None, None]);
        let wrong = held(&[config("FromClaim", &["b"], "MigDeviceConfig", Value::Null)]).unwrap_err().to_string();
        assert!(
            wrong.contains("config[0].opaque.parameters: kind: request b got d, which takes a GpuConfig"),
            "{wrong}"
        );
    }

    #[test]
    fn mps_holds_a_share_to_its_memory_and_leaves_its_card_open_to_others() {
        let mps = |each: Value| {
            let limits = json!({ "defaultPinnedDeviceMemoryLimit": "60Gi", "defaultPerDevicePinnedMemoryLimit": each });
            let held =
                held(&[config("FromClaim", &[], "GpuConfig", json!({ "strategy": "MPS", "mpsConfig": limits }))])?;
            anyhow::Ok(Vec::from_iter(
                held.into_iter().flatten().map(|it| (it.mps.unwrap().memory.unwrap() >> 30, it.exclusive)),
            ))
        };
        assert_eq!(mps(json!({})).unwrap(), [(60, true), (40, false)]);
        assert_eq!(mps(json!({ "1": "2Gi", "GPU-0": "3Gi" })).unwrap(), [(3, true), (2, false)]);
        assert!(
            mps(json!({ "2": "1Gi" })).unwrap_err().to_string().contains("Limit[2]: the config has no such device")
        );
    }
}
