//! Volumes that would mean something else on the peer: tokens, the root CA, the downward API and claims.

use k8s_openapi::api::core::v1::{
    DownwardAPIVolumeFile, KeyToPath, PersistentVolumeClaimVolumeSource, SecretProjection, Volume, VolumeProjection,
};

use super::downward::Downward;
use super::home::ephemeral_claim;
use super::spec::Destination;
use crate::api::keys;
use crate::reflection::plan::ROOT_CA;
use crate::tokens;
use crate::tokens::plan::Token;

/// The volume that home's admission added for the pod's service account.
pub fn is_default_token(volume_name: &str) -> bool {
    volume_name.starts_with("kube-api-access-")
}

/// Each cluster overwrites the root CA in every namespace, so home's travels under another name.
pub fn rename_root_ca(name: &mut String) {
    if name == ROOT_CA {
        keys::HOME_CA.clone_into(name);
    }
}

pub fn translate(volume: &mut Volume, destination: &Destination, downward: &mut Downward) {
    let home = downward.home;
    volume.config_map.iter_mut().for_each(|source| rename_root_ca(&mut source.name));
    volume.downward_api.iter_mut().for_each(|source| redirect_all(&mut source.items, downward));
    if volume.ephemeral.take().is_some() {
        volume.persistent_volume_claim = Some(PersistentVolumeClaimVolumeSource {
            claim_name: ephemeral_claim(super::name(home), &volume.name),
            read_only: None,
        });
    }
    if let Some(claim) = &mut volume.persistent_volume_claim
        && let Some(foreign) = destination.claims.get(&claim.claim_name)
    {
        claim.claim_name.clone_from(foreign);
    }
    let Some(sources) = volume.projected.as_mut().and_then(|projected| projected.sources.as_mut()) else { return };
    for source in sources.iter_mut() {
        source.config_map.iter_mut().for_each(|source| rename_root_ca(&mut source.name));
        source.downward_api.iter_mut().for_each(|source| redirect_all(&mut source.items, downward));
        if let Some(token) = source.service_account_token.take_if(|_| tokens::plan::foreign_account(home).is_none())
            && tokens::plan::may_send(destination.peer)
        {
            let file = KeyToPath { key: Token::of(&token).key(), path: token.path, mode: None, user: token.user };
            source.secret = Some(SecretProjection {
                name: tokens::plan::secret_name(home),
                items: Some(vec![file]),
                optional: None,
            });
        }
    }
    sources.retain(|source| *source != VolumeProjection::default());
}

fn redirect_all(files: &mut Option<Vec<DownwardAPIVolumeFile>>, downward: &mut Downward) {
    files.iter_mut().flatten().for_each(|file| downward.redirect(file.field_ref.as_mut()));
}
