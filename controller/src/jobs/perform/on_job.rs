//! The steps that change the job or its pods.

use super::*;

impl Performer {
    pub(super) async fn start(&self, job: &Job, workload: &Workload) -> Result<()> {
        let status = workload.status.as_ref().context("no status")?;
        let (admission, mut template) = (status.admission.as_ref().context("no admission")?, job::template(job));
        flavors::steer(&self.client, &mut template, admission.pod_set_assignments.first()).await?;
        status
            .admission_checks
            .iter()
            .flat_map(|check| &check.pod_set_updates)
            .for_each(|it| flavors::update(&mut template, it));
        // Fewer pods than were asked for are given where some have ended for good, too.
        let given = step::pods_given(workload).filter(|given| *given < job::pods_left(job) && !job::is_elastic(job));
        self.steer(job, template, given, true).await.context("starting the job")?;
        self.tell(job, Severity::Normal, "Started", &format!("Admitted by ClusterQueue {}", admission.cluster_queue))
            .await;
        Ok(())
    }

    /// It is marked as started, in case Kueue started it.
    pub(super) async fn stop(&self, job: &Job, workload: Option<&Workload>, why: &str) -> Result<()> {
        let metadata = workload.map_or(json!({}), |_| json!({ "annotations": { STARTED_ANNOTATION: "true" } }));
        self.patch(job, json!({ "metadata": metadata, "spec": { "suspend": true } }))
            .await
            .context("suspending the job")?;
        let eviction = workload.and_then(|it| conditions::if_true(&it.status.as_ref()?.conditions, EVICTED));
        let cause = eviction.map(|it| format!(": {}", it.message)).unwrap_or_default();
        self.tell(job, Severity::Normal, "Stopped", &format!("Suspended because {why}{cause}")).await;
        Ok(())
    }

    pub(super) async fn restore(&self, job: &Job, workload: &Workload) -> Result<()> {
        let set = workload.spec.pod_sets.first();
        let submitted = set.and_then(|set| set.pod_template().ok()).unwrap_or_else(|| job::template(job));
        let pods = set.filter(|set| set.min_count.is_some() && job::pod_count(job) < set.count).map(|set| set.count);
        self.steer(job, submitted, pods, false).await.context("restoring the job's template")
    }

    /// Gives a suspended job what may change of `template`, and perhaps another number of pods. It starts, or not.
    async fn steer(&self, job: &Job, template: PodTemplateSpec, pods: Option<i32>, start: bool) -> Result<()> {
        // Kubernetes lets these change only in a job that has not started.
        let mut job = job.clone();
        if job.status.as_ref().is_some_and(|status| status.start_time.is_some()) {
            job = self.patch_status(&job, json!({ "startTime": null })).await?;
        }
        let parts = |it: PodTemplateSpec| {
            let (meta, pod) = (it.metadata.unwrap_or_default(), it.spec.unwrap_or_default());
            let mut maps = [meta.labels, meta.annotations, pod.node_selector].map(Option::unwrap_or_default);
            maps[0].retain(|key, _| !job::is_own_label(key));
            (maps, pod.tolerations)
        };
        let ((old, _), (new, tolerations)) = (parts(job::template(&job)), parts(template));
        let [labels, annotations, selector] = [0, 1, 2].map(|index| replacing(&old[index], &new[index]));
        let template = json!({
            "metadata": { "labels": labels, "annotations": annotations },
            "spec": { "nodeSelector": selector, "tolerations": tolerations },
        });
        let mut spec = json!({ "suspend": !start, "template": template });
        let with_completions = job.annotations().get(job::COMPLETIONS_ANNOTATION).is_some_and(|it| it == "true");
        for field in
            ["parallelism"].into_iter().chain(with_completions.then_some("completions")).filter(|_| pods.is_some())
        {
            spec[field] = json!(pods);
        }
        let metadata = json!({ "annotations": { STARTED_ANNOTATION: start.then_some("true") } });
        self.patch(&job, json!({ "metadata": metadata, "spec": spec })).await
    }

    pub(super) async fn ungate(&self, id: &JobId, workload: &Workload, most: i32) -> Result<()> {
        let is_gated =
            |pod: &Pod| pod.spec.iter().flat_map(|it| &it.scheduling_gates).flatten().any(|it| it.name == job::ELASTIC);
        let (mut gated, free): (Vec<_>, Vec<_>) = self.pods(id, workload).await?.into_iter().partition(is_gated);
        gated.retain(|pod| pod.metadata.deletion_timestamp.is_none());
        gated.sort_by_key(ResourceExt::creation_timestamp);
        let patch =
            Patch::Strategic(json!({ "spec": { "schedulingGates": [{ "name": job::ELASTIC, "$patch": "delete" }] } }));
        for pod in gated.iter().take(usize::try_from(most).unwrap_or(0).saturating_sub(free.len())) {
            self.api::<Pod>(&id.key.namespace).patch_metadata(&pod.name_any(), &PatchParams::default(), &patch).await?;
        }
        Ok(())
    }
}
