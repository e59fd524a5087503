//! Copies as a pod dependency: a pod waits until those that it relies on are on the peer.
//!
//! Watches lag one another, so what exists for a pod is asked of home's API after the pod arrived.
//! Pods that arrive together share each answer.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::try_join_all;
use k8s_openapi::Resource;
use k8s_openapi::api::core::v1::{ConfigMap, PodSpec, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;

use super::further::Standing;
use super::plan::addresses::{self, Directory};
use super::plan::{self, Demand, KINDS, Query, ROOT_CA, Reflector, Role, generated};
use super::sync_status::{Item, Outcome, SyncStatus};
use crate::api::condition::Cause;
use crate::api::keys;
use crate::api::offloading::Reflection;
use crate::api::reason::Reason;
use crate::cluster::{ForeignObjects, Home, Peer};
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::single_flight::SingleFlight;
use crate::k8s::{Cluster, Error, Handlers};
use crate::ownership::plan::{Owner, PartialMetadata};
use crate::pods::Controller;
use crate::pods::dependency::{Pending, PodDependency, Ready, Subject, Unready};
use crate::pods::plan::references::VOLUME_ATTRIBUTE;

/// The names and metadata of some objects at home.
type Existing = Arc<[(String, PartialMetadata)]>;

pub struct Copies {
    home: Arc<Home>,
    peer: Arc<Peer>,
    home_api: Cluster,
    foreign: Arc<ForeignObjects>,
    sync_status: Arc<SyncStatus>,
    /// An empty name asks for all of a kind in the namespace.
    lookups: SingleFlight<Item, Existing>,
}

impl Copies {
    pub fn new(
        home: &Arc<Home>,
        peer: &Arc<Peer>,
        home_api: &Cluster,
        foreign: &Arc<ForeignObjects>,
        sync_status: &Arc<SyncStatus>,
    ) -> Self {
        let (home, home_api, foreign, sync_status) =
            (home.clone(), home_api.clone(), foreign.clone(), sync_status.clone());
        Self {
            home,
            peer: peer.clone(),
            home_api,
            foreign,
            sync_status,
            lookups: SingleFlight::new(Duration::from_secs(2)),
        }
    }

    async fn look_up(
        &self,
        reflector: &'static Reflector,
        key: Key,
        since: Option<Instant>,
    ) -> Result<(&'static Reflector, Existing), Error> {
        let (objects, name) = (self.home_api.dynamic(&reflector.resource, Some(&key.namespace)), key.name.clone());
        let ask = async {
            let found = if name.is_empty() {
                objects.list_metadata().await?
            } else {
                objects.metadata(&name).await?.into_iter().collect()
            };
            Ok(found.iter().map(|object| (object.name().to_owned(), PartialMetadata::of(object))).collect())
        };
        Ok((reflector, self.lookups.get((reflector.kind, key), since, ask).await?))
    }

    /// Gives the logical clock's value when this version of the source, or a later one, was settled.
    fn settled(&self, subject: Subject, kind: &'static str, name: &str, source: u64) -> Result<u64, Unready> {
        let known = self.sync_status.get(&(kind, Key::new(&subject.binding.owner.namespace, name)));
        let current = known.filter(|(entry, _)| {
            entry.source >= source && entry.translation_generation >= subject.config.translation_generation
        });
        let (entry, time) = current.ok_or(Unready::Waiting(None))?;
        // A pod can do without a Service. It must not read someone else's configuration, or run without its policy.
        let is_essential = KINDS.get(kind).is_none_or(|reflector| reflector.role != Role::Awaited)
            || generated::find(kind, name).is_some();
        // Only resolvers that skip the hosts file need this one, so a full quota of Services stops no pod.
        let is_essential =
            is_essential && !matches!((kind, name), (Service::KIND | EndpointSlice::KIND, keys::API_NAME));
        match entry.outcome {
            Outcome::Taken(cause) | Outcome::Refused(cause) if is_essential => Err(Unready::Waiting(Some(cause))),
            _ => Ok(time),
        }
    }

    /// On success, gives what the pod refers to but will not find copied.
    fn check(&self, subject: Subject, existing: &[(&Reflector, Existing)]) -> Result<Vec<Cause>, Unready> {
        let Owner { namespace, peer, .. } = &*subject.binding.owner;
        let (mut withheld, mut services_settled) = (Vec::new(), 0);
        for (reflector, (name, source)) in
            existing.iter().flat_map(|(reflector, found)| found.iter().map(move |one| (reflector, one)))
        {
            let query = Query {
                key: &Key::new(namespace, name),
                annotation: source.reflect,
                policy: Reflection::ALL,
                is_referenced: &|| true,
            };
            if (reflector.demand)(&query) != Demand::None
                && let Some(copy) = reflector.foreign_name(name)
            {
                let time = self.settled(subject, reflector.kind, copy, source.version)?;
                services_settled = services_settled.max(if reflector.kind == Service::KIND { time } else { 0 });
            } else if reflector.role == Role::Referenced {
                let why = format!("its annotation {} says so, or its name is reserved", keys::REFLECT);
                withheld.push(Cause::new(
                    Reason::NotReflected,
                    format!("{} {name} is not copied to {peer}: {why}.", reflector.kind),
                ));
            }
        }
        for (kind, name, _) in generated::ALL {
            match name {
                keys::SERVICE_VARIABLES if !plan::pod::has_service_links(subject.pod) => continue,
                keys::SERVICE_VARIABLES => self.settled(subject, kind, name, services_settled)?,
                _ => self.settled(subject, kind, name, 0)?,
            };
        }
        self.check_further_kinds(subject)?;
        self.settled(subject, ConfigMap::KIND, keys::HOME_CA, 0).map(|_| withheld)
    }

    fn check_further_kinds(&self, subject: Subject) -> Result<(), Unready> {
        let attributes = subject.home.references.iter().filter(|reference| reference.kind == VOLUME_ATTRIBUTE);
        for (kind, reference) in subject
            .config
            .spec()
            .reflect
            .iter()
            .flat_map(|kind| attributes.clone().map(move |reference| (kind, reference)))
        {
            let (running, problem) = match self.foreign.further.get(kind) {
                Standing::Starting(why) if may_name(&reference.name, &kind.resource) => {
                    return Err(Unready::Waiting(why));
                }
                Standing::Starting(_) | Standing::Absent(_) => continue,
                Standing::Running(running, problem) => (running, problem),
            };
            let Some(name) = running.reflector.named_by(reference) else { continue };
            if !running.sources.is_listed("") {
                return Err(Unready::Waiting(problem));
            }
            let source = running.sources.get(&Key::new(&subject.binding.owner.namespace, name));
            if let Some(source) = source.filter(|source| source.meta.reflect != Some(false)) {
                self.settled(subject, running.reflector.kind, name, source.meta.version)?;
            }
        }
        Ok(())
    }
}

/// Whether a volume's attribute, as `key=value`, may be called after a kind of which only the plural is known yet.
fn may_name(attribute: &str, plural: &str) -> bool {
    let key = attribute.split('=').next().unwrap_or_default();
    let after_stem = key.strip_suffix('y').and_then(|stem| plural.strip_prefix(stem));
    matches!(plural.strip_prefix(key), Some("" | "s" | "es")) || after_stem == Some("ies")
}

impl Directory for Copies {
    fn is_renamed(&self, namespace: &str) -> bool {
        self.home.foreign_namespace(&self.peer.name, namespace).is_some_and(|foreign| foreign != namespace)
    }

    fn services_in(&self, namespace: &str) -> Vec<Key> {
        self.home.sources.of::<Service>().keys(Some(namespace))
    }

    fn address_of_copy(&self, service: &Key) -> Option<IpAddr> {
        self.home
            .sources
            .of::<Service>()
            .get(service)
            .filter(|_| generated::find(Service::KIND, &service.name).is_none())?;
        self.foreign.copies.object::<Service>(service)?.spec?.cluster_ip?.parse().ok()
    }

    fn service_at(&self, address: IpAddr) -> Option<Key> {
        let field = format!("\"clusterIP\":\"{address}\"");
        self.home
            .sources
            .of::<Service>()
            .select(|key, service| service.json().contains(&field).then(|| key.clone()))
            .pop()
    }
}

impl PodDependency for Copies {
    fn ensure<'a>(&'a self, subject: Subject<'a>) -> Pending<'a, Ready<'a>> {
        let references = subject
            .home
            .references
            .iter()
            .filter(|reference| (reference.kind, &*reference.name) != (ConfigMap::KIND, ROOT_CA));
        let named = references.filter_map(|reference| Some((KINDS.get(reference.kind)?, &*reference.name)));
        let whole = KINDS
            .values()
            .filter(|reflector| matches!(reflector.role, Role::Awaited | Role::Required))
            .map(|reflector| (reflector, ""));
        let look_up = |(reflector, name)| {
            self.look_up(reflector, Key::new(&subject.binding.owner.namespace, name), subject.arrived)
        };
        let existing = try_join_all(named.chain(whole).map(look_up).collect::<Vec<_>>());
        async move {
            let (mut warnings, domain) = (self.check(subject, &existing.await?)?, &self.home.settings.cluster_domain);
            warnings.extend(
                subject
                    .pod
                    .spec
                    .as_ref()
                    .and_then(|spec| addresses::warning(spec, domain, &self.peer.addressing(), self)),
            );
            Ok(Ready { warnings, write: None })
        }
        .boxed()
    }

    fn rewrite(&self, Subject { pod, binding, .. }: Subject, spec: &mut PodSpec) -> Result<(), Unready> {
        let service = self.foreign.copies.object::<Service>(&Key::new(&binding.owner.namespace, keys::HOME_API));
        let address = service.and_then(|service| service.spec?.cluster_ip).ok_or(Unready::Waiting(None))?;
        let domain = &self.home.settings.cluster_domain;
        plan::pod::rewrite(pod, &address, domain, spec);
        crate::devices::plan::rewrite(pod, spec).ok_or(Unready::Waiting(None))?;
        let aliases = addresses::host_aliases(spec, &binding.owner, domain, self);
        spec.host_aliases =
            crate::k8s::object::non_empty([spec.host_aliases.take().unwrap_or_default(), aliases].concat());
        Ok(())
    }

    fn watch(&self, handlers: Handlers<Controller>) -> Handlers<Controller> {
        handlers.on(&self.sync_status.changes, |pods, (_, key)| pods.wake_waiting(Some(&key.namespace)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_attribute_is_matched_with_the_plural_of_its_kind() {
        for (attribute, plural, expected) in [
            ("secretproviderclass=a", "secretproviderclasses", true),
            ("widget=a", "widgets", true),
            ("policy=a", "policies", true),
            ("gateway=a", "gateways", true),
            ("secret=a", "secretproviderclasses", false),
            ("size=widgets", "widgets", false),
        ] {
            assert_eq!(may_name(attribute, plural), expected, "{attribute}");
        }
    }
}
