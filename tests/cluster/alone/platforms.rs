//! Imitations of platforms that change every virtual node at home.

use crate::harness::*;

#[test]
fn on_kind_the_node_has_no_internal_ip_and_logs_still_work() {
    let t = Case::new();
    t.pod("app", &format!("echo hello; {IDLE}"), "{}");
    t.borrow(&t.home, "Node", "nodes", &t.name, "spec: {providerID: 'kind://docker/home/worker'}");
    let shows = |kind: &str| {
        t.home.wait("nodes", &t.node(), |node| {
            items(&node["status"]["addresses"]).iter().map(|address| &address["type"]).eq([kind])
        })
    };
    shows("Hostname");
    until(|| t.home.raw(&format!("{}/app/log", t.home.path("pods"))), |logs| logs.as_deref() == Ok("hello\n")).unwrap();
    t.home.delete("nodes", &t.name);
    shows("InternalIP");
}
