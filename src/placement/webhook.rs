//! The admission webhook for Anywhere and Remote, and the certificate that it keeps for itself.
//! It only adds a scheduling gate; every decision is the placement controller's.

use std::sync::Arc;

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::watch;

use super::plan::admission_patch;
use crate::account::credential::secret_value;
use crate::api::keys;
use crate::cluster::Home;
use crate::k8s::object::{Key, Serialized, uid_of};
use crate::k8s::server::{self, HANDSHAKE_TIMEOUT, Response};
use crate::k8s::{Error, RequeueAfter, Store, WorkQueue, kind};
use crate::tls::{self, Identity, Serving};

const REVIEW_LIMIT: usize = 4 << 20;

/// `name` is that of the Service, of the MutatingWebhookConfiguration and of our Secret.
pub async fn run(home: Arc<Home>, name: String, listener: TcpListener, trusted: watch::Sender<bool>) {
    let (serving, configurations, queue) =
        (Arc::<Serving>::default(), Store::<Serialized>::default(), WorkQueue::new("", "webhook"));
    let (on_configuration, on_secret, secret) =
        (queue.clone(), queue.clone(), Key::new(&home.settings.namespace, &name));
    let _triggers = [
        configurations.subscribe(move |_| on_configuration.add(())),
        home.secrets.subscribe(move |change| on_secret.extend((change.key == secret).then_some(()))),
    ];
    let acceptor = serving.acceptor();
    let connection = |stream| {
        let handshake = tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream));
        async move {
            if let Ok(Ok(stream)) = handshake.await {
                server::converse(stream, review).await;
            }
        }
    };
    let keep = async {
        configurations.listed("").await;
        queue.add(());
        let pass = |()| async {
            let requeue_after = keep_trusted(&home, &name, &serving, &configurations).await?;
            trusted.send_replace(true);
            Ok(requeue_after)
        };
        queue.run(1, pass).await;
    };
    let watch = home.informers.of(kind::WEBHOOKS).fields(&format!("metadata.name={name}")).fill(&configurations);
    tokio::join!(watch, keep, server::serve(listener, connection));
}

async fn keep_trusted(
    home: &Home,
    name: &str,
    serving: &Serving,
    configurations: &Store<Serialized>,
) -> Result<RequeueAfter, Error> {
    let secrets = home.api.of(kind::SECRETS, &home.settings.namespace);
    let Some(configuration) = configurations.get(&Key::global(name)).map(|configuration| configuration.open()) else {
        return Ok(None);
    };
    let secret = match secrets.get(name).await? {
        Some(secret) => secret,
        None => {
            let (certificate, key) = tls::self_signed(vec![format!("{name}.{}.svc", home.settings.namespace)])
                .map_err(|_| Error::Malformed("key"))?;
            // Owned by the configuration, so that it goes when the chart is uninstalled.
            let owner = json!({"apiVersion": kind::WEBHOOKS.api_version, "kind": kind::WEBHOOKS.name, "name": name, "uid": uid_of(&configuration)});
            let data = json!({"tls.crt": STANDARD.encode(certificate), "tls.key": STANDARD.encode(key)});
            secrets.create(&json!({"metadata": {"name": name, "ownerReferences": [owner]}, "type": "kubernetes.io/tls", "data": data})).await?
        }
    };
    let [certificate, key] = ["tls.crt", "tls.key"].map(|key| secret_value(&secret, key).unwrap_or_default());
    serving.set(
        &Identity::from_pem(&certificate, &key)
            .map_err(|_| Error::Malformed("webhook certificate; delete its Secret to get a new one"))?,
    );
    let mut trusting = configuration.clone();
    for webhook in trusting["webhooks"].as_array_mut().into_iter().flatten() {
        webhook["clientConfig"]["caBundle"] = STANDARD.encode(&certificate).into();
    }
    home.api.all(kind::WEBHOOKS).change(None, &configuration, &trusting).await?;
    Ok(None)
}

async fn review(request: Request<Incoming>) -> Response {
    let gate = match request.uri().path() {
        "/anywhere" => keys::ANYWHERE_GATE,
        "/remote" => keys::REMOTE_GATE,
        _ => return server::text(StatusCode::NOT_FOUND, "not found"),
    };
    let Ok(body) = Limited::new(request.into_body(), REVIEW_LIMIT).collect().await else {
        return server::text(StatusCode::PAYLOAD_TOO_LARGE, "a review may be at most 4 MiB");
    };
    let Ok(review) = serde_json::from_slice::<Value>(&body.to_bytes()) else {
        return server::text(StatusCode::BAD_REQUEST, "not an AdmissionReview");
    };
    let mut response = json!({"uid": review["request"]["uid"], "allowed": true});
    if let Some(patch) = admission_patch(&review["request"]["object"], gate) {
        (response["patchType"], response["patch"]) = ("JSONPatch".into(), STANDARD.encode(patch.to_string()).into());
    }
    server::json(&json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}))
}
