//! What a viewer may see. The API server decides, and its answers are remembered for a little while.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use axum::http::HeaderMap;
use berth_overview::Kind;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use kube::{Api, Client, api::PostParams};
use percent_encoding::percent_decode_str;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::{sync::Mutex, time::Instant};

use super::feed::KINDS;
use crate::visibility;

/// How long each answer stands. Most are refusals, and one that is out of date shows too little, never too much.
const GRANT_LIFE: Duration = Duration::from_secs(10);
const REFUSAL_LIFE: Duration = Duration::from_secs(30);
/// Nothing lists the namespaces that a user may see, so each costs a review.
const MAX_NAMESPACES: usize = 300;
const REVIEWS_AT_ONCE: usize = 8;

/// With the fields of a SubjectAccessReview.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Viewer {
    pub user: String,
    uid: Option<String>,
    groups: Vec<String>,
    /// The scopes of a token are among these, and narrow what its user may do.
    extra: BTreeMap<String, Vec<String>>,
}

impl Viewer {
    /// The headers can be believed, since only the API server can connect.
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let all = |name: &str| {
            Vec::from_iter(headers.get_all(name).iter().map(|it| String::from_utf8_lossy(it.as_bytes()).into_owned()))
        };
        let extra = headers.keys().filter_map(|name| {
            let key = percent_decode_str(name.as_str().strip_prefix("x-remote-extra-")?);
            Some((key.decode_utf8_lossy().into_owned(), all(name.as_str())))
        });
        let (user, uid) = (all("x-remote-user").pop()?, all("x-remote-uid").pop());
        Some(Self { user, uid, groups: all("x-remote-group"), extra: extra.collect() })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Right {
    List(Kind),
    /// To the places in line of LocalQueues, and of ClusterQueues.
    LocalLines,
    ClusterLines,
}

/// A right in a namespace, or with an empty one in the whole cluster.
type Question = (Right, String);

impl Right {
    fn is_namespaced(self) -> bool {
        matches!(self, Self::List(kind) if kind.is_namespaced()) || self == Self::LocalLines
    }

    fn attributes(self, namespace: &str) -> Value {
        let (verb, group, resource, subresource) = match self {
            Self::List(kind) => ("list", kind.resource().group, kind.resource().plural, ""),
            Self::LocalLines => ("get", visibility::GROUP.into(), "localqueues".into(), "pendingworkloads"),
            Self::ClusterLines => ("get", visibility::GROUP.into(), "clusterqueues".into(), "pendingworkloads"),
        };
        json!({ "verb": verb, "group": group, "resource": resource, "subresource": subresource, "namespace": namespace })
    }
}

#[derive(Debug, Default)]
pub struct Rights {
    granted: BTreeMap<Right, BTreeSet<String>>,
    /// Whether there were too many namespaces to ask about all.
    pub is_cut_short: bool,
}

impl Rights {
    pub fn has(&self, right: Right, namespace: &str) -> bool {
        self.granted.get(&right).is_some_and(|all| all.contains("") || all.contains(namespace))
    }

    /// Where it was granted, apart from the whole cluster.
    pub fn namespaces(&self, right: Right) -> Vec<String> {
        self.granted.get(&right).into_iter().flatten().filter(|it| !it.is_empty()).cloned().collect()
    }
}

impl Extend<Question> for Rights {
    fn extend<I: IntoIterator<Item = Question>>(&mut self, granted: I) {
        granted.into_iter().for_each(|(right, namespace)| _ = self.granted.entry(right).or_default().insert(namespace));
    }
}

/// One viewer's answers, each with its end.
#[derive(Default)]
struct Answers(BTreeMap<Question, (bool, Instant)>);

impl Answers {
    /// Asks about the cluster, then about the Workloads of each namespace, and about the rest only where those are seen.
    async fn rights<E, F: Future<Output = Result<bool, E>>>(
        &mut self,
        mut namespaces: Vec<String>,
        ask: impl Fn(Question) -> F,
    ) -> Result<Rights, E> {
        let now = Instant::now();
        self.0.retain(|_, (_, end)| now < *end);
        let (mut rights, key) = (Rights::default(), Right::List(Kind::Workload));
        let all = [&KINDS.map(Right::List)[..], &[Right::LocalLines, Right::ClusterLines]].concat();
        rights.extend(self.granted(all.iter().map(|it| (*it, String::new())).collect(), &ask).await?);

        let lacking = Vec::from_iter(all.into_iter().filter(|it| it.is_namespaced() && !rights.has(*it, "")));
        rights.is_cut_short = namespaces.len() > MAX_NAMESPACES && !lacking.is_empty();
        namespaces.truncate(MAX_NAMESPACES);
        if lacking.contains(&key) {
            rights.extend(self.granted(namespaces.iter().map(|it| (key, it.clone())).collect(), &ask).await?);
        }
        namespaces.retain(|it| rights.has(key, it));
        let rest = lacking.iter().flat_map(|right| namespaces.iter().map(|it| (*right, it.clone()))).collect();
        rights.extend(self.granted(rest, &ask).await?);
        Ok(rights)
    }

    async fn granted<E, F: Future<Output = Result<bool, E>>>(
        &mut self,
        mut questions: Vec<Question>,
        ask: &impl Fn(Question) -> F,
    ) -> Result<Vec<Question>, E> {
        let open = Vec::from_iter(questions.iter().filter(|it| !self.0.contains_key(it)).cloned());
        let mut answers = stream::iter(open.clone()).map(ask).buffered(REVIEWS_AT_ONCE);
        for question in open {
            let is_granted = answers.try_next().await? == Some(true);
            self.0.insert(question, (is_granted, Instant::now() + if is_granted { GRANT_LIFE } else { REFUSAL_LIFE }));
        }
        questions.retain(|it| self.0.get(it).is_some_and(|(is_granted, _)| *is_granted));
        Ok(questions)
    }
}

/// When a viewer last came, and their answers. Their requests take turns, so that none asks what another is asking.
type Visitor = (Instant, Arc<Mutex<Answers>>);

pub struct Reviews {
    api: Api<SubjectAccessReview>,
    visitors: Mutex<BTreeMap<Viewer, Visitor>>,
}

impl Reviews {
    pub fn new(client: &Client) -> Self {
        Self { api: Api::all(client.clone()), visitors: Mutex::default() }
    }

    /// Of too many namespaces, the first are asked about.
    pub async fn rights(&self, viewer: &Viewer, namespaces: Vec<String>) -> kube::Result<Rights> {
        let mut visitors = self.visitors.lock().await;
        visitors.retain(|_, (came, _)| came.elapsed() < REFUSAL_LIFE);
        let answers = visitors.remove(viewer).map(|it| it.1).unwrap_or_default();
        visitors.insert(viewer.clone(), (Instant::now(), answers.clone()));
        drop(visitors);
        answers.lock().await.rights(namespaces, |question| self.ask(viewer, question)).await
    }

    async fn ask(&self, viewer: &Viewer, (right, namespace): Question) -> kube::Result<bool> {
        let mut review = json!({ "spec": viewer });
        review["spec"]["resourceAttributes"] = right.attributes(&namespace);
        let review = serde_json::from_value(review).expect("this is a review");
        Ok(self.api.create(&PostParams::default(), &review).await?.status.is_some_and(|it| it.allowed))
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, future::ready};

    use super::*;

    const PODS: Right = Right::List(Kind::Pod);

    /// The rights, and how many reviews they took.
    async fn visit(answers: &mut Answers, namespaces: usize, allows: fn(&str) -> bool) -> (Rights, usize) {
        let (namespaces, count) = ((0..namespaces).map(|it| format!("n{it}")).collect(), Cell::new(0));
        let ask = |(_, namespace): Question| {
            count.set(count.get() + 1);
            ready(anyhow::Ok(allows(&namespace)))
        };
        (answers.rights(namespaces, ask).await.unwrap(), count.get())
    }

    #[test]
    fn a_viewer_has_the_scopes_of_their_token() {
        let headers = [("user", "a"), ("group", "x"), ("group", "y"), ("extra-example.com%2fscopes", "read")];
        let headers = headers.map(|(name, it)| (format!("x-remote-{name}").parse().unwrap(), it.parse().unwrap()));
        let expected =
            json!({ "user": "a", "uid": null, "groups": ["x", "y"], "extra": { "example.com/scopes": ["read"] } });
        assert_eq!(json!(Viewer::of(&HeaderMap::from_iter(headers))), expected);
        assert_eq!(Viewer::of(&HeaderMap::new()), None);
    }

    #[tokio::test(start_paused = true)]
    async fn reviews_are_bounded_however_many_namespaces_there_are() {
        let (rights, count) = visit(&mut Answers::default(), 5000, |_| true).await;
        assert_eq!((rights.has(PODS, "n4999"), rights.is_cut_short, count), (true, false, 12));
        let (rights, count) = visit(&mut Answers::default(), 5000, |it| ["n7", "n4999"].contains(&it)).await;
        assert_eq!((rights.namespaces(PODS), rights.is_cut_short), (vec!["n7".into()], true));
        assert_eq!(count, 12 + MAX_NAMESPACES + 4);
    }

    #[tokio::test(start_paused = true)]
    async fn a_right_that_is_taken_away_is_soon_gone() {
        let mut answers = Answers::default();
        visit(&mut answers, 3, |it| it == "n1").await;
        let (rights, count) = visit(&mut answers, 3, |_| false).await;
        assert_eq!((rights.has(PODS, "n1"), rights.has(PODS, "n2"), count), (true, false, 0));
        tokio::time::advance(GRANT_LIFE).await;
        let (rights, count) = visit(&mut answers, 3, |_| false).await;
        assert_eq!((rights.has(PODS, "n1"), count), (false, 1));
    }
}
