//! Gives a worker a copy of the Workload, for which it makes no pods yet.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use berth_api::{kueue::Workload, report::refusal};
use berth_planner::fleet::{Answer, Terms};
use k8s_openapi::api::resource::v1::ResourceClaimTemplate;
use kube::{ResourceExt, api::ApiResource};
use serde_json::json;

use super::{Errand, SOON, Unwelcome};
use crate::{
    fleet::parcel::{self, STAMP_ANNOTATION},
    jobs::labels::annotation,
};

impl Errand<'_> {
    pub(super) async fn offer(&mut self, terms: &Terms) -> Result<Option<Answer>> {
        let ((Some(workload), copy, twins), Some(cargo)) = (self.read().await?, self.cargo.clone()) else {
            return Ok(None);
        };
        match &copy {
            Some(it) if !self.session.is_own(&it.metadata) => {
                return Err(Unwelcome(format!("it has another Workload named {}", self.copy)).into());
            }
            Some(it)
                if twins.is_empty() && parcel::is_current(it, &workload) && parcel::terms(&it.metadata) == *terms =>
            {
                return Ok(Some(self.answer(it)));
            }
            // A twin from an earlier time would start with the copy.
            _ if (copy.is_some() || !twins.is_empty()) && !self.withdraw().await? => return Ok(None),
            _ => {}
        }
        self.send_templates(&workload).await?;
        let copy = json!(self.session.copy(&workload, &cargo, terms));
        self.create(&ApiResource::erase::<Workload>(&()), copy).await.map(|()| None)
    }

    /// The worker's own template of a name is left as it is.
    async fn send_templates(&self, workload: &Workload) -> Result<()> {
        let pods = workload.spec.pod_sets.iter().filter_map(|it| it.pod_template().ok()?.spec?.resource_claims);
        let kind = ApiResource::erase::<ResourceClaimTemplate>(&());
        let (here, there) = (self.here::<ResourceClaimTemplate>(), self.there::<ResourceClaimTemplate>());
        let mut has_sent = false;
        for name in BTreeSet::from_iter(pods.flatten().filter_map(|it| it.resource_claim_template_name)) {
            let (Some(own), found) = (here.get_opt(&name).await?, there.get_opt(&name).await) else { continue };
            match found {
                Ok(Some(old))
                    if self.session.is_own(&old.metadata)
                        && annotation(&old.metadata, STAMP_ANNOTATION) != own.metadata.uid.as_ref() =>
                {
                    self.delete(&kind, &old).await?
                }
                Ok(None) => {}
                // It may have one all the same.
                Err(error) if refusal(&error) == Some(403) => continue,
                other => {
                    other?;
                    continue;
                }
            }
            let mut new = ResourceClaimTemplate { metadata: self.session.wrap(&own.metadata), ..own.clone() };
            new.annotations_mut().extend(own.uid().map(|it| (STAMP_ANNOTATION.into(), it)));
            self.create(&kind, json!(new)).await?;
            has_sent = true;
        }
        // The worker would refuse a copy that it saw before them.
        tokio::time::sleep(if has_sent { SOON } else { Duration::ZERO }).await;
        Ok(())
    }
}
