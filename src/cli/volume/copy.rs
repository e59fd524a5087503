//! `spillway volume copy`.

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::{
    PersistentVolumeClaim, PersistentVolumeClaimSpec, Pod, Secret, VolumeResourceRequirements,
};
use k8s_openapi::api::storage::v1::StorageClass;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde_json::json;

use super::location::{HOME, Locator, own_site};
use super::pods::{Helper, Image};
use super::stream;
use super::stream::{Interrupted, mebibytes};
use crate::api::{NamespaceOffloading, keys};
use crate::cli::access::Access;
use crate::cli::installed::Installed;
use crate::cli::output::{Tone, say};
use crate::cli::parsers;
use crate::k8s::Cluster;
use crate::k8s::names::enumerate;
use crate::k8s::object::{MetaExt, named};
use crate::k8s::resources::parse_quantity;
use crate::model::claim::is_our_class;
use crate::model::claim::location::Location;
use crate::model::claim::location::Source;
use crate::model::claim::location::same_data;
use crate::model::node::partition::peer_in_name;
use crate::model::pod::Phase;
use crate::model::pod::references::ephemeral_claim;
use crate::volume_copy::Report;

const TRIES: u32 = 4;

#[derive(clap::Args)]
pub struct Options {
    /// The claim to read
    claim: String,
    /// The claim to make. On a peer it has this name too
    new_claim: String,
    /// Where to make it: home, or a peer
    #[arg(long, value_name = "SITE", value_parser = parsers::peer_name)]
    to: String,
    /// Read the data that the claim has on this site [default: where its own volume is]
    #[arg(long, value_name = "SITE", value_parser = parsers::peer_name)]
    from: Option<String>,
    /// The new claim's class at home [default: Spillway's for a peer, else the source's or the default one]
    #[arg(long, value_name = "NAME")]
    storage_class: Option<String>,
    /// The new claim's size [default: the source's]
    #[arg(long, value_name = "QUANTITY", value_parser = size)]
    size: Option<String>,
    /// The new claim's access mode [default: the source's]
    #[arg(long, value_name = "MODE", value_parser = ["ReadWriteOnce", "ReadWriteMany", "ReadWriteOncePod"])]
    access_mode: Option<String>,
    /// Copy even while a pod may write to the source. The copy is then no snapshot of one moment
    #[arg(long, visible_alias = "force")]
    allow_writers: bool,
    /// The helpers' image [default: the operator's]
    #[arg(long)]
    image: Option<String>,
    /// A Secret in the claim's namespace that pulls that image; may be repeated. It is sent to a peer that runs a helper
    #[arg(long, value_name = "NAME")]
    pull_secret: Vec<String>,
}

fn size(text: &str) -> Result<String, &'static str> {
    parse_quantity(text).filter(|amount| *amount > 0).map(|_| text.to_owned()).ok_or("use a quantity such as 100Gi")
}

fn as_peer(site: &str) -> Option<&str> {
    Some(site).filter(|site| *site != HOME)
}

pub async fn run(access: &Access, options: Options) -> Result<()> {
    let (namespace, api) = (access.chosen_namespace(None).await?, access.home().await?.api);
    let (Options { claim, new_claim, to, .. }, claims) =
        (&options, api.namespaced::<PersistentVolumeClaim>(&namespace));
    ensure!(claim != new_claim, "the new claim needs another name than the source");
    let source = claims
        .get(claim)
        .await?
        .with_context(|| format!("there is no claim {claim} in {namespace}; -n names another namespace"))?;
    let location = Locator::for_claim(&api, &source).await?.locate(&source);
    let from = source_site(&options, &source, &location)?;
    for peer in [&from, to].into_iter().filter_map(|site| as_peer(site)) {
        let offloading = api.namespaced::<NamespaceOffloading>(&namespace).get(keys::OFFLOADING_NAME).await?;
        let is_there = offloading.is_some_and(|offloading| offloading.foreign_namespace(peer).is_some());
        ensure!(
            is_there,
            "{namespace} is not offloaded to a peer {peer}. `spillway status` lists the peers, and `spillway offload` adds one"
        );
    }
    let pods = api.namespaced::<Pod>(&namespace);
    let writers: Vec<_> = pods
        .list()
        .await?
        .into_iter()
        .filter(|pod| writes(pod, claim, &from))
        .filter_map(|pod| pod.metadata.name)
        .collect();
    ensure!(
        writers.is_empty() || options.allow_writers,
        "{claim} may be written by {}. Stop them, or pass --allow-writers",
        enumerate(writers)
    );
    let image = image(&api, access, &namespace, &options).await?;
    let origin = format!("{claim} {} on {from}", source.metadata.uid());
    match claims.metadata(new_claim).await? {
        Some(earlier)
            if earlier.annotation(keys::COPY_OF) == Some(&origin)
                && earlier.annotation(keys::COPY_UNFINISHED) == Some(to) => {}
        Some(_) => bail!(
            "the claim {new_claim} exists, and is not this copy left unfinished. Choose another name, or delete it"
        ),
        None => drop(claims.create(&new(&api, &options, &source, &from, origin).await?).await?),
    }
    let helpers = [Helper::new(new_claim, claim, as_peer(&from)), Helper::new(new_claim, new_claim, as_peer(to))];
    let copied = tokio::select! {
        copied = copy(&api, &namespace, &helpers, &image, access) => copied,
        _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
    };
    if copied.is_ok() {
        claims.merge(new_claim, None, json!({"metadata": {"annotations": {keys::COPY_UNFINISHED: null}}})).await?;
    }
    if let Err(error) =
        tokio::try_join!(helpers[0].remove(&pods, access.timeout), helpers[1].remove(&pods, access.timeout))
    {
        say(Tone::Warning, &format!("{error:#}"));
    }
    say(
        Tone::Good,
        &format!(
            "{new_claim} on {to} has {}.",
            copied.with_context(|| format!("{new_claim} is not finished; the same command goes on with it"))?
        ),
    );
    if as_peer(to).is_some() {
        let mut named = same_data(&source.metadata).unwrap_or_default();
        named.insert(to.clone(), new_claim.clone());
        let value = named.iter().map(|(peer, name)| format!("{peer}={name}")).collect::<Vec<_>>().join(",");
        say(
            Tone::Note,
            &format!(
                "To let the pods of {claim} use it: kubectl -n {namespace} annotate --overwrite pvc {claim} {}={value}",
                keys::SAME_DATA
            ),
        );
    }
    Ok(())
}

fn source_site(
    Options { claim, from, .. }: &Options,
    source: &PersistentVolumeClaim,
    location: &Location,
) -> Result<String> {
    ensure!(!location.is_unfinished, "{claim} is itself a copy that is not finished");
    ensure!(
        source.spec.as_ref().and_then(|spec| spec.volume_mode.as_deref()) != Some("Block"),
        "{claim} is a block volume, which has no files"
    );
    let own = own_site(source, location);
    let site = from.as_deref().or(own).with_context(|| {
        format!("{claim} is not bound to a volume. If its data is on a peer, name that with --from")
    })?;
    let has_data = Some(site) == own
        || as_peer(site).and_then(|peer| location.on(peer)).is_some_and(|source| source != Source::Own);
    ensure!(has_data, "{claim} has no data on {site}; `spillway volume list` shows where it has");
    Ok(site.to_owned())
}

/// Whether the pod has the claim's data on this site mounted for writing.
fn writes(pod: &Pod, claim: &str, site: &str) -> bool {
    let Some((spec, node)) = pod.spec.as_ref().and_then(|spec| Some((spec, spec.node_name.as_deref()?))) else {
        return false;
    };
    let is_writable = |volume: &str| {
        let mut mounts = spec
            .containers
            .iter()
            .chain(spec.init_containers.iter().flatten())
            .flat_map(|container| &container.volume_mounts)
            .flatten();
        mounts.any(|mount| mount.name == volume && mount.read_only != Some(true))
    };
    let is_its = |volume: &k8s_openapi::api::core::v1::Volume| match &volume.persistent_volume_claim {
        Some(source) => source.claim_name == claim && source.read_only != Some(true),
        None => volume.ephemeral.is_some() && ephemeral_claim(pod.metadata.name(), &volume.name) == claim,
    };
    peer_in_name(node).unwrap_or(HOME) == site
        && !Phase::of(pod).is_final()
        && spec.volumes.iter().flatten().any(|volume| is_its(volume) && is_writable(&volume.name))
}

async fn image(api: &Cluster, access: &Access, namespace: &str, options: &Options) -> Result<Image> {
    const NO_IMAGE: &str = "cannot find the operator's image; pass --image";
    let secrets = api.namespaced::<Secret>(namespace);
    for name in &options.pull_secret {
        // A pod may name a Secret that its maker cannot read, so only a plain absence is an error.
        ensure!(!matches!(secrets.metadata(name).await, Ok(None)), "there is no Secret {name} in {namespace}");
    }
    let pull_secrets = options.pull_secret.clone();
    if let Some(name) = options.image.clone() {
        return Ok(Image { name, pull_secrets, home_pull_secrets: Vec::new() });
    }
    let operator = Installed::read(api, &access.operator_namespace).await.context(NO_IMAGE)?;
    // The operator's Secrets are not copied here, where the namespace's users could read them.
    let mut home_pull_secrets = Vec::new();
    for name in operator.pull_secrets {
        if matches!(secrets.metadata(&name).await, Ok(Some(_))) {
            home_pull_secrets.push(name);
        }
    }
    Ok(Image { name: operator.image.context(NO_IMAGE)?, pull_secrets, home_pull_secrets })
}

async fn new(
    api: &Cluster,
    options: &Options,
    source: &PersistentVolumeClaim,
    from: &str,
    origin: String,
) -> Result<PersistentVolumeClaim> {
    let (spec, is_abroad) = (source.spec.clone().unwrap_or_default(), as_peer(&options.to).is_some());
    let mut ours = api.all::<StorageClass>().list().await?;
    ours.retain(is_our_class);
    let is_ours = |class: &String| ours.iter().any(|own| own.metadata.name() == class);
    let own_class = spec
        .storage_class_name
        .filter(|class| !class.is_empty() && is_ours(class) == is_abroad && (is_abroad || from == HOME));
    let class = options
        .storage_class
        .clone()
        .or(own_class)
        .or_else(|| ours.first().filter(|_| is_abroad)?.metadata.name.clone());
    ensure!(
        class.as_ref().is_some_and(is_ours) == is_abroad,
        "a claim on a peer, and none at home, needs a StorageClass of Spillway's. Name one with --storage-class"
    );
    let capacity = source
        .status
        .as_ref()
        .and_then(|status| status.capacity.clone())
        .or(spec.resources.and_then(|resources| resources.requests));
    let size = options.size.clone().map(Quantity).or_else(|| capacity?.remove("storage"));
    let mut modes =
        options.access_mode.clone().map_or_else(|| spec.access_modes.unwrap_or_default(), |mode| vec![mode]);
    // The helper must be able to write.
    modes.extend(modes.iter().all(|mode| mode == "ReadOnlyMany").then(|| "ReadWriteOnce".to_owned()));
    let mut metadata = named(&options.new_claim);
    metadata.annotate(keys::COPY_OF, origin);
    metadata.annotate(keys::COPY_UNFINISHED, &options.to);
    if is_abroad {
        metadata.annotate(keys::FOREIGN_NAME, &options.new_claim);
    }
    let resources =
        VolumeResourceRequirements { requests: size.map(|size| [("storage".to_owned(), size)].into()), limits: None };
    let spec = PersistentVolumeClaimSpec {
        storage_class_name: class,
        access_modes: Some(modes),
        resources: Some(resources),
        ..PersistentVolumeClaimSpec::default()
    };
    Ok(PersistentVolumeClaim { metadata, spec: Some(spec), status: None })
}

/// Gives what was copied, in words.
async fn copy(
    api: &Cluster,
    namespace: &str,
    [from, to]: &[Helper<'_>; 2],
    image: &Image,
    access: &Access,
) -> Result<String> {
    let (pods, mut tries, mut has_mismatched) = (api.namespaced::<Pod>(namespace), 0, false);
    loop {
        // New pods make sure that no earlier receiver still writes.
        tokio::try_join!(from.start(&pods, image, access.timeout), to.start(&pods, image, access.timeout))?;
        tries += 1;
        let fault = match stream::transfer(api, namespace, [&from.name, &to.name], access.timeout).await {
            Ok(Report::Verified { entries, bytes, checksum }) => {
                ensure!(
                    checksum.len() == 64 && checksum.chars().all(|digit| digit.is_ascii_hexdigit()),
                    "the pod {} reports a checksum that is no SHA-256",
                    to.name
                );
                return Ok(format!("{entries} entries and {}, verified by the SHA-256 {checksum}", mebibytes(bytes)));
            }
            Ok(_) if std::mem::replace(&mut has_mismatched, true) => {
                bail!(
                    "the checksums differ again. The source is being written, or the new volume does not keep owners, modes, times or links"
                )
            }
            Ok(_) => "the checksums differ, so the copy starts over".to_owned(),
            Err(error) if error.is::<Interrupted>() && tries < TRIES => error.to_string(),
            Err(error) => return Err(error),
        };
        say(Tone::Warning, &format!("Trying again: {fault}."));
    }
}
