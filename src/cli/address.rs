//! The way to a peer that is stored for the operator, which need not be the way that its admin takes.

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};

use super::access::Connected;
use crate::account::invitation::Invitation;
use crate::k8s::names::is_loopback;
use crate::operator::options::https_url;
use crate::reflection::plan::ROOT_CA;

const AUTHORITY: &str = "certificate-authority-data";

#[derive(clap::Args)]
pub struct Address {
    /// The peer's API server as the operator reaches it, where the kubeconfig's address will not do
    #[arg(long, value_name = "URL", value_parser = https_url)]
    pub peer_server: Option<String>,
    /// The CA certificate of that address [default: the kubeconfig's, and the peer's own]
    #[arg(long, value_name = "FILE", value_parser = read_authority, requires = "peer_server")]
    peer_ca: Option<String>,
    /// The cluster entry that works now, which earlier flags may have shaped.
    #[arg(skip)]
    pub known: Option<Value>,
}

fn read_authority(file: &str) -> Result<String, String> {
    let pem = std::fs::read(file).map_err(|error| format!("cannot read it: {error}"))?;
    crate::tls::expiry_of(&pem).map(|_| STANDARD.encode(pem)).ok_or_else(|| "it holds no PEM certificate".to_owned())
}

impl Address {
    pub fn is_given(&self) -> bool {
        self.peer_server.is_some() || self.known.is_some()
    }

    pub fn apply(&self, invitation: &mut Invitation) {
        // At the admin's own address, the admin's CA is the fresher one.
        if let Some(known) = self.known.as_ref().filter(|known| known["server"] != invitation.cluster["server"]) {
            invitation.cluster = known.clone();
        }
        match (&self.peer_server, &self.peer_ca) {
            (Some(server), Some(authority)) => invitation.cluster = json!({"server": server, AUTHORITY: authority}),
            (Some(server), None) => invitation.redirect(server),
            (None, _) => {}
        }
    }

    /// The admin's way to the cluster, without their credential or their own machine's proxy. `is_gateway` means that
    /// their address is an access gateway's, such as Rancher's, whose certificate and name say nothing of the peer.
    pub async fn of_admin(
        &self,
        Connected { api, config, stated_proxy, .. }: &Connected,
        is_gateway: bool,
    ) -> Result<Value> {
        let pem = |der: &Vec<u8>| {
            let body = STANDARD.encode(der);
            let lines: Vec<_> = body.as_bytes().chunks(64).map(String::from_utf8_lossy).collect();
            format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"))
        };
        let mut roots = config.root_cert.as_ref().map(|roots| roots.iter().map(pem).collect::<String>());
        let own = api.namespaced::<ConfigMap>("kube-system").get(ROOT_CA).await?;
        let own = own.and_then(|map| map.data?.remove("ca.crt")).filter(|_| self.peer_server.is_some());
        if is_gateway {
            return Ok(json!({AUTHORITY: own.map(|own| STANDARD.encode(own))}));
        }
        // Without roots of its own the kubeconfig relies on the public ones, which ours would replace.
        roots.iter_mut().zip(own).for_each(|(roots, own)| roots.push_str(&own));
        Ok(json!({
            "server": config.cluster_url.to_string().trim_end_matches('/'),
            AUTHORITY: roots.map(|roots| STANDARD.encode(roots)),
            "insecure-skip-tls-verify": config.accept_invalid_certs.then_some(true),
            "tls-server-name": config.tls_server_name,
            "proxy-url": stated_proxy.as_ref().filter(|proxy| !proxy.contains('@') && !is_loopback(proxy)),
        }))
    }
}
