//! The walk-through for Argo CD, on clusters that have no Spillway yet. Argo CD's programs run beside the tests.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use super::apply;
use crate::harness::*;

const HOME: &str = "https://kubernetes.default.svc";
const PEER: &str = "https://198.18.2.1:6443";

struct Argo {
    api: Api,
    repository: PathBuf,
    programs: Vec<Child>,
}

impl Argo {
    fn start() -> Self {
        let mut argo =
            Self { api: Api::of("home").within("argocd"), repository: lab_file("gitops"), programs: Vec::new() };
        argo.configure();
        std::fs::create_dir(&argo.repository).unwrap();
        argo.git(&["init", "--initial-branch=main"]);
        let [redis, repositories] = [(); 2].map(|()| servers::free_port().to_string());
        argo.spawn("redis", tool("redis-server").args(["--bind", "127.0.0.1", "--port", &redis, "--save", ""]));
        let shared = [format!("--redis=127.0.0.1:{redis}")];
        argo.spawn(
            "argocd-repo-server",
            tool("argocd").args(&shared).args(["--address=127.0.0.1", "--port", &repositories]),
        );
        let flags = [
            "--namespace=argocd",
            "--app-resync=10",
            "--app-resync-jitter=0",
            &format!("--repo-server=127.0.0.1:{repositories}"),
        ];
        argo.spawn("argocd-application-controller", tool("argocd").args(&shared).args(flags));
        argo
    }

    fn spawn(&mut self, name: &str, command: &mut Command) {
        let log = File::create(lab_file(&format!("{name}.log"))).unwrap();
        command.envs([
            ("ARGOCD_BINARY_NAME", name),
            ("ARGOCD_FAKE_IN_CLUSTER", "true"),
            ("ARGOCD_GPG_ENABLED", "false"),
        ]);
        self.programs
            .push(command.env("TMPDIR", lab_file("")).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
    }

    /// What Argo CD's own installation would make. Its package has no manifests, so the CRDs here check nothing.
    fn configure(&self) {
        self.api.make("Namespace", "argocd", "{}");
        for (kind, plural) in [("Application", "applications"), ("AppProject", "appprojects")] {
            let version = "{name: v1alpha1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}";
            apply(
                &self.api,
                &format!(
                    "apiVersion: apiextensions.k8s.io/v1\nkind: CustomResourceDefinition\nmetadata: {{name: {plural}.argoproj.io}}\n\
                 spec: {{group: argoproj.io, scope: Namespaced, names: {{kind: {kind}, plural: {plural}}}, versions: [{version}]}}"
                ),
            );
            until(|| self.api.try_list(plural, ""), Result::is_ok).unwrap();
        }
        let part = "metadata: {labels: {app.kubernetes.io/part-of: argocd}}";
        self.api.make("ConfigMap", "argocd-cm", part);
        self.api.make("Secret", "argocd-secret", &format!("{{{part}, stringData: {{server.secretkey: key}}}}"));
        let everything = "spec: {sourceRepos: ['*'], destinations: [{server: '*', namespace: '*'}], clusterResourceWhitelist: [{group: '*', kind: '*'}]}";
        self.api.make("AppProject", "default", everything);
        let file = |name| encode(std::fs::read(lab_file(&format!("peer/{name}"))).unwrap());
        let config = json!({"tlsClientConfig": {"caData": file("ca.crt"), "certData": file("admin.crt"), "keyData": file("admin.key")}});
        self.api.create(json!({
            "kind": "Secret", "metadata": {"name": "peer", "labels": {"argocd.argoproj.io/secret-type": "cluster"}},
            "stringData": {"name": "peer", "server": PEER, "config": config.to_string()},
        }));
    }

    fn git(&self, arguments: &[&str]) {
        let author = ["-c", "user.name=test", "-c", "user.email=test@lab.test"];
        run(Command::new("git").current_dir(&self.repository).args(author).args(arguments), "").ok();
    }

    /// Commits what `fill` writes to a folder, and waits until an Application has synced it.
    fn deploy(&self, name: &str, destination: Value, source: Value, fill: impl FnOnce(&Path)) {
        let folder = self.repository.join(name);
        std::fs::create_dir(&folder).unwrap();
        fill(&folder);
        self.git(&["add", "."]);
        self.git(&["commit", "-m", name]);
        let source = merged(
            source,
            &json!({"repoURL": format!("file://{}", self.repository.display()), "path": name, "targetRevision": "main"}),
        );
        // Without self-healing, drift shows and stays.
        let policy =
            json!({"automated": {"prune": true}, "retry": {"limit": 5}, "syncOptions": ["CreateNamespace=true"]});
        let spec = json!({"project": "default", "source": source, "destination": destination, "syncPolicy": policy});
        self.api.create(json!({"kind": "Application", "metadata": {"name": name}, "spec": spec}));
        self.await_health(name);
    }

    fn await_health(&self, name: &str) {
        let status = || self.api.get("applications", name)["status"].take();
        let state = |status: Value| {
            [
                &status["sync"]["status"],
                &status["health"]["status"],
                &status["operationState"]["phase"],
                &status["conditions"][0]["message"],
            ]
            .map(|part| text(part).to_owned())
        };
        until_eq(|| state(status()), ["Synced", "Healthy", "Succeeded", ""]);
    }
}

impl Drop for Argo {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.api.kubectl(&["get", "applications", "-o", "jsonpath={.items[*].status}"]));
        }
        for program in &mut self.programs {
            program.kill().ok();
            program.wait().ok();
        }
    }
}

fn write(manifest: String) -> impl FnOnce(&Path) {
    |folder| std::fs::write(folder.join("all.yaml"), manifest).unwrap()
}

#[test]
fn the_walk_through_ends_synced_and_healthy_without_drift() {
    let (argo, shop) = (Argo::start(), Api::of("home").within("shop"));
    let chart = |folder: &Path| {
        _ = run(Command::new("cp").arg("-rT").arg(project_file("charts/spillway")).arg(folder), "").ok();
    };
    let values = json!({"helm": {"valuesObject": {"image": {"tag": "dev"}, "tunnel": {"enabled": true}}}});
    argo.deploy("spillway", json!({"server": HOME, "namespace": "spillway-system"}), values, chart);

    let account =
        spillway("invite acme --kubeconfig @peer --network tunnel --image spillway:dev --dry-run -o yaml").ok();
    argo.deploy("account", json!({"server": PEER}), json!({}), write(account));
    let invitation = lab_file("invitation");
    std::fs::write(&invitation, spillway("invite acme --kubeconfig @peer").ok()).unwrap();

    let printed = spillway(&format!("peer farm --invitation {} --dry-run -o yaml", invitation.display())).ok();
    let (secret, peering): (Vec<_>, Vec<_>) =
        printed.split("\n---\n").partition(|document| document.contains("kind: Secret"));
    apply(&Api::of("home"), secret[0]);
    let peering = merged(yaml(peering[0]), &yaml("spec: {network: {mode: Tunnel}}"));
    argo.deploy("farm", json!({"server": HOME}), json!({}), write(peering.to_string()));
    shop.wait("foreignclusters", "farm", |peer| holds(peer, "Ready") && holds(peer, "NetworkReady"));

    let offloading = spillway("offload shop --strategy remote --dry-run -o yaml").ok();
    // The peer's one node has no room for three replicas of the example's size.
    let workloads =
        std::fs::read_to_string(project_file("examples/shop.yaml")).unwrap().replace(r#"cpu: "1""#, "cpu: 100m");
    argo.deploy(
        "shop",
        json!({"server": HOME, "namespace": "shop"}),
        json!({}),
        write(format!("{offloading}\n---\n{workloads}")),
    );
    assert!(shop.replicas("shop", 3).iter().all(|pod| pod["spec"]["nodeName"] == "spillway-farm"));

    for name in ["spillway", "account", "farm", "shop"] {
        argo.api.kubectl(&["annotate", "application", name, "argocd.argoproj.io/refresh=hard"]);
        argo.api.wait("applications", name, |refreshed| {
            refreshed["metadata"]["annotations"]["argocd.argoproj.io/refresh"].is_null()
        });
        argo.await_health(name);
        assert_eq!(items(&argo.api.get("applications", name)["status"]["history"]).len(), 1, "{name} was synced again");
    }
}
