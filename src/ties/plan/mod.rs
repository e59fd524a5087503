//! Whether a pod would give a wrong result on a peer, or leak something to it, and the command that changes that.

pub mod accounts;
pub mod hosts;
pub mod traits;

use std::net::IpAddr;
use std::sync::Arc;

use accounts::Account;
use hosts::{Contents, Host, ServiceName};
use kube::core::{ApiResource, GroupVersionKind};
use serde_json::json;
use traits::{InlineVolume, Traits};

use crate::api::condition::{self, Cause};
use crate::api::foreign_cluster::SameAsHome;
use crate::api::reason::Reason;
use crate::api::{ForeignCluster, Strategy, keys};
use crate::canary::plan::{Proof, proof};
use crate::k8s::object::{Key, MetaExt, StringMap};
use crate::namespaces::plan::NamespaceInfo;
use crate::nodes::plan::platform::minor;
use crate::pods::plan::references::Reference;

const DATAPLANE_MODE: &str = "istio.io/dataplane-mode";

/// What keeps a pod off one peer.
#[derive(Clone, Debug, PartialEq)]
pub struct Tie {
    /// What is so of the pod, as in "reads status.hostIP".
    pub fact: String,
    /// Sentences that end with the command which lifts the tie.
    pub fix: String,
    pub certainty: Certainty,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Certainty {
    /// It will be known in a moment, so the pod waits.
    Pending,
    /// It keeps new pods away, but is no reason to move one that runs there.
    Precaution,
    Certain,
}

impl Tie {
    fn new(fact: String, fix: String) -> Self {
        Self { fact, fix, certainty: Certainty::Certain }
    }

    pub fn cause(&self, peer: &str) -> Cause {
        Cause::new(Reason::TiedToHome, format!("This pod is not sent to {peer}, since it {}. {}", self.fact, self.fix))
    }
}

/// What a Service of home's is, as far as ties go.
pub struct ServiceInfo {
    pub name: String,
    pub has_cluster_ip: bool,
    pub selector: StringMap,
    pub external_name: Option<String>,
}

/// What is known of home.
pub trait Directory {
    fn namespace(&self, name: &str) -> Option<Arc<NamespaceInfo>>;
    /// The namespace's name on the peer, if it is offloaded there.
    fn foreign_name(&self, namespace: &str, peer: &ForeignCluster) -> Option<String>;
    /// The peers that the namespace is offloaded to. `None` if it has no NamespaceOffloading.
    fn peers_of(&self, namespace: &str) -> Option<Vec<String>>;
    fn services(&self, namespace: &str) -> Arc<[ServiceInfo]>;
    fn service_at(&self, address: IpAddr) -> Option<Key>;
    fn is_in_pod_range(&self, address: IpAddr) -> bool;
    /// The name of a NetworkPolicy that selects pods with these labels.
    fn policy_selecting(&self, namespace: &str, labels: &StringMap) -> Option<String>;
    fn account(&self, account: &Key) -> Arc<Account>;
    /// The name of a binding that gives this account rights of its own.
    fn binding_of(&self, account: &Key) -> Option<String>;
    /// `None` if it has not been read.
    fn contents(&self, namespace: &str, reference: &Reference) -> Option<Arc<Contents>>;
}

/// One pod that a strategy might send to one peer.
pub struct Trip<'a> {
    pub namespace: &'a str,
    pub labels: &'a StringMap,
    pub traits: &'a Traits,
    pub strategy: Strategy,
    pub peer: &'a ForeignCluster,
    pub home: &'a dyn Directory,
}

impl Trip<'_> {
    /// Every tie, the surest first.
    pub fn ties(&self) -> Vec<Tie> {
        if self.traits.has_chosen {
            return self.dropped_field().into_iter().collect();
        }
        let found = [
            self.dropped_field(),
            self.identity(),
            self.other_services(),
            self.inline_volume(),
            self.node_agent(),
            self.mesh(),
            self.cloud_identity(),
            self.unproven_path(),
            self.unproven_policies(),
            self.unread_configuration(),
        ];
        let mut ties: Vec<_> = found.into_iter().flatten().collect();
        ties.sort_by_key(|tie| std::cmp::Reverse(tie.certainty as u8));
        ties
    }

    fn peer_name(&self) -> &str {
        self.peer.metadata.name()
    }

    /// The tie that an entry of `sameAsHome` lifts, unless the peer has that entry.
    fn unless_vouched(&self, entry: SameAsHome, fact: String, condition: &str) -> Option<Tie> {
        let vouched = &self.peer.spec.same_as_home;
        if vouched.contains(&entry) {
            return None;
        }
        let patch = json!({"spec": {"sameAsHome": ([vouched, &[entry][..]].concat())}});
        let command = format!("kubectl patch foreigncluster {} --type merge -p '{patch}'", self.peer_name());
        Some(Tie::new(fact, format!("If {condition}, run: {command}")))
    }

    fn dropped_field(&self) -> Option<Tie> {
        let version = minor(self.peer.status.as_ref()?.version.as_deref()?)?;
        let field =
            self.traits.versioned_fields.iter().find(|field| field.since.is_some_and(|since| version < since))?;
        let fact = format!("uses the field {}, which Kubernetes 1.{version} removes", field.path);
        let fix = format!("Upgrade {} to 1.{}.", self.peer_name(), field.since?);
        Some(Tie { certainty: Certainty::Precaution, ..Tie::new(fact, fix) })
    }

    fn contents(&self) -> impl Iterator<Item = (&Reference, Arc<Contents>)> {
        let references = self.traits.configuration.iter();
        references.filter_map(|reference| Some((reference, self.home.contents(self.namespace, reference)?)))
    }

    fn unread_configuration(&self) -> Option<Tie> {
        let mut references = self.traits.configuration.iter();
        let unread = references.find(|reference| self.home.contents(self.namespace, reference).is_none())?;
        let fact = format!("uses {} {}, which could not be read yet", unread.kind, unread.name);
        Some(Tie { fact, fix: "It is tried again.".to_owned(), certainty: Certainty::Pending })
    }

    /// Whoever runs a node can read the tokens of its pods.
    fn identity(&self) -> Option<Tie> {
        if self.strategy == Strategy::Remote {
            return None;
        }
        let own = self.traits.account.clone().filter(|_| self.traits.mounts_token);
        let lasting = self.contents().filter_map(|(_, contents)| contents.token_of.clone());
        own.into_iter().chain(lasting).find_map(|name| self.identity_of(&Key::new(self.namespace, name)))
    }

    fn identity_of(&self, key: &Key) -> Option<Tie> {
        let account = self.home.account(key);
        if account.allows(self.peer_name()) {
            return None;
        }
        let name = &key.name;
        let audience = self.traits.audience.as_ref().filter(|_| self.traits.account.as_ref() == Some(name));
        let fact = match (self.home.binding_of(key), audience) {
            (Some(binding), _) => format!("has a token of service account {name}, which has the binding {binding}"),
            (None, Some(audience)) => format!("has a token of service account {name} for the audience {audience:?}"),
            (None, None) => return None,
        };
        let peers = [&account.allowed_peers[..], &[self.peer_name().to_owned()]].concat().join(",");
        let command = format!(
            "kubectl -n {} annotate --overwrite serviceaccount {name} {}={peers}",
            key.namespace,
            keys::ALLOW_PEERS
        );
        Some(Tie::new(fact, format!("If the admins of {} may act as that account, run: {command}", self.peer_name())))
    }

    /// On the peer, such a name leads nowhere, or to a stranger's Service that then gets the pod's passwords.
    fn other_services(&self) -> Option<Tie> {
        if self.peer.spec.same_as_home.contains(&SameAsHome::Services) {
            return None;
        }
        let in_spec = self.traits.hosts.iter().find_map(|host| self.misleading_host(host, true));
        let in_configuration = || {
            self.contents().find_map(|(reference, contents)| {
                let tie = contents.hosts.iter().find_map(|host| self.misleading_host(host, false))?;
                Some(Tie { fact: format!("uses {} {}, which {}", reference.kind, reference.name, tie.fact), ..tie })
            })
        };
        in_spec.or_else(in_configuration).or_else(|| self.external_name())
    }

    /// Nothing shows which pods use an ExternalName, since its plain name is enough.
    fn external_name(&self) -> Option<Tie> {
        self.home.services(self.namespace).iter().find_map(|service| {
            let Host::Name(target) = hosts::hosts_in(service.external_name.as_ref()?).next()? else { return None };
            let tie = self.unoffloaded(&target).filter(|_| target.is_qualified && !is_of_every_cluster(&target))?;
            let fact = format!("may use Service {}, which {}", service.name, tie.fact);
            Some(Tie { fact, fix: tie.fix, certainty: Certainty::Precaution })
        })
    }

    /// The words repeat nothing of the host that is not the name of an object, since it may come from a Secret.
    fn misleading_host(&self, host: &Host, is_in_spec: bool) -> Option<Tie> {
        let otherwise = |fact: String, advice: &str| {
            let tie = self.unless_vouched(SameAsHome::Services, fact, "that leads to the same there")?;
            Some(Tie { fix: format!("{advice} {}", tie.fix), ..tie })
        };
        match host {
            Host::Address(address) if let Some(service) = self.home.service_at(*address) => {
                otherwise(format!("names the cluster IP of Service {service}"), "Use its DNS name.")
            }
            Host::Address(address) if self.home.is_in_pod_range(*address) && self.has_other_address(*address) => {
                otherwise("names the address of a pod at home, which has another there".to_owned(), "Use a DNS name.")
            }
            Host::Address(_) => None,
            Host::Name(name) if name.service == Key::new("default", keys::API_NAME) && name.is_absolute => {
                otherwise("names home's API with a final dot, which leads to the peer's".to_owned(), "Drop the dot.")
            }
            Host::Name(name) if is_of_every_cluster(name) => None,
            Host::Name(name) => self.unoffloaded(name).or_else(|| {
                let namespace = &name.service.namespace;
                let foreign = self.home.foreign_name(namespace, self.peer).filter(|foreign| foreign != namespace)?;
                let services = self.home.services(namespace);
                let service = services.iter().find(|service| service.name == name.service.name)?;
                // The pod's hosts file has these, as `reflection::plan::addresses` makes it.
                let has_alias = service.has_cluster_ip
                    && !name.is_absolute
                    && !name.is_of_a_member
                    && (is_in_spec || namespace == self.namespace);
                let fact = format!("names Service {}, whose namespace is {foreign} there", name.service);
                otherwise(fact, "Leave the namespace out of the name, or give it the same name there.")
                    .filter(|_| !has_alias)
            }),
        }
    }

    /// Whether a home pod's address means something else on the peer.
    fn has_other_address(&self, address: IpAddr) -> bool {
        let status = self.peer.status.as_ref();
        let Some(tunnel) = status.and_then(|status| status.tunnel.as_ref()) else {
            let network = status.and_then(|status| condition::find(&status.conditions, condition::NETWORK_READY));
            return network.is_some_and(|network| network.reason == Reason::RangesOverlap);
        };
        let mut aliased = tunnel.home.ranges.iter().filter(|range| range.range != range.alias);
        aliased.any(|range| range.range.parse::<ipnet::IpNet>().is_ok_and(|range| range.contains(&address)))
    }

    fn unoffloaded(&self, name: &ServiceName) -> Option<Tie> {
        let namespace = &name.service.namespace;
        self.home.namespace(namespace).filter(|_| namespace != self.namespace)?;
        if self.home.foreign_name(namespace, self.peer).is_some() {
            return None;
        }
        let exists = self.home.services(namespace).iter().any(|service| service.name == name.service.name);
        let named = match (exists, name.is_qualified) {
            (true, _) => format!("Service {}", name.service),
            (false, true) => format!("a Service of namespace {namespace}"),
            (false, false) => return None,
        };
        let flags = match self.home.peers_of(namespace) {
            Some(peers) => peers.iter().fold(String::new(), |flags, peer| format!("{flags} --peer {peer}")),
            None => " --strategy manual".to_owned(),
        };
        let command = format!("spillway offload {namespace}{flags} --peer {}", self.peer_name());
        let fix = format!("To let pods there reach that namespace's Services, run: {command}");
        Some(Tie::new(format!("names {named}, which is not offloaded there"), fix))
    }

    fn inline_volume(&self) -> Option<Tie> {
        let is_copied = |attribute: &String| {
            let plural = ApiResource::from_gvk(&GroupVersionKind::gvk("", "", attribute)).plural;
            self.peer.spec.reflect.iter().any(|kind| kind.resource == plural)
        };
        let is_unbacked = |volume: &&InlineVolume| !volume.attributes.iter().any(is_copied);
        let volume = self.traits.inline_volumes.iter().find(is_unbacked)?;
        let fact = format!("has the inline {} volume {}", volume.source, volume.name);
        self.unless_vouched(SameAsHome::InlineVolumes, fact, "such volumes mount the same storage there")
    }

    fn node_agent(&self) -> Option<Tie> {
        if !self.traits.reads_host_address {
            return None;
        }
        let fact = "reads status.hostIP, as clients of node agents do".to_owned();
        self.unless_vouched(SameAsHome::NodeAgents, fact, "the agents on its nodes may stand in for home's")
    }

    fn mesh(&self) -> Option<Tie> {
        let namespace = self.home.namespace(self.namespace).unwrap_or_default();
        let mode = self.labels.get(DATAPLANE_MODE).or(namespace.labels.get(DATAPLANE_MODE));
        let fact = match self.traits.sidecar {
            Some(sidecar) => format!("has the mesh's sidecar {sidecar}"),
            None if mode.is_some_and(|mode| mode == "ambient") => "is in Istio's ambient mesh".to_owned(),
            None => return None,
        };
        self.unless_vouched(SameAsHome::Mesh, fact, "the mesh covers pods there")
    }

    fn cloud_identity(&self) -> Option<Tie> {
        let account = self.home.account(&Key::new(self.namespace, self.traits.account.as_ref()?));
        if !account.has_gke_identity && !self.traits.wants_gke_metadata {
            return None;
        }
        let fact = "has GKE's workload identity".to_owned();
        self.unless_vouched(SameAsHome::CloudIdentity, fact, "it gets the same identity there")
    }

    /// A Ready pod that home cannot reach would take the place of one that it can.
    fn unproven_path(&self) -> Option<Tie> {
        let network =
            self.peer.status.as_ref().and_then(|own| condition::find(&own.conditions, condition::NETWORK_READY));
        let proof = match (proof(self.peer, condition::PODS_REACHABLE), network) {
            (Proof::Passed, Some(down)) if down.status != "True" => Proof::Inconclusive(down.message.clone()),
            (Proof::Passed, _) => return None,
            (proof, _) => proof,
        };
        let services = self.home.services(self.namespace);
        let service = services.iter().find(|service| {
            service.has_cluster_ip
                && !service.selector.is_empty()
                && crate::k8s::selector::has_all(&service.selector, self.labels)
        })?;
        unproven(proof, format!("backs Service {}, and home is not proven to reach pods there", service.name))
    }

    fn unproven_policies(&self) -> Option<Tie> {
        let proof = Some(proof(self.peer, condition::POLICIES_ENFORCED)).filter(|proof| *proof != Proof::Passed)?;
        let policy = self.home.policy_selecting(self.namespace, self.labels)?;
        let fact = format!("is selected by NetworkPolicy {policy}, and that cluster is not proven to enforce policies");
        let vouching =
            self.unless_vouched(SameAsHome::NetworkPolicies, fact.clone(), "the pod may run there all the same")?;
        let tie = unproven(proof, fact)?;
        Some(Tie { fix: format!("{} {}", tie.fix, vouching.fix), ..tie })
    }
}

/// Home's API and DNS have these names, which lead to the right thing on a peer too.
fn is_of_every_cluster(name: &ServiceName) -> bool {
    matches!(
        (name.service.namespace.as_str(), name.service.name.as_str()),
        ("default", "kubernetes") | ("kube-system", "kube-dns")
    )
}

fn unproven(proof: Proof, fact: String) -> Option<Tie> {
    Some(match proof {
        Proof::Passed => return None,
        Proof::Pending => Tie { fact, fix: "A test is under way.".to_owned(), certainty: Certainty::Pending },
        Proof::Inconclusive(fix) => Tie { fact, fix, certainty: Certainty::Precaution },
        Proof::Failed(fix) => Tie::new(fact, fix),
    })
}
