//! The control plane, and Berth's part of it.

use std::collections::BTreeSet;

use berth_overview::{Branch, Kind};

use super::{
    Facts, Findings,
    facts::{Program, release},
    fault, fine, or_fine, warning,
};
use crate::words::{self, count};

const OLDEST: (u32, u32) = (1, 34);
pub const INSTALL: &str = "Install the chart: helm install berth CHART --namespace berth-system --create-namespace";
/// Berth does without each, in the way that is said.
const GATES: [(&str, &str); 4] = [
    ("DRAPartitionableDevices", "MIG waits for a change of layout"),
    ("DRAConsumableCapacity", "shares have fixed sizes"),
    ("DRAExtendedResource", "limits use the device plugin"),
    ("DRADeviceTaints", "failed devices are withdrawn"),
];
/// Longer than a Lease lasts, with room for this machine's clock.
const STALE_SECONDS: i64 = 60;

pub fn kubernetes(facts: &Facts) -> Findings {
    let (version, is_old) = (&facts.version, |it: &str| release(it).is_some_and(|it| it < OLDEST));
    let server = if is_old(version) {
        Some(fault(format!("The API server is {version}"), "Upgrade the cluster to 1.34 or later."))
    } else {
        (!facts.has_dra).then(|| {
            fault("The API server does not serve resource.k8s.io/v1", "Remove that API from its --runtime-config.")
        })
    };
    let old = words::some(facts.objects.nodes.iter().filter(|it| is_old(&it.1.kubelet)).map(|it| &it.0.1));
    let kubelets = (!old.is_empty()).then(|| {
        fault(
            format!("The kubelet is older than 1.34 on {old}"),
            "Upgrade those nodes, or keep agents off them with agent.nodeSelector.",
        )
    });
    or_fine(server.into_iter().chain(kubelets), format!("{version}, with DRA"))
}

pub fn feature_gates(facts: &Facts) -> Findings {
    let gates = facts.gates.as_ref()?;
    if gates.get("DynamicResourceAllocation") == Some(&false) {
        let fix = "Turn it on in the API server, the scheduler, the controller manager and every kubelet.";
        return Ok(vec![fault("DynamicResourceAllocation is off", fix)]);
    }
    // A gate that has graduated is removed in the end.
    let is_on = |name| gates.get(name).copied().unwrap_or(release(&facts.version) > Some((1, 36)));
    let off =
        GATES.iter().filter(|it| !is_on(it.0)).map(|(name, instead)| fine(format!("{name} is off, so {instead}")));
    or_fine(off, "The API server has all that Berth can use")
}

pub fn versions(facts: &Facts) -> Findings {
    let own = Vec::from_iter([facts.component("agent")?, facts.component("controller")?].into_iter().flatten());
    let images = BTreeSet::from_iter(own.iter().filter_map(|it| Some(&it.containers.first()?.1)));
    let Some(image) = images.first() else { return Ok(vec![fault("Berth is not installed", INSTALL)]) };
    let mixed = (images.len() > 1).then(|| {
        warning(
            format!("The agents and the controller differ: {}", words::some(&images)),
            "Finish the upgrade: helm upgrade",
        )
    });
    let (mine, theirs) = (env!("CARGO_PKG_VERSION"), own.iter().find_map(|it| it.version.as_deref()));
    let skew = theirs.filter(|it| release(it) != release(mine));
    let skew = skew.map(|it| {
        warning(format!("This command is {mine}, and the cluster has {it}"), "Install the command of that release.")
    });
    or_fine(mixed.into_iter().chain(skew), format!("{image} in the cluster, and {mine} here"))
}

pub fn pods_of(program: &Program) -> String {
    let component = program.component.as_deref().unwrap_or_default();
    format!("kubectl -n {} describe pods -l app.kubernetes.io/component={component}", program.namespace)
}

pub fn controller(facts: &Facts) -> Findings {
    let Some(it) = facts.component("controller")? else { return Ok(vec![fault("There is none", INSTALL)]) };
    let (replicas, look) =
        (format!("{} of {} ready", it.ready, count(it.wanted, "replica")), format!("See why: {}", pods_of(it)));
    let leader = facts.leader.as_ref().ok().map(|it| it.as_ref().filter(|it| !it.0.is_empty() && it.1 < STALE_SECONDS));
    Ok(vec![match leader {
        _ if it.wanted == 0 => fault("It has no replicas, so no job is admitted", "Set controller.replicas to 2."),
        _ if it.ready == 0 => fault(format!("{replicas}, so no job is admitted"), look),
        Some(None) => fault(
            format!("{replicas}, and none leads"),
            format!("Read its log: kubectl -n {} logs deployment/{}", it.namespace, it.name),
        ),
        _ if it.ready < it.wanted => warning(replicas, look),
        _ => fine(format!("{replicas}{}", leader.flatten().map(|it| format!("; {} leads", it.0)).unwrap_or_default())),
    }])
}

pub fn webhooks(facts: &Facts) -> Findings {
    const REACH: &str = "See that a controller is ready, and that firewalls let the API server reach its pods on port";
    let mut all = Vec::new();
    if facts.webhooks.as_ref().is_ok_and(|it| !it.iter().any(|it| it == "berth-webhook")) {
        return Ok(vec![fault(
            "The configuration berth-webhook does not exist",
            "Install the chart, or put it back with helm upgrade.",
        )]);
    }
    for (name, why) in facts.unavailable.iter().flatten() {
        all.push(fault(
            format!("The API {name} is down, and no namespace can be deleted meanwhile: {why}"),
            format!("{REACH} 8082."),
        ));
    }
    match &facts.probe {
        Ok(Err(failure)) => all.push(fault(format!("Queued jobs are refused: {failure}"), format!("{REACH} 9443."))),
        _ if !facts.queues_jobs() => return or_fine(all, "Installed; this Berth queues no jobs"),
        Ok(Ok(false)) => all.push(warning(
            "A queued Job in this namespace would start at once, with no quota",
            "See that queue.config has batch/job among its frameworks, and selects the namespace.",
        )),
        Err(why) if all.is_empty() => return Err(why.clone()),
        _ => {}
    }
    or_fine(all, "A queued Job was suspended in a dry run")
}

pub fn queues(facts: &Facts) -> Findings {
    fn walk<'a>(all: &'a [Branch], found: &mut Vec<&'a Branch>) {
        for it in all {
            // A LocalQueue only repeats the trouble of its ClusterQueue.
            if it.trouble.is_some() { found.push(it) } else { walk(&it.members, found) }
        }
    }
    if !facts.has_queues {
        return Ok(vec![warning(
            "The cluster has no queue kinds",
            "Install the chart with queue.enabled, unless only devices are wanted.",
        )]);
    }
    let (objects, roots, mut inactive) = (&facts.objects, berth_overview::queues(&facts.objects), Vec::new());
    if objects.hidden.contains(&Kind::LocalQueue) && objects.local_queues.is_empty() {
        return Err("you may not list the queues".into());
    }
    walk(&roots, &mut inactive);
    let findings = inactive.into_iter().map(|it| {
        let name = format!(
            "{}/{}{}",
            format!("{:?}", it.kind).to_lowercase(),
            it.name,
            it.namespace.as_ref().map(|it| format!(" -n {it}")).unwrap_or_default()
        );
        match it.stop_policy {
            Some(_) => warning(format!("{:?} {} is stopped", it.kind, it.name), format!("berth resume {name}")),
            None => fault(
                it.trouble.clone().unwrap_or_default(),
                format!("Do as that says, or change the queue: kubectl edit {name}"),
            ),
        }
    });
    let none = roots.is_empty().then(|| warning("There are none", "berth init | kubectl apply -f -"));
    or_fine(
        findings.chain(none),
        format!(
            "{} and {} are active",
            count(objects.cluster_queues.len(), "ClusterQueue"),
            count(objects.local_queues.len(), "LocalQueue")
        ),
    )
}
