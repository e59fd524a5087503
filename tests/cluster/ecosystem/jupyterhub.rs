//! JupyterHub at home, whose KubeSpawner starts a user's server on the peer.

use super::{apply, example, node_of, offloaded};
use crate::harness::*;

const TOKEN: &str = "a-token-of-the-test";

#[test]
fn a_users_server_starts_abroad_with_a_claim_and_answers_through_the_proxy() {
    let mut t = offloaded("{}");
    t.site = Site::Peer;
    t.disks(1);
    t.site = Site::Unstated;
    t.home.make("Secret", "hub", &format!("stringData: {{token: {TOKEN}}}"));
    apply(&t.home, &example("jupyterhub", "jupyterhub-kubespawner:6.1"));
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
