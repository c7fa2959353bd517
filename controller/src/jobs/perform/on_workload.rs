//! The steps that change a Workload.

use super::*;

impl Performer {
    pub(super) async fn create(&self, id: &JobId, job: &Job, older: Option<&Workload>) -> Result<()> {
        let mut workload = workload::new(id, job, older);
        (workload.spec.priority_class_ref, workload.spec.priority) = self.priority(job).await?.unzip();
        self.api(&id.key.namespace).create(&PostParams::default(), &workload).await.context("creating the Workload")?;
        self.tell(job, Severity::Normal, "CreatedWorkload", &format!("Queued as Workload {}", workload.name_any()))
            .await;
        Ok(())
    }

    pub(super) async fn relabel(&self, job: &Job, workload: &Workload) -> Result<()> {
        let (class, priority) = self.priority(job).await?.unzip();
        let [old, new] = [workload.annotations(), job.annotations()].map(workload::passed_on);
        let spec = json!({ "priorityClassRef": class, "priority": priority });
        self.patch(workload, json!({ "metadata": { "annotations": replacing(&old, &new) }, "spec": spec })).await
    }

    /// From its WorkloadPriorityClass, else its pods' PriorityClass, else the cluster's default one.
    async fn priority(&self, job: &Job) -> Result<Option<(PriorityClassRef, i32)>> {
        let reference =
            |group: &str, kind: &str, name| PriorityClassRef { group: group.into(), kind: kind.into(), name };
        if let Some(name) = job.labels().get(job::PRIORITY_LABEL).filter(|name| !name.is_empty()) {
            let class = Api::<WorkloadPriorityClass>::all(self.client.clone()).get_opt(name).await?;
            let value = class.ok_or_else(|| NoPriorityClass(name.clone()))?.value;
            return Ok(Some((reference(GROUP, "WorkloadPriorityClass", name.clone()), value)));
        }
        let classes = Api::<PriorityClass>::all(self.client.clone());
        let class = match job::template(job).spec.and_then(|it| it.priority_class_name).filter(|name| !name.is_empty())
        {
            Some(name) => {
                let missing = || format!("priorityClassName: PriorityClass {name} does not exist; create it");
                Some(classes.get_opt(&name).await?.with_context(missing)?)
            }
            None => {
                let all = classes.list(&ListParams::default().match_any()).await?;
                all.into_iter().filter(|it| it.global_default == Some(true)).min_by_key(|it| it.value)
            }
        };
        Ok(class.map(|it| (reference("scheduling.k8s.io", "PriorityClass", it.name_any()), it.value.unwrap_or(0))))
    }

    /// The steps that concern the Workload alone.
    pub(super) async fn tend(&self, workload: &Workload, step: Step, job: Option<&Job>) -> Result<()> {
        let ended =
            |count| Value::from_iter((count > 0).then(|| json!({ "name": PodSet::default_name(), "count": count })));
        let mut status = workload.status.clone().unwrap_or_default();
        let (mut conditions, mut patch) = (status.conditions.clone(), json!({}));
        let mut editor = Editor::new(&mut conditions, workload.metadata.generation);
        match step {
            Step::Discard => return self.discard(workload).await,
            Step::LetGo => return self.let_go(workload).await,
            Step::Finish { succeeded } => {
                editor.set(FINISHED, true, if succeeded { "Succeeded" } else { "Failed" }, "The job has ended")
            }
            Step::Reclaim(count) => patch["reclaimablePods"] = ended(count),
            Step::Ready(true) => editor.set(PODS_READY, true, "Started", "Its pods are ready, or have succeeded"),
            Step::Ready(false) => editor.set(PODS_READY, false, WAIT_FOR_RECOVERY, "A pod is no longer ready"),
            Step::Release => {
                editor.set(QUOTA_RESERVED, false, "PendingEvaluation", "The job has stopped");
                editor.set(ADMITTED, false, "NoReservation", "The workload has no reservation");
                editor.set(PODS_READY, false, WAIT_FOR_START, "It has no pods");
                let eviction = conditions::if_true(&status.conditions, EVICTED);
                eviction
                    .into_iter()
                    .for_each(|it| editor.set(REQUEUED, it.reason == PREEMPTED, &it.reason, &it.message));
                // One that has had all its time starts from nothing if it is made active again.
                let is_spent = eviction.is_some_and(|it| it.reason.ends_with("MaximumExecutionTimeExceeded"));
                let admitted = conditions::if_true(&status.conditions, ADMITTED).filter(|_| !is_spent);
                let ran =
                    admitted.map_or(0, |it| clock::now().saturating_sub(clock::of(&it.last_transition_time)).as_secs());
                let total = status
                    .accumulated_past_execution_time_seconds
                    .unwrap_or(0)
                    .saturating_add(ran.try_into().unwrap_or(0));
                status.reset_checks(&kueue::Timestamp(clock::stamp(clock::now())));
                patch = json!({
                    "admission": null,
                    "accumulatedPastExecutionTimeSeconds": total,
                    "admissionChecks": status.admission_checks,
                    // In the same write, since the next admission may follow it at once.
                    "reclaimablePods": ended(job.map_or(0, |job| step::pods_ended(job, workload))),
                });
            }
            _ => return Ok(()),
        }
        patch["conditions"] = json!(conditions);
        self.patch_status(workload, patch).await.map(drop)
    }

    /// Deletes first: a Workload without its finalizer could be admitted, and then vanish under a running job.
    async fn discard(&self, workload: &Workload) -> Result<()> {
        if workload.metadata.deletion_timestamp.is_some() {
            return self.let_go(workload).await;
        }
        let workloads = self.api::<Workload>(&workload.namespace().unwrap_or_default());
        match workloads.delete(&workload.name_any(), &DeleteParams::default()).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            deleted => Ok(deleted.map(drop)?),
        }
    }

    async fn let_go(&self, workload: &Workload) -> Result<()> {
        let others: Vec<_> = workload.finalizers().iter().filter(|finalizer| *finalizer != IN_USE_FINALIZER).collect();
        self.patch(workload, json!({ "metadata": { "finalizers": others } })).await
    }
}
