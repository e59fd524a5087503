//! What a pod knows of itself, and how it reaches the home API.

use crate::harness::*;

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const VAULT: &str = "{main: {volumeMounts: [{name: v, mountPath: /vault}]}, spec: {volumes: [{name: v, projected: {sources: [{serviceAccountToken: {path: token, audience: vault, expirationSeconds: 600}}]}}]}}";

/// The pod dials; TLS is spoken from here, with nothing but what the pod was given.
fn ask_api(t: &Case, pod: &str, host: &str, port: &str, path: &str) -> Value {
    let [token, authority] = ["token", "ca.crt"].map(|file| t.home.sh(pod, &format!("cat {ACCOUNT}/{file}")));
    let _dialler =
        Background::start(&mut t.home.command(&["exec", pod, "--", "nc", "-ll", "-p", "7000", "-e", "nc", host, port]));
    t.home.sees(pod, "netstat -ltn | grep -c :7000", "1");
    let mut forward = Background::start(&mut t.home.command(&["port-forward", pod, ":7000"]));
    let local = forward.line().split(' ').nth(2).unwrap().to_owned();
    let mut curl = tool("curl");
    curl.args([
        "-sS",
        "--noproxy",
        "*",
        "--cacert",
        &t.file("ca", authority),
        "--connect-to",
        &format!("::{local}"),
        "-H",
        &format!("Authorization: Bearer {token}"),
        &format!("https://{host}:{port}{path}"),
    ]);
    let answer = until(|| run(&mut curl, ""), |outcome| outcome.code == 0);
    serde_json::from_str(&answer.out).unwrap_or_else(|_| panic!("{answer:?}"))
}

parity! {
    fn the_downward_api_shows_the_home_pod_and_follows_it(t) {
        t.home.make("ServiceAccount", "robot", "{}");
        let fields = ["metadata.name", "metadata.namespace", "metadata.uid", "spec.nodeName", "spec.serviceAccountName", "metadata.annotations['argocd.argoproj.io/x']", "status.podIP"];
        let variables: Vec<_> = fields.iter().enumerate().map(|(index, path)| json!({"name": format!("V{index}"), "valueFrom": {"fieldRef": {"fieldPath": path}}})).collect();
        let files = ["labels", "annotations"].map(|map| json!({"path": map, "fieldRef": {"fieldPath": format!("metadata.{map}")}}));
        let mounts = yaml("[{name: self, mountPath: /self}, {name: v, mountPath: /all}, {name: v, mountPath: /own, subPathExpr: $(V2)}]");
        let volumes = json!([{"name": "self", "downwardAPI": {"items": files}}, {"name": "v", "emptyDir": {}}]);
        let patch = json!({"metadata": {"annotations": {"argocd.argoproj.io/x": "$(V0)"}}, "main": {"env": variables, "volumeMounts": mounts}, "spec": {"serviceAccountName": "robot", "volumes": volumes}});
        t.pod("app", IDLE, &patch.to_string());
        let pod = t.home.ready("app");
        assert_eq!(t.home.sh("app", "echo $V0 $V1 $V2 $V3 $V4 $V5 $V6 $(ls /all)").split(' ').collect::<Vec<_>>(), ["app", &t.name, uid_of(&pod), &t.node(), "robot", "$(V0)", text(&pod["status"]["podIP"]), uid_of(&pod)]);
        t.home.patch("pods", "app", r#"metadata: {labels: {tier: gold}, annotations: {note: "a \"b\"\nc"}}"#);
        t.home.sees("app", "cat /self/labels", "app=\"app\"\ntier=\"gold\"");
        t.home.sees("app", "grep -v ^kubernetes.io/config /self/annotations", "argocd.argoproj.io/x=\"$(V0)\"\nnote=\"a \\\"b\\\"\\nc\"");
    }

    fn every_pod_name_works(t) {
        // Any longer, and no kubelet can make the folder for its logs.
let long = format!("{}-{}", "a".repeat(62), "b".repeat(130));
        for (name, hostname) in [(long.as_str(), "a".repeat(62)), ("with.dots", "with.dots".to_owned())] {
            t.pod(name, IDLE, "metadata: {labels: {app: x}}");
            t.home.ready(name);
            assert_eq!(t.home.sh(name, "hostname"), hostname);
            t.home.delete("pods", name);
        }
        t.home.replicas("x", 0);
    }

    fn a_client_in_the_pod_reaches_the_home_api_with_tls_verified(t) {
        t.home.make("ServiceAccount", "robot", "{}");
        t.home.make("Role", "robot", "rules: [{apiGroups: [''], resources: [pods], verbs: [get]}]");
        t.home.make("RoleBinding", "robot", "{roleRef: {kind: Role, name: robot}, subjects: [{kind: ServiceAccount, name: robot}]}");
        let pod = t.pod("app", IDLE, "spec: {serviceAccountName: robot}");
        t.home.ready("app");
        let given = t.home.sh("app", &format!("echo $KUBERNETES_SERVICE_HOST $KUBERNETES_SERVICE_PORT $(cat {ACCOUNT}/namespace)"));
        let [host, port, namespace] = given.split(' ').collect::<Vec<_>>()[..] else { panic!("{given}") };
        assert_eq!(uid_of(&ask_api(t, "app", host, port, &format!("/api/v1/namespaces/{namespace}/pods/app"))), uid_of(&pod));
    }

    fn projected_tokens_keep_their_audience_life_and_binding(t) {
        let pod = t.pod("app", IDLE, VAULT);
        t.pod("bare", IDLE, "spec: {automountServiceAccountToken: false}");
        t.home.ready("app");
        let claims = claims_of(&t.home.sh("app", "cat /vault/token"));
        assert_eq!((&claims["iss"], &claims["aud"], &claims["kubernetes.io"]["pod"]["uid"]), (&json!("https://home.lab.test"), &json!(["vault"]), &pod["metadata"]["uid"]));
        assert_eq!(claims["exp"].as_i64().unwrap() - claims["iat"].as_i64().unwrap(), 600);
        t.home.ready("bare");
        assert_eq!(t.home.sh("bare", &format!("[ -e {ACCOUNT} ] || echo none")), "none");
    }
}

#[test]
fn tokens_are_renewed_when_their_secret_says_so() {
    let t = Case::new();
    t.pod("app", IDLE, VAULT);
    t.home.ready("app");
    let (first, secret) = (t.home.sh("app", "cat /vault/token"), t.peer.list("secrets", "").remove(0));
    let due: jiff::Timestamp = text(&secret["metadata"]["annotations"]["spillway.dev/renew-at"]).parse().unwrap();
    assert!(claims_of(&first)["exp"].as_i64().unwrap() - due.as_second() > 200);
    // The time is kept on the Secret, not in the operator, which is why a restart cannot lose it.
    t.peer.patch(
        "secrets",
        name_of(&secret),
        &format!(
            "metadata: {{annotations: {{spillway.dev/renew-at: '{:.0}'}}}}",
            jiff::Timestamp::now() + jiff::SignedDuration::from_secs(3)
        ),
    );
    until(|| t.home.sh("app", "cat /vault/token"), |token| *token != first);
}

#[test]
fn the_peer_decides_on_tokens_address_and_accounts() {
    let t = Case::with_own_peer(Site::Peer, "");
    t.configure("homeApi: {sendTokens: false, server: 'https://198.18.1.1:6443'}");
    t.offload("{strategy: Manual}");
    t.peer.make("ServiceAccount", "cloud", "{}");
    t.pod("app", IDLE, "{}");
    t.pod("guest", IDLE, "metadata: {annotations: {spillway.dev/foreign-service-account: cloud}}");
    t.home.ready("app");
    assert_eq!(
        t.home.sh("app", &format!("echo $KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT $(ls {ACCOUNT})")),
        "198.18.1.1:6443 ca.crt namespace"
    );
    assert_contains(&t.home.event("app", "TokensWithheld"), "sendTokens");
    assert!(t.peer.list("secrets", "").is_empty());

    t.home.ready("guest");
    let claims = claims_of(&t.home.sh("guest", &format!("cat {ACCOUNT}/token")));
    assert_eq!(
        (text(&claims["iss"]), text(&claims["kubernetes.io"]["serviceaccount"]["name"])),
        ("https://peer.lab.test", "cloud")
    );
    assert_eq!(t.home.sh("guest", "echo $KUBERNETES_SERVICE_HOST"), "10.96.0.1");
}
