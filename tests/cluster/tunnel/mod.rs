//! The tunnel, in a lab of its own: home and peer have the same ranges and no route, third has its own range.
//! These tests change the network between the clusters, so they run one at a time.

mod dialling;
mod standby;

use crate::harness::*;
use crate::monitoring::Prometheus;
use crate::newer_set::NewerSet;
use standby::End;

const NODES: [&str; 4] = ["home-1", "home-2", "peer-1", "peer-2"];
const NO_UDP: &str = "meta l4proto udp";
const NOTHING_NEW: &str = "ct state new";
/// Serves its name, its caller's address, and two megabytes.
const SERVER: &str = "mkdir /tmp/cgi-bin; printf '#!/bin/sh\\necho; echo $REMOTE_ADDR' >/tmp/cgi-bin/who; chmod +x /tmp/cgi-bin/who; \
    seq 300000 >/tmp/large; hostname >/tmp/index.html; httpd -p 0.0.0.0:8080 -h /tmp; trap 'exit 0' TERM; sleep 3600 & wait";

fn walls(t: &Case, home: &[&str], peer: &[&str], reason: &str) {
    let mut peer = peer.to_vec();
    if dial_out::SUITE_WAY.is_some() {
        peer.push(dial_out::NO_NEW_TCP);
    }
    for (cluster, matches) in [("home", home), ("peer", &peer)] {
        lab(&[&["wall", cluster], matches].concat());
    }
    t.reason("NetworkReady", reason);
}

/// A home that takes no connections, and a peer that takes only those to its API.
fn walled_off() -> Case {
    let t = Case::new();
    walls(&t, &[NOTHING_NEW], &[NO_UDP], "TunnelOverAPIServer");
    t
}

/// One server on each node of both clusters, named after it, with a Service each.
fn servers(t: &Case, nodes: &[&str]) {
    for node in nodes {
        t.service(&format!("to-{node}"), &format!("{{selector: {{app: {node}}}, ports: [{{name: http, port: 80, targetPort: 8080}}, {{name: udp, port: 69, targetPort: 6969, protocol: UDP}}]}}"));
        let cluster = if node.starts_with("home") { &t.home } else { &t.peer };
        let resource = format!("lab.test/{node}");
        cluster.patch(
            "nodes",
            &format!("{node}/status"),
            &format!("status: {{capacity: {{{resource}: '99'}}, allocatable: {{{resource}: '99'}}}}"),
        );
        let spec = if node.starts_with("home") { "{nodeSelector: null, tolerations: null}" } else { "{}" };
        t.pod(node, SERVER, &format!("{{main: {{resources: {{limits: {{{resource}: 1}}}}}}, spec: {spec}}}"));
    }
    for node in nodes {
        t.home.wait("pods", node, |pod| holds(pod, "Ready") && pod["status"]["podIP"].is_string());
    }
}

/// The address of a server that works on the cluster of `from`.
fn address(t: &Case, from: &str, to: &str) -> String {
    let cluster = if from.starts_with("home") { &t.home } else { &t.peer };
    let listed = || {
        cluster
            .list("endpointslices", &format!("kubernetes.io/service-name=to-{to}"))
            .iter()
            .find_map(|slice| slice["endpoints"][0]["addresses"][0].as_str().map(str::to_owned))
    };
    until(listed, Option::is_some).unwrap()
}

fn assert_large_transfers(t: &Case, one: &str, other: &str) {
    for (from, to) in [(one, other), (other, one)] {
        t.home.sees(from, &format!("timeout 30 wget -qO- http://to-{to}/large | tail -n 1"), "300000");
    }
}

fn on_node(node: &str, script: &str) -> String {
    lab(&["in", node, "sh", "-c", script])
}

/// Busybox has no UDP server, so the receiver's count of datagrams to closed ports is the witness.
fn assert_udp(t: &Case, from: &str, to: &str) {
    let received = "awk '/^Udp: [0-9]/ { print $3 }' /proc/net/snmp";
    let before = t.home.sh(to, received);
    until(
        || {
            (t.home.try_sh(from, &format!("timeout 1 nslookup -port=69 x. $(nslookup -type=a to-{to} | awk '/^Address/ {{ a = $2 }} END {{ print a }}')")), t.home.sh(to, received))
        },
        |(_, now)| *now != before,
    );
}

#[test]
fn pods_with_the_same_ranges_talk_through_the_api_server_alone() {
    let t = walled_off();
    servers(&t, &NODES);
    for (from, to) in
        NODES.iter().flat_map(|from| NODES.map(|to| (*from, to))).filter(|(from, to)| from[..4] != to[..4])
    {
        t.home.fetches(from, &format!("to-{to}"), to);
        t.home.fetches(from, &format!("{}:8080/cgi-bin/who", address(&t, from, to)), &address(&t, to, from));
        t.home.sh(from, &format!("ping -c 1 -W 20 -s 3000 {}", address(&t, from, to)));
    }
    assert_udp(&t, "home-1", "peer-2");
    assert_udp(&t, "peer-1", "home-2");
    let [at_home, abroad] =
        [&t.home, &t.peer].map(|cluster| text(&cluster.get("pods", "peer-2")["status"]["podIP"]).to_owned());
    assert!(
        at_home.starts_with("248.")
            && abroad.starts_with("10.1.")
            && at_home.split('.').skip(2).eq(abroad.split('.').skip(2)),
        "{at_home} {abroad}"
    );
    assert_eq!(on_node("home-2", &format!("curl -s --noproxy '*' --max-time 20 {at_home}:8080")), "peer-2");
    t.home.sees(
        "peer-1",
        "timeout 3 wget -qO- http://$KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT 2>&1 | grep -o 400",
        "400",
    );

    t.pod("advertiser", IDLE, "main: {env: [{name: IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]}");
    assert_contains(&t.home.event("advertiser", "AddressIsAliased"), "disjoint ranges");
    until(|| spillway("status").ok(), |status| status.contains("tunnel over APIServer, round trip"));
    Prometheus::scraping(&t, "app.kubernetes.io/component=operator")
        .answers_dashboard("peer", |query| query.contains("spillway_tunnel"));
}

#[test]
fn each_side_reaches_only_what_it_should() {
    let (t, private) = (walled_off(), Case::at(Site::Home));
    servers(&t, &["home-1", "peer-1"]);
    private.pod("private", SERVE, "{}");
    private.peer.make("Namespace", &private.name, "{}");
    until(
        || {
            private.peer.try_create(merged(
                private.template("private", SERVE, "{}"),
                &yaml("{kind: Pod, metadata: {name: private}}"),
            ))
        },
        Result::is_ok,
    )
    .unwrap();
    let layout = &t.home.get("foreignclusters", "peer")["status"]["tunnel"];
    for (client, server, side, cluster) in
        [("peer-1", "home-1", "home", &private.home), ("home-1", "peer-1", "peer", &private.peer)]
    {
        t.home.fetches(client, &format!("to-{server}"), server);
        let network: Vec<_> = text(&layout[side]["ranges"][0]["alias"]).split('.').take(2).collect();
        let aliased = |real: &str| network.iter().copied().chain(real.split('.').skip(2)).collect::<Vec<_>>().join(".");
        let (pod, transit) =
            (aliased(text(&cluster.ready("private")["status"]["podIP"])), text(&layout[side]["transit"]));
        let gateway = aliased(text(
            &cluster.within("").list("pods", "app.kubernetes.io/component=gateway")[0]["status"]["podIP"],
        ));
        let targets = format!("{pod}:8080 {gateway}:9090 {}:10250 {transit}:9090", aliased("10.1.1.1"));
        assert_eq!(t.home.sh(client, &format!("for target in {targets}; do (timeout 3 nc ${{target%:*}} ${{target#*:}} -e true && echo $target) & done; wait")), "");
    }
    // Any pod at home, such as an ingress controller, may call a foreign pod.
    private.home.fetches("private", &format!("to-peer-1.{}", t.name), "peer-1");

    let kubeconfig =
        decode(&t.home.within("spillway-system").get("secrets", "spillway-peer-peer")["data"]["kubeconfig"]);
    let account = Api::from_file(t.file("account", kubeconfig).as_ref()).within(&gateway_namespace(&t));
    for target in ["spillway-gateway-0", "spillway-gateway-0/log", "other/portforward"] {
        assert!(account.try_get("pods", target).unwrap_err().starts_with("403"));
    }
    private.peer.delete("namespaces", &private.name);
}

#[test]
fn only_this_homes_pods_call_home_from_the_peer() {
    let t = Case::new();
    let tenant = Case::plain(Site::Home);
    servers(&t, &["home-1", "peer-1", "peer-2"]);
    tenant.peer.make("Namespace", &tenant.name, "{}");
    let stranger = merged(tenant.template("stranger", IDLE, "{}"), &yaml("{kind: Pod, metadata: {name: stranger}}"));
    until(|| tenant.peer.try_create(stranger.clone()), Result::is_ok).unwrap();
    tenant.peer.ready("stranger");
    let server = address(&t, "peer-1", "home-1");
    let layout = t.home.get("foreignclusters", "peer")["status"]["tunnel"].take();
    let home_api = text(&layout["home"]["transit"]);
    let reached = format!(
        "for target in '{server} 8080' '{home_api} 443'; do (timeout 2 nc $target -e true && echo $target) & done; wait"
    );
    let assert_only_ours_call = |first_caller: &str, source: &str| {
        t.home.fetches("peer-1", "to-home-1/cgi-bin/who", source);
        assert_eq!(t.home.sh("peer-1", &reached).lines().count(), 2);
        assert_eq!(tenant.peer.sh("stranger", &reached), "");
        // It calls once, as its first act.
        let script = format!("time -p wget -qO- http://{server}:8080");
        t.pod(first_caller, &script, "spec: {restartPolicy: Never}");
        t.home.phase(first_caller, "Succeeded");
        let log = t.home.kubectl(&["logs", first_caller]);
        note(&format!(
            "a new {first_caller} pod's first call: {}",
            log.lines().find(|line| line.starts_with("real")).unwrap()
        ));
    };
    assert_only_ours_call("plain", &address(&t, "home-1", "peer-1"));
    assert_eq!(on_node("peer-1", &format!("curl -s --noproxy '*' --max-time 2 {server}:8080; true")), "");

    // kube-proxy sets this mark for node ports, and for every Service under masqueradeAll.
    let marking = "ip daddr 240.0.0.0/5 meta mark set meta mark or 0x4000";
    for node in ["peer-1", "peer-2"] {
        on_node(
            node,
            &format!("nft 'table ip marking {{ chain c {{ type filter hook forward priority -1; {marking}; }}; }}'"),
        );
    }
    assert_only_ours_call("masqueraded", text(&layout["peer"]["transit"]));
    // The active gateway is on only one of the two nodes, so a call from the other crosses the network between them.
    t.home.fetches("peer-2", "to-home-1/cgi-bin/who", text(&layout["peer"]["transit"]));
    for node in ["peer-1", "peer-2"] {
        on_node(node, "nft delete table ip marking");
    }

    // An Ingress opens its backends to its controller, and a node port to all, but nothing else.
    let ingress = "{metadata: {annotations: {spillway.dev/reflect: 'true'}}, spec: {defaultBackend: {service: {name: to-home-1, port: {number: 80}}}}}";
    t.home.make("Ingress", "web", ingress);
    tenant.peer.sees("stranger", &reached, &format!("{server} 8080"));
    t.home.delete("ingresses", "web");
    tenant.peer.sees("stranger", &reached, "");
    t.home.patch("services", "to-home-1", "metadata: {annotations: {spillway.dev/foreign-type: NodePort}}");
    let door = t.peer.wait("services", "to-home-1", |copy| copy["spec"]["type"] == "NodePort");
    let node = t.peer.get("nodes", "peer-2")["status"]["addresses"][0]["address"].take();
    let call =
        format!("curl -s --noproxy '*' --max-time 2 {}:{}; true", text(&node), door["spec"]["ports"][0]["nodePort"]);
    until(|| on_node("peer-1", &call), |answer| answer.contains("home-1"));
    tenant.peer.delete("namespaces", &tenant.name);
}

#[test]
fn an_agent_works_beside_the_sets_of_a_newer_nft() {
    let t = Case::new();
    servers(&t, &["home-1", "peer-1"]);
    let device = on_node("peer-1", "ls /sys/class/net | grep spv");
    let newer = NewerSet::on("peer-1");
    on_node("peer-1", &format!("ip link del {device}"));
    t.home.fetches("peer-1", "to-home-1/cgi-bin/who", &address(&t, "home-1", "peer-1"));
    drop(newer);
    assert_contains(&on_node("peer-1", &format!("nft list table ip {device}")), "ip saddr @callers snat to");
}

#[test]
fn the_tunnels_pods_get_pull_secrets_only_from_their_own_cluster() {
    let t = Case::new();
    let system = t.home.within("spillway-system");
    let secret = |owner| {
        format!("{{type: kubernetes.io/dockerconfigjson, stringData: {{.dockerconfigjson: '{{\"{owner}\": 1}}'}}}}")
    };
    t.borrow(&system, "Secret", "secrets", "registry", &secret("home"));
    // While it is paused, the operator is not rolled.
    system.patch(
        "deployments",
        "spillway",
        "spec: {paused: true, template: {spec: {imagePullSecrets: [{name: registry}]}}}",
    );
    let peer = format!(
        "peer peer --peer-kubeconfig @peer --network tunnel --no-canary --peer-pull-secret {}/registry",
        t.name
    );
    spillway(&peer).says(1, "the peer has no Secret");
    t.peer.make("Secret", "registry", &secret("peer"));
    spillway(&peer).ok();
    system.patch("deployments", "spillway", "spec: {paused: false, template: {spec: {imagePullSecrets: null}}}");

    let ends =
        [("home", t.home.within("spillway-network"), "spillway"), ("peer", t.peer.within(&gateway_namespace(&t)), "")];
    for (owner, end, priority_class) in ends {
        let copy = end.get("secrets", "spillway-pull-registry");
        assert_eq!(decode(&copy["data"][".dockerconfigjson"]), format!("{{\"{owner}\": 1}}"));
        for (plural, name) in [("statefulsets", "spillway-gateway"), ("daemonsets", "spillway-agent")] {
            let pod = end.get(plural, name)["spec"]["template"]["spec"].take();
            assert_eq!(pod["imagePullSecrets"], yaml("[{name: spillway-pull-registry}]"));
            assert_eq!(text(&pod["priorityClassName"]), priority_class);
        }
    }
}

fn gateway_namespace(t: &Case) -> String {
    format!("spillway-network-{}", text(&t.home.get("foreignclusters", &t.foreign_cluster)["status"]["account"]))
}

#[test]
fn the_transport_follows_the_network_and_a_small_mtu_does_no_harm() {
    let t = walled_off();
    servers(&t, &["home-2", "peer-2"]);
    for node in NODES {
        on_node(
            node,
            "ip link set eth0 mtu 1400; nft 'table ip noicmp { chain out { type filter hook postrouting priority 0; oifname eth0 ip protocol icmp drop; }; }'",
        );
    }
    let behind_nat: [(&[&str], &[&str], _); 3] = [
        (&[NOTHING_NEW], &[], "TunnelOverUDP"),
        (&[NO_UDP], &[NO_UDP], "TunnelOverAPIServer"),
        (&[], &["meta l4proto udp ct direction original"], "TunnelOverUDP"),
    ];
    for (home, peer, reason) in behind_nat {
        walls(&t, home, peer, reason);
        assert_large_transfers(&t, "home-2", "peer-2");
    }
    for node in NODES {
        on_node(node, "ip link set eth0 mtu 1500; nft delete table ip noicmp");
    }
    spillway("doctor peer").says(0, "cross the tunnel, over UDP");
}

#[test]
fn forwarding_outlives_outages_and_mends_itself() {
    let t = Case::new();
    walls(&t, &[], &[], "TunnelOverUDP");
    servers(&t, &["home-1", "peer-1"]);
    let layout = t.home.get("foreignclusters", "peer")["status"]["tunnel"].clone();
    let works = || t.home.fetches("home-1", "to-peer-1", "peer-1");
    works();

    let stopped = stop_operator();
    lab(&["wall", "peer", "tcp dport 6443"]);
    let active = name_of(&End::at_home(&t).active()).to_owned();
    until(
        || t.home.raw(&format!("/api/v1/namespaces/spillway-network/pods/{active}:9090/proxy/links/peer")).unwrap(),
        |report| report.contains(r#""trouble":""#),
    );
    works();
    lab(&["wall", "peer"]);
    drop(stopped);

    for wipe in [
        "ip route flush proto 83",
        "nft delete table ip $(ls /sys/class/net | grep spv)",
        "ip link del $(ls /sys/class/net | grep spv)",
    ] {
        on_node("home-1", wipe);
        t.home.fetches("home-1", "to-peer-1/cgi-bin/who", &address(&t, "peer-1", "home-1"));
    }
    assert_eq!(t.home.get("foreignclusters", "peer")["status"]["tunnel"], layout);

    let end = t.peer.within(&gateway_namespace(&t));
    end.patch("statefulsets", "spillway-gateway", "spec: {replicas: 0}");
    t.reason("NetworkReady", "TunnelDown");
    for (cluster, service) in [(&t.home, "to-peer-1"), (&t.peer, "to-home-1")] {
        until(
            || cluster.list("endpointslices", &format!("kubernetes.io/service-name={service}")),
            |slices| slices.iter().all(|slice| items(&slice["endpoints"]).is_empty()),
        );
    }
    end.patch("statefulsets", "spillway-gateway", "spec: {replicas: 2}");
    works();
    t.home.fetches("peer-1", "to-home-1", "home-1");
}

#[test]
fn a_disjoint_peer_keeps_its_addresses_reaches_the_other_and_leaves_no_trace() {
    let node_state = || {
        on_node(
            "third-1",
            "ls /sys/class/net | grep spv; ip route show table all proto 83; ip rule show pref 83; nft list tables | grep spv; true",
        )
    };
    spillway("peer third --peer-kubeconfig @third")
        .says(4, "Pod traffic does not get through between the clusters. Route");
    spillway("peer third --peer-kubeconfig @third --network tunnel").says(0, "in both directions");
    let mut t = Case::on("third");
    t.configure("network: {foreignPodRanges: [10.3.0.0/20]}");
    t.offload("strategy: Manual");
    t.home.patch("namespaceoffloadings", "offloading", "spec: {peerSelector: null}");
    t.service("third", "selector: {app: advertiser}");
    t.pod(
        "advertiser",
        &format!("echo $IP >/tmp/address; {SERVER}"),
        "main: {env: [{name: IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]}",
    );
    (t.foreign_cluster, t.peer) = ("peer".to_owned(), Api::of("peer").within(&t.name));
    servers(&t, &["home-1", "peer-1"]);
    t.home.fetches("home-1", "$(timeout 3 wget -qO- http://third/address):8080", "advertiser");
    t.home.fetches("advertiser", "to-home-1/cgi-bin/who", text(&t.home.get("pods", "advertiser")["status"]["podIP"]));
    t.home.fetches("advertiser", "to-peer-1", "peer-1");
    t.home.fetches("peer-1", "third", "advertiser");
    assert_contains(&node_state(), "10.1.0.0/16");

    spillway("unpeer third --peer-kubeconfig @third").ok();
    until(node_state, String::is_empty);
    until(
        || on_node("home-1", "ip route show proto 83"),
        |routes| !routes.contains("10.3.") && routes.contains("248."),
    );
}

#[test]
fn replies_take_the_tunnel_where_the_cni_gives_a_pod_a_routing_table_of_its_own() {
    let t = Case::new();
    servers(&t, &["home-2", "peer-1"]);
    // EKS does this for a pod on a secondary interface.
    let rule =
        format!("pref 1536 from {} to 240.0.0.0/4 lookup 2", text(&t.home.get("pods", "home-2")["status"]["podIP"]));
    on_node("home-2", &format!("ip route replace blackhole default table 2; ip rule add {rule}"));
    t.home.fetches("peer-1", "to-home-2", "home-2");
    on_node("home-2", &format!("ip rule del {rule}"));
}

#[test]
fn the_addresses_that_home_shows_for_foreign_pods_work_from_every_pod() {
    let (t, nodes) = (walled_off(), ["home-1", "peer-1", "peer-2"]);
    servers(&t, &nodes);
    let status = t.home.get("pods", "peer-1")["status"].take();
    t.service("by-hand", "selector: null");
    t.home.make("EndpointSlice", "by-hand", &format!(
        "{{metadata: {{labels: {{kubernetes.io/service-name: by-hand}}}}, addressType: IPv4, ports: [{{name: http, port: 8080}}], endpoints: [{{addresses: [{}]}}]}}",
        status["podIP"]
    ));
    for from in nodes {
        for field in ["podIP", "hostIP"] {
            t.home.fetches(from, &format!("{}:8080", text(&status[field])), "peer-1");
        }
        t.home.fetches(from, "by-hand", "peer-1");
    }
}
