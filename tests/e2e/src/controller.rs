//! The controller as a service: its webhook, its certificate, and running without the chart.

use std::{cell::RefCell, collections::BTreeSet};

use serde_json::json;

use crate::rig::{
    Background, CPU_NODE, Own, Stage, assert_refused, becomes, comes_to_say,
    manifests::{Pod, kueue, queues},
    run, text, turn, until,
};

#[test]
fn with_no_controller_only_queued_jobs_are_refused() {
    let stage = Stage::new();
    stage.apply(&queues("cpu", 1));
    stage.apply(&[Pod::new().limit("cpu", 1).job("before")]);
    let pod = stage.await_job("before");
    stage.upgrade("--set controller.nodeSelector.absent=label,controller.replicas=0");
    becomes(|| stage.system().list("pods -l app.kubernetes.io/component=controller").len(), 0);

    assert_refused(stage.try_apply(&[Pod::new().job("queued")]), "jobs.berth.dev");
    let mut plain = Pod::new().job("plain");
    plain["metadata"]["labels"].take();
    stage.apply(&[plain]);
    stage.await_job("plain");
    assert_eq!(stage.pods_of("before"), [pod]);
    stage.kubectl("delete job/before --cascade=foreground");
}

#[test]
fn the_certificate_is_renewed_without_a_failed_call() {
    let stage = Stage::new();
    stage.upgrade("--set controller.certificateLifetimeSeconds=30");
    becomes(|| stage.system().list("pods -l app.kubernetes.io/component=controller").len(), 2);
    let (job, seen) = (Pod::new().job("probe").to_string(), RefCell::new(BTreeSet::new()));
    // By the fourth, two have been served and have expired.
    let probe = || {
        let held = run(&mut stage.command("create --dry-run=server -o jsonpath={.spec.suspend} -f -"), &job).unwrap();
        assert_eq!(held, "true");
        seen.borrow_mut().insert(text(&stage.system().get("secret/berth-webhook")["data"]["tls.crt"]));
        seen.borrow().len()
    };
    until(probe, |certificates| *certificates == 4);

    // The API server keeps its connections, so a new one is made to see what is served now.
    let service = text(&stage.system().get("service/berth-webhook")["spec"]["clusterIP"]);
    let trusted =
        text(&stage.get("mutatingwebhookconfiguration/berth-webhook")["webhooks"][0]["clientConfig"]["caBundle"]);
    let host = "berth-webhook.berth-system.svc";
    let call = format!(
        "curl -sS -o /dev/null -w '%{{http_code}}' --noproxy '*' --cacert <(echo {trusted} | base64 -d) \
         --resolve {host}:443:{service} -H 'content-type: application/json' -d '[' https://{host}/mutate-batch-v1-job"
    );
    assert_eq!(stage.on_node(CPU_NODE, &call), "422");
}

#[test]
fn given_only_a_kubeconfig_it_admits_workloads_on_a_bare_api_server() {
    let _turn = turn();
    let cluster = Own::try_up("bare", "--nodes none").unwrap();
    // It may start before its kinds exist.
    let mut controller = cluster.program("berth-controller");
    controller.args(["--kubeconfig", &cluster.kubeconfig]).env_remove("KUBECONFIG").env("RUST_LOG", "error");
    let _controller = Background(controller.spawn().unwrap());
    let crds = run(cluster.program("berth-controller").arg("crds"), "").unwrap();
    run(&mut cluster.command("apply -f -"), &crds).unwrap();
    cluster.kubectl("wait --for=condition=Established crds --all");

    let workload = |name, priority, pod: Pod| {
        let sets = json!([{ "name": "main", "count": 1, "template": { "spec": pod.0 } }]);
        kueue("Workload", name, json!({ "queueName": "lq", "priority": priority, "podSets": sets }))
    };
    let one = || Pod::new().limit("cpu", 1);
    let broken = Pod::new().with("containers", "none");
    cluster.apply(&[workload("broken", 9, broken), workload("low", 0, one()), workload("high", 1, one())]);
    let reason = |name: &str| cluster.condition(&format!("workload/{name}"), "QuotaReserved");
    comes_to_say(|| reason("high"), "no LocalQueue");
    cluster.apply(&queues("cpu", 1));
    comes_to_say(|| reason("high"), "True");
    comes_to_say(|| reason("low"), "WaitingForQuota");
    comes_to_say(|| reason("broken"), "spec.podSets[main].template is not a pod template");
    cluster.kubectl("delete workload/high");
    comes_to_say(|| reason("low"), "True");
    let made = cluster.kubectl("get leases,secrets,namespaces,mutatingwebhookconfigurations -A -o name");
    assert!(!made.contains("berth"), "{made}");
}
