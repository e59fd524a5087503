//! What must be on the peer before a pod may be created there.
//!
//! Watches lag one another, so what exists for a pod is asked of home's API after the pod arrived.
//! Pods that arrive together share each answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Pod;

use super::plan::home::{HomePod, Reference};
use crate::api::condition::Cause;
use crate::api::{StringMap, keys};
use crate::cluster::sync_status::Outcome;
use crate::cluster::{Peer, kind_of};
use crate::k8s::Error;
use crate::k8s::object::{Key, PartialMetadata, annotation, name_of};
use crate::k8s::single_flight::SingleFlight;
use crate::reflection::plan::{ROOT_CA, Reflected, generated};
use crate::storage;
use crate::storage::plan::{Need, Site};

/// Why a pod must wait. `None` if that is routine and brief.
pub(super) type Wait = Option<Cause>;

/// A kind, and a name or, for all of a namespace, none.
type Question = (Reflected, Key);

pub(super) struct Lookups(SingleFlight<Question, Arc<[(String, PartialMetadata)]>>);

impl Default for Lookups {
    fn default() -> Self {
        Self(SingleFlight::new(Duration::from_secs(2)))
    }
}

impl Lookups {
    async fn ask(
        &self,
        peer: &Peer,
        kind: Reflected,
        key: Key,
        since: Option<Instant>,
    ) -> Result<(Reflected, Arc<[(String, PartialMetadata)]>), Error> {
        let (objects, name) = (peer.home_api.of(kind_of(kind), &key.namespace), key.name.clone());
        let ask = async {
            let found = if name.is_empty() {
                objects.list_metadata(&[]).await?
            } else {
                objects.metadata(&name).await?.into_iter().collect()
            };
            Ok(found.iter().map(|object| (name_of(object).to_owned(), PartialMetadata::of(object))).collect())
        };
        Ok((kind, self.0.get((kind, key), since, ask).await?))
    }

    /// On success, gives what the pod refers to but will not find copied.
    pub async fn check(
        &self,
        peer: &Peer,
        namespace: &str,
        home: &HomePod,
        pod: &Pod,
        since: Option<Instant>,
    ) -> Result<Result<Vec<Cause>, Wait>, Error> {
        let named = home.references.iter().filter_map(|reference| match reference {
            Reference::Secret(name) => Some((Reflected::Secret, &**name)),
            Reference::ConfigMap(name) if **name != *ROOT_CA => Some((Reflected::ConfigMap, &**name)),
            _ => None,
        });
        let questions = named.chain([(Reflected::Service, ""), (Reflected::Policy, "")]);
        let answers =
            try_join_all(questions.map(|(kind, name)| self.ask(peer, kind, Key::new(namespace, name), since))).await?;
        let existing =
            answers.iter().flat_map(|(kind, found)| found.iter().map(|(name, meta)| (*kind, name.as_str(), meta)));
        Ok(copies_ready(peer, namespace, pod, existing))
    }
}

fn copies_ready<'a>(
    peer: &Peer,
    namespace: &str,
    pod: &Pod,
    existing: impl Iterator<Item = (Reflected, &'a str, &'a PartialMetadata)>,
) -> Result<Vec<Cause>, Wait> {
    // Gives the sync status's time at which the item was settled.
    let settled = |kind: Reflected, name: &str, source: u64| match peer
        .sync_status
        .get(&(kind, Key::new(namespace, name)))
    {
        Some((entry, time)) if entry.source >= source => match entry.outcome {
            Outcome::Copied(_) | Outcome::Withheld => Ok(time),
            // The pod can do without that Service. It must not read someone else's configuration, or run without its policy.
            Outcome::Taken(_) | Outcome::Refused(_) if kind == Reflected::Service && name != keys::HOME_API => Ok(time),
            Outcome::Taken(cause) | Outcome::Refused(cause) => Err(Some(cause)),
        },
        _ => Err(None),
    };
    let (mut withheld, mut services_settled) = (Vec::new(), 0);
    for (kind, name, meta) in existing {
        let is_configuration = matches!(kind, Reflected::Secret | Reflected::ConfigMap);
        if meta.reflect == Some(false)
            || kind.foreign_name(name).is_none()
            || (kind, namespace, name) == (Reflected::Service, "default", "kubernetes")
        {
            let message = format!(
                "{} {name} is not copied to {}: its annotation {} says so, or its name is reserved.",
                kind_of(kind).name,
                peer.name,
                keys::REFLECT
            );
            withheld.extend(is_configuration.then(|| Cause::new("NotReflected", message)));
            continue;
        }
        let time = settled(kind, name, meta.version)?;
        services_settled = services_settled.max(if kind == Reflected::Service { time } else { 0 });
    }
    let with_links = pod.spec.as_ref().is_some_and(|spec| spec.enable_service_links != Some(false));
    for (kind, name) in generated::ALL.into_iter().chain([(Reflected::ConfigMap, keys::HOME_CA)]) {
        match name {
            keys::SERVICE_VARIABLES if with_links => settled(kind, name, services_settled)?,
            keys::SERVICE_VARIABLES => continue,
            _ => settled(kind, name, 0)?,
        };
    }
    Ok(withheld)
}

/// The peer's name for each of the pod's claims, once all have their data there.
pub(super) fn claims(peer: &Peer, namespace: &str, home: &HomePod) -> Result<StringMap, Wait> {
    let resolve = |claim: &str| match peer.home.locate(&Key::new(namespace, claim)) {
        None => Err(Some(Cause::new("ClaimMissing", format!("persistentVolumeClaim {claim} does not exist.")))),
        Some((Site::Peer(holder), Some(volume))) if holder == peer.name => {
            match storage::plan::need(&volume, peer.ours.claims.get(&Key::new(namespace, name_of(&volume))).as_deref())
            {
                Need::Nothing if annotation(&volume, keys::FOREIGN_CLAIM).is_some() => {
                    Ok((claim.to_owned(), name_of(&volume).to_owned()))
                }
                Need::Lost(cause) => Err(Some(cause)),
                _ => Err(None),
            }
        }
        Some((Site::AnyPeer, _)) => Err(None),
        Some((site, _)) => Err(Some(storage::plan::elsewhere(claim, &site))),
    };
    home.claims().map(resolve).collect()
}
