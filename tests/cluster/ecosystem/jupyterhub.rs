//! JupyterHub at home, whose KubeSpawner starts a user's server on the peer.

use super::{IMAGE, node_of, offloaded};
use crate::harness::*;

const TOKEN: &str = "a-token-of-the-test";

fn configuration() -> Value {
    json!({
        "JupyterHub": {
            "authenticator_class": "null", "spawner_class": "kubespawner.KubeSpawner",
            "hub_bind_url": "http://0.0.0.0:8081", "hub_connect_url": "http://hub:8081",
            "services": [{"name": "test", "api_token": TOKEN}],
            "load_roles": [{"name": "test", "services": ["test"], "scopes": ["admin:users", "admin:servers", "access:servers"]}],
        },
        "KubeSpawner": {
            "image": IMAGE, "cmd": ["jupyterhub-singleuser", "--allow-root"], "notebook_dir": "/work", "http_timeout": 100,
            "storage_pvc_ensure": true, "storage_class": "spillway", "storage_capacity": "1Mi",
            "volumes": [{"name": "work", "persistentVolumeClaim": {"claimName": "{pvc_name}"}}],
            "volume_mounts": [{"name": "work", "mountPath": "/work"}],
        },
    })
}

#[test]
fn a_users_server_starts_abroad_with_a_claim_and_answers_through_the_proxy() {
    let mut t = offloaded("{}");
    t.site = Site::Peer;
    t.disks(1);
    t.site = Site::Unstated;
    t.home.kubectl(&[
        "create",
        "rolebinding",
        "hub",
        "--clusterrole=edit",
        &format!("--serviceaccount={}:default", t.name),
    ]);
    t.service("hub", "ports: [{port: 8081}]");
    let variables = json!([{"name": "CONFIGURATION", "value": configuration().to_string()}]);
    let start = r#"echo "$CONFIGURATION" >jupyterhub_config.json; exec jupyterhub -f jupyterhub_config.json"#;
    t.pod("hub", start, &format!("main: {{image: '{IMAGE}', env: {variables}}}"));
    assert_eq!(node_of(&t.home.ready("hub")), "home-1");
    let call = |method: &str, path: &str, body: &str| {
        let script = format!(
            "wget -qO- --header='Authorization: token {TOKEN}' --method={method} --body-data='{body}' http://127.0.0.1:8000/{path}"
        );
        until(|| t.home.try_sh("hub", &script), |outcome| outcome.code == 0).out
    };
    call("POST", "hub/api/users/ada", "");
    call("POST", "hub/api/users/ada/server", "");
    assert_eq!(node_of(&t.home.ready("jupyter-ada")), "spillway-peer");
    until(|| yaml(&call("GET", "hub/api/users/ada", "")), |user| user["server"].is_string());
    call("PUT", "user/ada/api/contents/note.txt", r#"{"type": "file", "format": "text", "content": "kept"}"#);
    assert_eq!(t.peer.sh("jupyter-ada", "cat /work/note.txt"), "kept");
    assert_eq!(t.peer.list("persistentvolumeclaims", "")[0]["status"]["phase"], "Bound");
}
