//! Keeps [`Objects`] like the API server's, as far as the client may see them.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::{
    names::{NIC_DRIVER, POD_SET_LABEL},
    report::{describe, refusal},
};
use futures::{
    FutureExt, StreamExt,
    stream::{BoxStream, SelectAll},
};
use kube::{
    Api, Client, ResourceExt,
    api::DynamicObject,
    runtime::{
        WatchStreamExt,
        watcher::{self, Config, Event},
    },
};

use crate::{Key, Kind, Objects};

/// One watch. A mirror has at most one for each kind.
#[derive(Clone)]
pub struct Source {
    kind: Kind,
    namespace: Option<String>,
    /// Whether more was wanted than this namespace.
    is_part: bool,
    config: Config,
}

impl From<Kind> for Source {
    /// Of pods only those of admitted jobs matter, and of slices those of NICs.
    fn from(kind: Kind) -> Self {
        let config = match kind {
            Kind::Pod => Config::default().labels(POD_SET_LABEL),
            Kind::ResourceSlice => Config::default().fields(&format!("spec.driver={NIC_DRIVER}")),
            _ => Config::default(),
        };
        Self { kind, namespace: None, is_part: false, config }
    }
}

impl Source {
    /// `None` is every namespace.
    pub fn within(self, namespace: Option<&str>) -> Self {
        Self { namespace: namespace.filter(|_| self.kind.is_namespaced()).map(Into::into), ..self }
    }

    /// In place of its usual selectors.
    pub fn selecting(self, labels: &str, fields: &str) -> Self {
        Self { config: Config::default().labels(labels).fields(fields), ..self }
    }
}

type Change = (Source, watcher::Result<Event<DynamicObject>>);

pub struct Mirror {
    pub objects: Objects,
    /// The kinds that the API server does not have.
    pub absent: BTreeSet<Kind>,
    /// The API server's words for those of which nothing may be listed.
    pub refusals: BTreeMap<Kind, String>,
    /// Why the objects may be out of date.
    pub trouble: Option<String>,
    unlisted: BTreeSet<Kind>,
    /// What the lists that are underway have had so far.
    listed: BTreeSet<(Kind, Key)>,
    changes: SelectAll<BoxStream<'static, Change>>,
}

impl Mirror {
    /// Returns once every kind has been listed, refused or found to be absent.
    pub async fn open(client: &Client, sources: impl IntoIterator<Item = Source>) -> Result<Self, watcher::Error> {
        let (objects, absent, refusals, trouble, unlisted, listed, changes) = Default::default();
        let mut mirror = Self { objects, absent, refusals, trouble, unlisted, listed, changes };
        for source in sources {
            let api = match &source.namespace {
                Some(namespace) => Api::namespaced_with(client.clone(), namespace, &source.kind.resource()),
                None => Api::all_with(client.clone(), &source.kind.resource()),
            };
            mirror.unlisted.insert(source.kind);
            let events = watcher::watcher(api, source.config.clone()).default_backoff();
            mirror.changes.push(events.map(move |event| (source.clone(), event)).boxed());
        }
        while !mirror.unlisted.is_empty()
            && let Some(change) = mirror.changes.next().await
        {
            mirror.apply(change)?;
        }
        Ok(mirror)
    }

    /// A kind that may not be listed in all namespaces is listed in this one.
    pub async fn open_from(client: &Client, sources: &[Source], namespace: &str) -> Result<Self, watcher::Error> {
        let mirror = Self::open(client, sources.to_vec()).await?;
        let is_refused =
            |it: &Source| it.namespace.is_none() && it.kind.is_namespaced() && mirror.objects.hidden.contains(&it.kind);
        if !sources.iter().any(is_refused) {
            return Ok(mirror);
        }
        let narrow = |it: &Source| match is_refused(it) {
            true => Source { is_part: true, ..it.clone().within(Some(namespace)) },
            false => it.clone(),
        };
        Self::open(client, sources.iter().map(narrow)).await
    }

    /// Waits for a change, and takes in those that have come with it. It can be cancelled with nothing lost.
    pub async fn changed(&mut self) {
        let mut next = self.changes.next().await;
        while let Some(change) = next {
            if let Err(error) = self.apply(change) {
                self.trouble = Some(describe(&error));
            }
            next = self.changes.next().now_or_never().flatten();
        }
    }

    fn apply(&mut self, (Source { kind, is_part, .. }, event): Change) -> Result<(), watcher::Error> {
        let key = |it: &DynamicObject| (it.namespace().unwrap_or_default(), it.name_any());
        match event {
            Ok(Event::Init) => self.listed.retain(|it| it.0 != kind),
            Ok(Event::InitApply(object)) => {
                self.listed.insert((kind, key(&object)));
                self.objects.put(kind, key(&object), serde_json::to_value(object).ok());
            }
            Ok(Event::InitDone) => {
                self.settle(kind);
                _ = if is_part { self.objects.hidden.insert(kind) } else { self.objects.hidden.remove(&kind) };
                self.absent.remove(&kind);
                self.refusals.remove(&kind);
                self.trouble = None;
            }
            Ok(Event::Apply(object)) => {
                self.objects.put(kind, key(&object), serde_json::to_value(object).ok());
                self.trouble = None;
            }
            Ok(Event::Delete(object)) => self.objects.put(kind, key(&object), None),
            Err(watcher::Error::InitialListFailed(error)) if matches!(refusal(&error), Some(403 | 404)) => {
                if refusal(&error) == Some(404) {
                    self.absent.insert(kind);
                } else {
                    self.objects.hidden.insert(kind);
                    self.refusals.insert(kind, describe(&error));
                }
                self.settle(kind);
            }
            Err(error @ watcher::Error::InitialListFailed(_)) => return Err(error),
            // A watch that has expired lists again, and one that cannot start does not spoil the first lists of others.
            Err(watcher::Error::WatchError(_)) => {}
            Err(error) => self.trouble = Some(describe(&error)),
        }
        Ok(())
    }

    /// Drops what a list has not had.
    fn settle(&mut self, kind: Kind) {
        self.objects.retain(kind, |key| self.listed.remove(&(kind, key.clone())));
        self.unlisted.remove(&kind);
    }
}
