use berth_layout::{Cut, Layout, Offer, Part};
use berth_overview::{Kind, Objects, fleet, jobs, nodes, queues};
use insta::assert_snapshot;
use serde_json::{Value, json};

use super::{
    jobs::Jobs,
    nodes::Nodes,
    queues::Queues,
    savings::Savings,
    top::{Order, Top},
    topology::Topology,
    workers::Workers,
};
use crate::{output::drawn, testing::*};

fn report(node: &str, holders: &[(&str, &str, i64)]) -> Value {
    let holder = |(gpu, pod, load): &(&str, &str, i64)| {
        let (namespace, pod) = pod.split_once('/').unwrap();
        json!({
            "gpu": gpu, "namespace": namespace, "pod": pod, "since": ago(200), "samples": 1, "neighbours": 0,
            "heldBytes": 140_i64 << 30, "usedBytes": load << 30, "peakBytes": 99_i64 << 30, "utilization": load,
        })
    };
    let mut usage = object("GpuUsage", node, json!({}));
    usage["status"] = json!({ "measuredAt": ago(1), "holders": Value::from_iter(holders.iter().map(holder)) });
    usage
}

/// The second node also has a share, a pod of the device plugin, a pod that has ended since the report, and a fault.
fn busy() -> Objects {
    let mut second = ailing("h200-2");
    edit_card(&mut second, 4, |it| it.layout = Layout::by_dra(Cut::Slots(4)));
    edit_card(&mut second, 5, |it| {
        (it.layout, it.in_use) = (Layout::by_plugin(Cut::Whole), vec![Offer::by_dra(Part::Whole)])
    });
    let usage = report(
        "h200-2",
        &[("gpu-0", "vision/tune-0", 93), ("gpu-5", "default/notebook", 0), ("gpu-6", "speech/over-0", 50)],
    );
    let nic = |at| {
        let mut all = json!(place(at, 5));
        (all["dra.net/ifName"], all["dra.net/rdma"]) =
            (json!({ "string": format!("gpu{at}rdma0") }), json!({ "bool": true }));
        json!({ "name": format!("nic-{at}"), "attributes": all })
    };
    let pool = json!({ "name": "h200-2", "generation": 1, "resourceSliceCount": 1 });
    let nics = json!({ "driver": "dra.net", "nodeName": "h200-2", "pool": pool, "devices": [nic(0), nic(1), nic(4)] });
    let share = running("speech/serve", "h200-2", &["gpu-4-share-1-of-4"]);
    cluster([second, usage, object("ResourceSlice", "nics", nics)].into_iter().chain(share))
}

#[test]
fn every_card_has_its_layout_holder_health_and_load() {
    let all = nodes(&busy());
    assert_snapshot!("top", drawn(&Top::of(&all[1..], None, Order::Load), false));
    assert_snapshot!("topology", drawn(&Topology(all[1].clone()), false));
    assert_snapshot!("node", drawn(&Nodes { items: all[1..].into() }, true));
    assert_snapshot!("nodes", drawn(&Nodes { items: all }, false));
}

#[test]
fn a_viewer_of_one_namespace_learns_nothing_of_another() {
    let seen = busy().narrowed(|kind, namespace| kind == Kind::Node || namespace == "speech");
    let all = json!([nodes(&seen), queues(&seen), jobs(&seen), fleet(&seen)]).to_string();
    assert!(all.contains("job/serve") && all.contains("h200-1"));
    for name in ["vision", "tune", "notebook", "\"lab\""] {
        assert!(!all.contains(name), "{name}");
    }
}

#[test]
fn the_tree_shows_who_borrows() {
    let [mut stopped, _] = team("audio", 0, 0, 1);
    stopped["spec"]["stopPolicy"] = json!("Hold");
    let mut stray = object("LocalQueue", "default/old", json!({ "clusterQueue": "gone" }));
    stray["status"]["conditions"] =
        json!([condition("Active", false, "", "ClusterQueue gone does not exist; create it")]);
    let view = Queues {
        items: queues(&cluster([stopped, stray, object("Cohort", "lab", json!({ "parentName": "company" }))])),
    };
    assert_snapshot!(drawn(&view, false));
    assert!(drawn(&view, true).contains("40/192"));
}

#[test]
fn a_job_that_waits_has_its_cause_in_brief() {
    let message = "couldn't assign flavors to pod set main: untolerated taint spot in flavor spot, \
                   insufficient unused quota for nvidia.com/gpu in flavor h200, 2 more needed";
    let stuck = waiting("speech/lost", 1, "Misconfigured", "this namespace has no LocalQueue \"mian\"");
    let mut items = jobs(&cluster([waiting("speech/train", 8, "WaitingForQuota", message), stuck]));
    items[2].position = Some(3);
    assert_snapshot!(drawn(&Jobs { items, namespace: None }, false));
}

#[test]
fn savings_name_the_job_the_owner_and_the_move() {
    let mut profile = object("GpuProfile", "vision/tune", json!({ "job": "Job/tune" }));
    profile["status"] =
        json!({ "held": "140Gi", "peak": "20Gi", "recommendation": { "mig": "1g.35gb", "share": "22Gi" } });
    let mut report = object("SavingsReport", "berth", json!({}));
    let step = json!({ "empties": ["h200-2"], "moves": [{ "workload": "vision/job-tune", "from": ["h200-2"], "to": ["h200-1"] }] });
    let idle =
        json!({ "node": "h200-2", "gpu": "gpu-5", "since": ago(200), "namespace": "default", "pod": "notebook" });
    report["status"] =
        json!({ "podsToMove": 1, "nodesToFree": 1, "gpusToFree": 8, "steps": [step], "idleGpus": 1, "idle": [idle] });
    assert_snapshot!(drawn(&Savings::of(&cluster([profile, report]), None), false));
}

#[test]
fn workers_have_their_capacity_and_prices() {
    let worker = |name, is_up, message| {
        let mut it = object("MultiKueueCluster", name, json!({ "clusterSource": {} }));
        it["metadata"]["annotations"]["berth.dev/price"] = json!("4");
        it["status"]["conditions"] = json!([condition("Active", is_up, "", message)]);
        it
    };
    let nodes = json!([{ "count": 3, "milliAccelerators": 8000, "milliFree": 2500 }, { "count": 1, "milliAccelerators": 8000 }]);
    let mut copy = object("CapacityReport", "worker-east", json!({}));
    let spot =
        json!({ "name": "spot", "price": 1.5, "preemptible": true, "elastic": true, "stockOut": ago(3), "nodes": [] });
    copy["status"] = json!({ "renewedAt": ago(0), "flavors": [{ "name": "h200", "nodes": nodes }, spot] });
    let [mut sent, ..] = running("speech/sent", "", &["gpu-0"]);
    (sent["status"]["clusterName"], sent["metadata"]["annotations"]) =
        (json!("east"), json!({ "berth.dev/cost-per-hour": "4.00" }));
    let objects = cluster([worker("east", true, ""), worker("west", false, "It does not answer"), copy, sent]);
    assert_snapshot!(drawn(&Workers { items: fleet(&objects) }, true));
}
