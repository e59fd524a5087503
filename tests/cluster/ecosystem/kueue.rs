//! Kueue at home with a flavor for each site, and on the peer through `queue`.

use std::process::Command;

use super::{install_definitions, offloaded, tools_file};
use crate::harness::*;
use crate::jobs::group;

/// Runs Kueue for this case's namespace, under a root of its own because it reads a certificate from /etc.
fn kueue(t: &Case, cluster: &Api, flavors: &[(&str, &str, &str)]) -> Background {
    install_definitions(cluster, "kueue/source/config/components/crd/bases");
    let (root, port) = (lab_file(&format!("{}-kueue", t.name)), servers::free_port());
    run(Command::new(project_file("scripts/rootfs")).arg(tools_file("bin/kueue")).arg(&root), "").ok();
    let (made, certificates) =
        (rcgen::generate_simple_self_signed([servers::ADDRESS.to_owned()]).unwrap(), "etc/kueue/metrics/certs");
    let namespace = json!({"matchLabels": {"kubernetes.io/metadata.name": t.name}});
    let configuration = json!({
        "apiVersion": "config.kueue.x-k8s.io/v1beta2", "kind": "Configuration",
        "health": {"healthProbeBindAddress": "0"}, "metrics": {"bindAddress": "0"}, "leaderElection": {"leaderElect": false},
        "webhook": {"host": servers::ADDRESS, "port": port, "certDir": format!("/{certificates}")}, "internalCertManagement": {"enable": false},
        "integrations": {"frameworks": ["batch/job", "pod"]}, "managedJobsNamespaceSelector": namespace,
        "featureGates": {"VisibilityOnDemand": false},
    });
    std::fs::create_dir_all(root.join(certificates)).unwrap();
    for (name, content) in [
        (format!("{certificates}/tls.crt"), made.cert.pem()),
        (format!("{certificates}/tls.key"), made.signing_key.serialize_pem()),
        ("configuration".to_owned(), configuration.to_string()),
        ("credential".to_owned(), cluster.kubectl(&["config", "view", "--flatten"])),
    ] {
        std::fs::write(root.join(name), content).unwrap();
    }
    let arguments = ["/bin/kueue", "--config=/configuration", "--kubeconfig=/credential"];
    let running =
        Background::start_logging(Command::new("chroot").arg(&root).args(arguments), &t.file("kueue.log", ""));

    let hook = |group: &str, kind: &str| {
        json!({
            "name": format!("{kind}.kueue.lab.test"), "sideEffects": "None", "admissionReviewVersions": ["v1"], "namespaceSelector": namespace,
            "clientConfig": {"url": format!("https://{}:{port}/mutate-{group}-v1-{kind}", servers::ADDRESS), "caBundle": encode(made.cert.pem())},
            "rules": [{"apiGroups": [group], "apiVersions": ["v1"], "resources": [format!("{kind}s")], "operations": ["CREATE"]}],
        })
    };
    let hooks = json!({"webhooks": [hook("", "pod"), hook("batch", "job")]}).to_string();
    t.borrow(cluster, "MutatingWebhookConfiguration", "mutatingwebhookconfigurations", &t.name, &hooks);
    let quota = |(name, spec, cpu): &(&str, &str, &str)| {
        cluster.try_make("ResourceFlavor", name, &format!("spec: {{{spec}}}")).ok();
        json!({"name": name, "resources": [{"name": "cpu", "nominalQuota": cpu}]})
    };
    let groups = json!([{"coveredResources": ["cpu"], "flavors": flavors.iter().map(quota).collect::<Vec<_>>()}]);
    cluster.make("ClusterQueue", &t.name, &format!("spec: {{namespaceSelector: {{}}, resourceGroups: {groups}}}"));
    cluster.make("LocalQueue", "guests", &format!("spec: {{clusterQueue: {}}}", t.name));
    cluster.wait("localqueues", "guests", |queue| holds(queue, "Active"));
    let probe =
        ["run", "probe", "--image=x", "--labels=kueue.x-k8s.io/queue-name=guests", "--dry-run=server", "-o", "yaml"];
    until(|| run(&mut cluster.command(&probe), ""), |tried| tried.out.contains("kueue.x-k8s.io/admission"));
    running
}

const SOME_CPU: &str = "main: {resources: {requests: {cpu: 100m}}}";

#[test]
fn at_home_it_shares_out_the_sites_as_flavors() {
    let t = offloaded("{}");
    let abroad =
        "nodeLabels: {spillway.dev/peer: peer}, tolerations: [{key: spillway.dev/virtual-node, operator: Exists}]";
    let _kueue = kueue(
        &t,
        &t.home,
        &[("home", "nodeLabels: {kubernetes.io/hostname: home-1}", "100m"), ("peer", abroad, "200m")],
    );
    let job = |name: &str, size: u32| {
        let template =
            t.template(name, IDLE, &format!("{{{SOME_CPU}, spec: {{restartPolicy: Never, subdomain: {name}}}}}"));
        let spec = json!({"template": template, "completionMode": "Indexed", "completions": size, "parallelism": size});
        t.home.create(json!({"kind": "Job", "metadata": {"name": name, "labels": {"kueue.x-k8s.io/queue-name": "guests"}}, "spec": spec}));
    };
    job("small", 1);
    t.runs_on("small", &["home-1"]);
    job("first", 2);
    t.runs_on("first", &["spillway-peer"; 2]);
    assert!(!json!(t.peer.list("pods", "")).to_string().contains("kueue.x-k8s.io"));
    job("second", 2);
    t.home.wait("localqueues", "guests", |queue| queue["status"]["pendingWorkloads"] == 1);
    assert_eq!(t.home.names("pods", "app=second"), [""; 0]);
    t.home.kubectl(&["delete", "job", "first"]);
    t.runs_on("second", &["spillway-peer"; 2]);
    t.home.kubectl(&["delete", "jobs", "--all", "--cascade=foreground"]);
}

#[test]
fn on_the_peer_it_admits_our_pods_and_whole_groups() {
    let t = offloaded("strategy: Remote");
    let _kueue = kueue(&t, &t.peer, &[("any", "", "300m")]);
    t.configure("queue: {name: guests}");
    t.workload("Deployment", "web", t.template("web", IDLE, SOME_CPU), "{}");
    t.runs_on("web", &["spillway-peer"]);
    group(&t, "first", 2, SOME_CPU, "");
    t.runs_on("first", &["spillway-peer"; 2]);
    group(&t, "second", 2, SOME_CPU, "");
    let counts = |queue: &Value| json!([queue["status"]["admittedWorkloads"], queue["status"]["pendingWorkloads"]]);
    t.peer.wait("localqueues", "guests", |queue| counts(queue) == json!([2, 1]));
    t.explains("second", "waits for the peer's queue");
    t.home.kubectl(&["delete", "job", "first"]);
    t.runs_on("second", &["spillway-peer"; 2]);
    t.home.kubectl(&["delete", "jobs,deployments", "--all"]);
    // Kueue's finalizers must hold neither pods nor quota.
    until(|| t.peer.names("pods", ""), Vec::is_empty);
    t.peer.wait("localqueues", "guests", |queue| counts(queue) == json!([0, 0]));
    t.configure("queue: null");
}
