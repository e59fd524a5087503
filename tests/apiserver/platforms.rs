//! Imitations of the platforms in docs/platforms.md.

use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;

use crate::harness::*;

const POLICY: (&str, &str) = ("ValidatingAdmissionPolicy", "validatingadmissionpolicies");
const BINDING: (&str, &str) = ("ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings");

/// Has the peer refuse to create what this case's account sends, unless the expression holds.
fn demand(t: &Case, resource: &str, expression: &str) {
    let policy = json!({"spec": {
        "matchConditions": [{"name": "own", "expression": format!("request.userInfo.username.contains('{}')", t.name)}],
        "matchConstraints": {"resourceRules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": [resource]}]},
        "validations": [{"expression": expression}],
    }});
    t.borrow(&t.peer, POLICY.0, POLICY.1, &t.name, &policy.to_string());
    t.borrow(
        &t.peer,
        BINDING.0,
        BINDING.1,
        &t.name,
        &format!("spec: {{policyName: {}, validationActions: [Deny]}}", t.name),
    );
}

/// Like Rancher's: its own CA, a path prefix, and one token of its own. Also gives the admin's kubeconfig for it.
fn access_gateway(t: &Case) -> (servers::Server, String) {
    let ((acceptor, certificate), admin) = (servers::tls(&[]), t.peer.client());
    let server = servers::tcp(0, move |stream| {
        let (handshake, admin) = (acceptor.accept(stream), admin.clone());
        async move {
            let service = hyper::service::service_fn(async |request: http::Request<hyper::body::Incoming>| {
                let (mut head, body) = request.into_parts();
                if head.headers.remove("authorization").is_none_or(|token| token != "Bearer the-gateways") {
                    return http::Response::builder().status(401).body(Full::default());
                }
                head.uri = head.uri.to_string().strip_prefix("/k8s/clusters/x").unwrap().parse().unwrap();
                let body = body.collect().await.unwrap().to_bytes();
                let (head, body) = admin.send(http::Request::from_parts(head, body.into())).await.unwrap().into_parts();
                http::Response::builder().status(head.status).body(Full::new(body.collect().await.unwrap().to_bytes()))
            });
            if let Ok(stream) = handshake.await {
                hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service).await.ok();
            }
        }
    });
    let cluster = json!({"server": format!("https://127.0.0.1:{}/k8s/clusters/x", server.port), "certificate-authority-data": encode(certificate)});
    let kubeconfig = json!({
        "current-context": "x", "contexts": [{"name": "x", "context": {"cluster": "x", "user": "x"}}],
        "clusters": [{"name": "x", "cluster": cluster}], "users": [{"name": "x", "user": {"token": "the-gateways"}}],
    });
    (server, t.file("gateway", kubeconfig.to_string()))
}

#[test]
fn a_peer_behind_rancher_is_peered_at_its_own_address() {
    let mut t = Case::plain(Site::Peer);
    t.foreign_cluster.clone_from(&t.name);
    let (_gateway, admin) = access_gateway(&t);
    demand(
        &t,
        "namespaces",
        "authorizer.group('management.cattle.io').resource('projects').check('updatepsa').allowed()",
    );
    let invite = |flags: &str| spillway(&format!("invite {} --kubeconfig {admin} {flags}", t.name));
    invite("").says(1, "own address as --peer-server");
    // An address that this machine cannot reach is proven by impersonation.
    invite(&format!("--peer-server https://127.0.0.1:{}", servers::free_port())).says(0, "BEGIN SPILLWAY");
    invite("--peer-server https://127.0.0.1:1 --peer-ca /dev/null").says(2, "no PEM certificate");
    let stated =
        invite(&format!("--peer-server https://127.0.0.1:1 --peer-ca {}", lab_file("home/ca.crt").display())).ok();
    let objects = yaml(&spillway(&format!("peer x --invitation {} --dry-run -o json", t.file("stated", stated))).ok());
    assert_contains(
        &decode(&objects["items"][0]["data"]["kubeconfig"]).replace([' ', '\n'], ""),
        &encode(std::fs::read(lab_file("home/ca.crt")).unwrap()),
    );

    spillway(&format!("peer {} --peer-kubeconfig {admin} --no-canary", t.name)).says(0, "caps tokens at 48 h");
    t.offload("strategy: Manual");
}

#[test]
fn a_pod_from_openshift_runs_on_openshift() {
    let t = Case::with_own_peer(Site::Peer, "");
    t.configure("node: {labels: {node.openshift.io/os_id: rhcos}}");
    t.offload("strategy: Manual");
    let name = "openshift-service-ca.crt";
    for (cluster, data) in [(&t.peer, "theirs"), (&t.home, "ours")] {
        let metadata = "{annotations: {service.beta.openshift.io/inject-cabundle: 'true'}}";
        cluster.make("ConfigMap", name, &format!("{{metadata: {metadata}, data: {{ca: {data}}}}}"));
    }
    let spec = format!(
        "{{securityContext: {{fsGroup: 1000630000}}, volumes: [{{name: ca, projected: {{sources: [{{configMap: {{name: {name}}}}}]}}}}]}}"
    );
    let main = "{securityContext: {runAsUser: 1000630000}}";
    t.pod(
        "app",
        IDLE,
        &format!("{{metadata: {{annotations: {{openshift.io/scc: restricted-v2}}}}, spec: {spec}, main: {main}}}"),
    );
    let pod = t.peer.exists("pods", "app");
    assert!(!pod.to_string().contains("1000630000") && !pod.to_string().contains("openshift.io/scc"), "{pod}");
    let copy =
        t.peer.get("configmaps", text(&pod["spec"]["volumes"][0]["projected"]["sources"][0]["configMap"]["name"]));
    assert!(copy["data"]["ca"] == "ours" && !copy.to_string().contains("inject-cabundle"), "{copy}");
}

#[test]
fn on_gke_the_node_is_marked_as_none_of_the_clouds_and_shows_homes_version() {
    let t = Case::with_own_peer(Site::Peer, "");
    let real = "{spec: {providerID: 'gce://project/zone/one'}, status: {nodeInfo: {kubeletVersion: v1.35.1-gke.1}}}";
    t.borrow(&t.home, "Node", "nodes", &t.name, real);
    let node = t.home.wait("nodes", &t.node(), |node| node["status"]["nodeInfo"]["kubeletVersion"] == "v1.35.1-gke.1");
    assert_eq!(node["spec"]["providerID"], format!("spillway://{}", t.node()));
    assert_eq!(node["metadata"]["labels"]["components.gke.io/gke-unmanaged-node"], "true");
}

#[test]
fn a_pod_behind_a_cloud_load_balancer_stays_home_and_says_why() {
    let t = Case::plain(Site::Unstated);
    t.offload("strategy: Overflow");
    let away = "nodeSelector: {spillway.dev/peer: peer}";
    t.pod(
        "tied",
        IDLE,
        &format!("spec: {{{away}, readinessGates: [{{conditionType: target-health.elbv2.k8s.aws/web}}]}}"),
    );
    assert_contains(&t.home.event("tied", "TiedToHome"), "target-health.elbv2.k8s.aws/web");
    t.pod("free", IDLE, &format!("spec: {{{away}}}"));
    t.peer.exists("pods", "free");
    assert!(t.home.get("pods", "tied")["spec"]["nodeName"].is_null());
}

#[test]
fn a_pod_tolerates_the_taint_of_the_resource_that_it_asks_for() {
    let t = Case::new();
    let (resource, labels) = (format!("lab.test/{}", t.name), "{kubernetes.io/os: linux, kubernetes.io/arch: amd64}");
    let status = format!("{{allocatable: {{{resource}: 1, pods: 1}}, conditions: [{{type: Ready, status: 'True'}}]}}");
    let spec = format!("{{taints: [{{key: {resource}, value: present, effect: NoSchedule}}]}}");
    t.borrow(
        &t.peer,
        "Node",
        "nodes",
        &t.name,
        &format!("{{metadata: {{labels: {labels}}}, spec: {spec}, status: {status}}}"),
    );
    t.pod("train", IDLE, &format!("main: {{resources: {{limits: {{{resource}: 1}}}}}}"));
    t.pod("plain", IDLE, "{}");
    let tolerates = |pod| t.peer.exists("pods", pod)["spec"]["tolerations"].to_string().contains(&resource);
    assert_eq!(["train", "plain"].map(tolerates), [true, false]);
}

#[test]
fn a_tunnel_without_pod_ranges_fails_at_once_and_names_the_flags() {
    let t = Case::with_own_peer(Site::Peer, "");
    // The tunnel has no use for these, so they stand for nodes without a podCIDR.
    t.configure("network: {foreignPodRanges: ['fd00::/64']}");
    let peer = format!("peer {} --peer-kubeconfig @peer --network tunnel", t.name);
    spillway(&peer).says(1, "--peer-pod-ranges");
    spillway(&format!("{peer} --home-pod-ranges 10.7.0.0/16 --peer-pod-ranges 10.8.0.0/16 --timeout 1s"))
        .says(3, "timed out");
    let tunnel =
        t.home.wait("foreignclusters", &t.name, |peer| peer["status"]["tunnel"].is_object())["status"]["tunnel"].take();
    assert_eq!(["home", "peer"].map(|side| text(&tunnel[side]["ranges"][0]["range"])), ["10.7.0.0/16", "10.8.0.0/16"]);
}
