use serde_json::{Value, json};

use super::{Facts, Report, Verdict, facts::Program};
use crate::{output::drawn, testing::*};

fn program(name: &str, container: &str, image: &str) -> Program {
    let containers = vec![(container.into(), image.into())];
    Program {
        kind: "daemonset",
        namespace: "gpu".into(),
        name: name.into(),
        containers,
        wanted: 2,
        ready: 2,
        ..Program::default()
    }
}

fn sound(more: impl IntoIterator<Item = Value>) -> Facts {
    let own = |it: &str| Program { component: Some(it.into()), ..program(it, it, "example.com/berth:1") };
    let objects = cluster(more);
    Facts {
        version: "v1.37.0-gke.1".into(),
        has_dra: true,
        gates: Ok([].into()),
        programs: Ok(vec![own("agent"), own("controller")]),
        leader: Ok(Some(("one".into(), 3))),
        webhooks: Ok(vec!["berth-webhook".into()]),
        probe: Ok(Ok(true)),
        unavailable: Ok(Vec::new()),
        has_queues: true,
        nodes: Ok(berth_overview::nodes(&objects)),
        objects,
    }
}

fn checks(facts: &Facts, verdict: Verdict) -> Vec<&'static str> {
    Report::of(facts).items.iter().filter(|it| it.finding.verdict == verdict).map(|it| it.check).collect()
}

#[test]
fn each_fault_has_its_fix() {
    assert_eq!(checks(&sound([]), Verdict::Ok).len(), Report::of(&sound([])).items.len());
    let runtime =
        |name, reason| with_trouble(node(name, "NVIDIA H200", 1), "AcceleratorRuntimeUnready", reason, reason);
    let mut old = node("old", "NVIDIA H200", 1);
    old["status"]["nodeInfo"] =
        json!({ "kubeletVersion": "v1.33.4", "containerRuntimeVersion": "containerd://1.6.20" });
    let mut missed = node("missed", "", 0);
    missed["metadata"]["labels"]["nvidia.com/gpu.present"] = json!("true");
    let bare =
        with_trouble(node("bare", "", 0), "AcceleratorUnhealthy", "DeviceFailed", "NVIDIA's driver is not loaded");
    let mut facts = sound([
        ailing("h200-2"),
        runtime("a", "CdiDisabled"),
        runtime("b", "CdiDisabled"),
        runtime("c", "NriUnavailable"),
        old,
        missed,
        bare,
    ]);
    (facts.version, facts.leader) = ("v1.34.2".into(), Ok(Some(("one".into(), 600))));
    facts.gates = Ok([("DRADeviceTaints", true), ("DRAExtendedResource", true), ("DRAConsumableCapacity", true)]
        .map(|it| (it.0.into(), it.1))
        .into());
    facts.probe = Ok(Err("failed calling webhook \"jobs.berth.dev\": timeout".into()));
    facts.webhooks.as_mut().unwrap().push("kueue-mutating-webhook-configuration".into());
    facts.programs.as_mut().unwrap().push(program(
        "plugin",
        "main",
        "example.com:5000/nvidia/k8s-device-plugin:v1@sha256:0",
    ));
    insta::assert_snapshot!(drawn(&Report::of(&facts), false).replace(env!("CARGO_PKG_VERSION"), "VERSION"));
}

#[test]
fn what_may_stay_is_no_rival() {
    let mut facts = sound([]);
    facts.programs.as_mut().unwrap().extend([
        program("amd", "main", "rocm/k8s-device-plugin"),
        program("domains", "compute-domains", "nvidia/k8s-dra-driver-gpu"),
        Program { wanted: 0, ..program("elsewhere", "main", "nvidia/k8s-device-plugin") },
    ]);
    assert!(checks(&facts, Verdict::Fault).is_empty());
    facts.programs.as_mut().unwrap().push(program("kueue", "manager", "kueue/kueue:v0.20.0"));
    assert_eq!(checks(&facts, Verdict::Fault), ["Rivals"]);
    facts.programs.as_mut().unwrap()[1].arguments.push("--no-queue".into());
    assert!(checks(&facts, Verdict::Fault).is_empty());
}

#[test]
fn what_cannot_be_read_is_not_passed() {
    let no = || "forbidden".to_owned();
    let facts = Facts { gates: Err(no()), programs: Err(no()), probe: Err(no()), nodes: Err(no()), ..sound([]) };
    assert_eq!(checks(&facts, Verdict::Ok), ["Kubernetes", "Queues"]);
    assert!(checks(&facts, Verdict::Fault).is_empty());
}
