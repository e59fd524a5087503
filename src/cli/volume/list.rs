//! `spillway volume list`.

use anyhow::Result;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, Pod};
use k8s_openapi::api::storage::v1::StorageClass;
use serde::Serialize;

use crate::api::{ForeignCluster, NamespaceOffloading};
use crate::cli::access::Access;
use crate::cli::output::{self, Format, printable};
use crate::k8s::Cluster;
use crate::k8s::names::enumerate;
use crate::k8s::object::MetaExt;
use crate::nodes::plan::partition::peer_of;
use crate::placement::plan::pod_info::PodInfo;
use crate::storage::plan::{self as storage, ClaimState, Location, Site};

pub const HOME: &str = "home";
const NO_SUCH_PEER: &str = "NoSuchPeer";

#[derive(clap::Args)]
pub struct Options {
    /// Print for a program to read
    #[arg(long, short, value_enum)]
    output: Option<Format>,
}

#[derive(Serialize)]
pub struct Volume {
    namespace: String,
    name: String,
    sites: Vec<Holder>,
    /// Each peer that runs one of its pods gets an empty claim.
    cache: bool,
    pods: Vec<User>,
}

#[derive(Serialize)]
struct Holder {
    site: String,
    /// The name of the claim there that holds the same data, unless this is the claim's own volume.
    #[serde(rename = "sameData", skip_serializing_if = "Option::is_none")]
    same_data: Option<String>,
    state: &'static str,
}

#[derive(Serialize)]
struct User {
    name: String,
    /// `None` while it is not bound.
    site: Option<String>,
}

pub async fn run(access: &Access, options: Options) -> Result<()> {
    let volumes = gather(&access.home().await?.api, access.namespace.as_deref()).await?;
    output::print(
        &options
            .output
            .map_or_else(|| Ok(render(&volumes)), |format| format.render(&serde_json::json!({"volumes": volumes})))?,
    )
}

pub async fn locate(api: &Cluster, claim: &PersistentVolumeClaim) -> Result<Location> {
    let class = claim.spec.as_ref().and_then(|spec| spec.storage_class_name.as_deref()).unwrap_or_default();
    let (classes, volumes) = (api.all::<StorageClass>(), api.all::<PersistentVolume>());
    let (class, volume) =
        tokio::try_join!(classes.get(class), volumes.get(storage::bound_volume(claim).unwrap_or_default()))?;
    Ok(Location::of(claim, class.as_ref(), volume.as_ref()))
}

/// The claims of one namespace, or of all that are offloaded.
pub async fn gather(api: &Cluster, only: Option<&str>) -> Result<Vec<Volume>> {
    let offloadings =
        only.map_or_else(|| api.all::<NamespaceOffloading>(), |namespace| api.namespaced(namespace)).list_raw().await?;
    let mut claims =
        only.map_or_else(|| api.all::<PersistentVolumeClaim>(), |namespace| api.namespaced(namespace)).list().await?;
    let offloading_of = |claim: &PersistentVolumeClaim| {
        offloadings.iter().find(|offloading| offloading.metadata.namespace == claim.metadata.namespace)
    };
    claims.retain(|claim| only.is_some() || offloading_of(claim).is_some());
    if claims.is_empty() {
        return Ok(Vec::new());
    }
    let (classes, bound) = (api.all::<StorageClass>().list().await?, api.all::<PersistentVolume>().list().await?);
    let bound: std::collections::HashMap<_, _> = bound.iter().map(|volume| (volume.metadata.name(), volume)).collect();
    let peers = match api.all::<ForeignCluster>().list_metadata().await {
        Err(error) if error.code() == Some(403) => None,
        peers => Some(peers?),
    };
    let is_peer = |name: &str| peers.as_ref().is_none_or(|peers| peers.iter().any(|peer| peer.name() == name));
    let mut volumes = Vec::new();
    for beside in claims.chunk_by(|one, other| one.metadata.namespace == other.metadata.namespace) {
        let offloading =
            offloading_of(&beside[0]).and_then(|offloading| offloading.parse::<NamespaceOffloading>().ok());
        let pods = api
            .namespaced::<Pod>(beside[0].metadata.namespace())
            .fields("status.phase!=Succeeded,status.phase!=Failed");
        let pods = pods.list_as::<PodInfo>().await?;
        for claim in beside {
            let class = classes
                .iter()
                .find(|class| claim.spec.as_ref().is_some_and(|spec| spec.storage_class_name == class.metadata.name));
            let location =
                Location::of(claim, class, storage::bound_volume(claim).and_then(|name| bound.get(name).copied()));
            volumes.push(Volume::of(claim, &location, offloading.as_ref(), &pods, &is_peer));
        }
    }
    Ok(volumes)
}

impl Volume {
    fn of(
        claim: &PersistentVolumeClaim,
        location: &Location,
        offloading: Option<&NamespaceOffloading>,
        pods: &[PodInfo],
        is_peer: &dyn Fn(&str) -> bool,
    ) -> Self {
        let own = match &location.site {
            Site::Peer(peer) => Some(peer.as_str()),
            Site::Home | Site::AnyPeer => storage::bound_volume(claim).map(|_| HOME),
        };
        let state = if location.is_unfinished { ClaimState::Unfinished } else { ClaimState::Bound };
        let others = location.same_data.iter().filter(|(peer, _)| Some(peer.as_str()) != own).map(|(peer, name)| {
            let state =
                ClaimState::parse(offloading.and_then(|offloading| offloading.peer_status(peer)?.claims.get(name)));
            let state = if is_peer(peer) { state.name() } else { NO_SUCH_PEER };
            Holder { site: peer.clone(), same_data: Some(name.clone()), state }
        });
        let users = pods.iter().filter(|pod| pod.claims.iter().any(|name| **name == *claim.metadata.name()));
        let user = |pod: &PodInfo| User {
            name: pod.key.name.clone(),
            site: pod.node.as_deref().map(|node| peer_of(node).unwrap_or(HOME).to_owned()),
        };
        Self {
            namespace: claim.metadata.namespace().to_owned(),
            name: claim.metadata.name().to_owned(),
            sites: own
                .map(|site| Holder { site: site.to_owned(), same_data: None, state: state.name() })
                .into_iter()
                .chain(others)
                .collect(),
            cache: location.is_cache,
            pods: users.map(user).collect(),
        }
    }

    /// What whoever empties this peer should know about the claim, if anything.
    pub fn warning(&self, peer: &str) -> Option<String> {
        let (Self { namespace, name, .. }, holder) = (self, self.sites.iter().find(|holder| holder.site == peer)?);
        let is_elsewhere =
            self.cache || self.sites.iter().any(|other| other.site != peer && other.state == ClaimState::Bound.name());
        let tied = if self.pods.is_empty() {
            String::new()
        } else {
            format!(", which ties {} to it", enumerate(self.pods.iter().map(|pod| &pod.name)))
        };
        let fix = format!("To copy it: spillway volume copy -n {namespace} {name} NEW_CLAIM --from {peer} --to SITE");
        (!is_elsewhere && holder.state == ClaimState::Bound.name())
            .then(|| format!("Only {peer} has the data of claim {namespace}/{name}{tied}. {fix}"))
    }

    /// The peer's own claim that holds the same data, if there is one.
    pub fn same_data_on(&self, peer: &str) -> Option<&str> {
        self.sites
            .iter()
            .find(|holder| holder.site == peer && holder.state != ClaimState::Missing.name())?
            .same_data
            .as_deref()
    }
}

fn render(volumes: &[Volume]) -> String {
    let row = |volume: &Volume| {
        let holder = |Holder { site, same_data, state }: &Holder| {
            let state = match *state {
                NO_SUCH_PEER => " (no such peer)".to_owned(),
                state if state == ClaimState::Bound.name() => String::new(),
                state => format!(" ({})", state.to_lowercase()),
            };
            format!("{site}{}{state}", same_data.as_ref().map(|name| format!("={name}")).unwrap_or_default())
        };
        let sites: Vec<_> =
            volume.sites.iter().map(holder).chain(volume.cache.then(|| "a cache on any peer".to_owned())).collect();
        let pods = enumerate(
            volume.pods.iter().map(|pod| format!("{} ({})", pod.name, pod.site.as_deref().unwrap_or("waiting"))),
        );
        [volume.namespace.clone(), volume.name.clone(), sites.join(", "), pods]
            .map(|cell| if cell.is_empty() { "none".to_owned() } else { cell })
    };
    let rows: Vec<_> = std::iter::once(["NAMESPACE", "CLAIM", "DATA", "PODS"].map(str::to_owned))
        .chain(volumes.iter().map(row))
        .collect();
    let [first, second, third] = [0, 1, 2].map(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    rows.iter()
        .map(|[namespace, name, sites, pods]| {
            printable(&format!("{namespace:first$}  {name:second$}  {sites:third$}  {pods}\n"))
        })
        .collect()
}
