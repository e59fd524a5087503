//! The CLI takes the kubeconfigs that kubectl takes.

use crate::harness::*;

fn admin() -> Value {
    yaml(&std::fs::read_to_string(lab_file("home/kubeconfig")).unwrap())
}

fn with_user(t: &Case, user: &Value) -> String {
    let mut kubeconfig = admin();
    kubeconfig["users"][0]["user"] = user.clone();
    t.file("user", kubeconfig.to_string())
}

/// The token of an account that may do anything.
fn token(t: &Case) -> String {
    let subject = format!("{{kind: ServiceAccount, name: default, namespace: {}}}", t.name);
    let binding = format!("{{roleRef: {{kind: ClusterRole, name: cluster-admin}}, subjects: [{subject}]}}");
    t.borrow(&t.home, "ClusterRoleBinding", "clusterrolebindings", &t.name, &binding);
    until(
        || t.home.kubectl(&["auth", "can-i", "--list", &format!("--as=system:serviceaccount:{}:default", t.name)]),
        |rights| rights.contains("*.*"),
    );
    t.home.kubectl(&["create", "token", "default"])
}

#[test]
fn leftovers_and_empty_values_are_passed_over_and_faults_are_named() {
    let t = Case::plain(Site::Peer);
    let status =
        |list: &str, flags: &[&str]| run(tool("spillway").env("KUBECONFIG", list).arg("status").args(flags), "");
    let (mut untidy, home) = (admin(), lab_file("home/kubeconfig").display().to_string());
    untidy["contexts"].as_array_mut().unwrap().extend(
        items(&yaml("[{name: old, context: {user: x}}, {name: '', context: {cluster: '', user: ''}}]")).to_vec(),
    );
    untidy["clusters"][0]["cluster"] =
        json!({"server": format!("https://{}", api_address("home")), "certificate-authority": "home/ca.crt"});
    status(&t.file("untidy", untidy.to_string()), &[]).says(0, "PEERS");
    let emptied = t.file("emptied", "{apiVersion: v1, kind: Config, current-context: '', contexts: null}");
    status(&format!("{emptied}:{home}"), &["--context", "", "--kubeconfig", ""]).says(0, "PEERS");
    run(tool("spillway").env("HTTPS_PROXY", "http://127.0.0.1:1").arg("status"), "").says(0, "PEERS");

    untidy["clusters"][0]["cluster"]["server"] = api_address("home").into();
    status(&t.file("bare", untidy.to_string()), &[]).says(1, "must start with https://");
    let broken = status(&t.file("broken", "users:\n- name: a\n  user: {token: 'hunter2\n"), &[]);
    assert!(broken.code == 1 && broken.err.contains("at line") && !broken.err.contains("hunter2"), "{broken:?}");
}

#[test]
fn a_credential_plugin_runs_once() {
    let t = Case::plain(Site::Peer);
    let credential = json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": token(&t)}});
    let (answer, runs) = (t.file("answer", credential.to_string()), t.file("runs", ""));
    let exec = json!({"apiVersion": credential["apiVersion"], "command": "sh", "args": ["-c", format!("echo ran >>{runs}; cat {answer}")], "interactiveMode": "Never"});
    spillway(&format!("status --kubeconfig {}", with_user(&t, &json!({"exec": exec})))).says(0, "PEERS");
    assert_eq!(std::fs::read_to_string(runs).unwrap(), "ran\n");
}

#[test]
fn an_expired_oidc_token_is_refreshed() {
    let (t, port) = (Case::plain(Site::Peer), std::sync::Arc::new(std::sync::OnceLock::<u16>::new()));
    let (fresh, known) = (token(&t), port.clone());
    let (issuer, certificate) = servers::https(move |_, _| {
        std::future::ready(Some(
            json!({"token_endpoint": format!("https://127.0.0.1:{}/token", known.wait()), "id_token": fresh}),
        ))
    });
    port.set(issuer.port).unwrap();
    // The middle part says {"exp":1}.
    let config = json!({
        "idp-issuer-url": format!("https://127.0.0.1:{}", issuer.port), "client-id": "c", "client-secret": "s",
        "refresh-token": "r", "id-token": "e30.eyJleHAiOjF9.e30",
    });
    let kubeconfig = with_user(&t, &json!({"auth-provider": {"name": "oidc", "config": config}}));
    let mut command = tool("spillway");
    run(command.env("SSL_CERT_FILE", t.file("issuer", certificate)).args(["status", "--kubeconfig", &kubeconfig]), "")
        .says(0, "PEERS");
}
