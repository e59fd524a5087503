//! An operator process of a test's own, with the chart's rights, behind a proxy on each side.
//!
//! Each has a home ID and an account of its own, so to the peer each is another home.

use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};

use parking_lot::Mutex;

use super::proxy::Proxy;
use crate::harness::*;

/// Below the ports that the kernel hands out, so that none is taken while its operator restarts.
static NEXT_PORT: AtomicU16 = AtomicU16::new(20_000);

pub struct Rig {
    pub home: Proxy,
    pub peer: Proxy,
    pub operator: Arc<Operator>,
    pub t: Case,
}

pub struct Operator {
    name: String,
    kubeconfig: String,
    metrics_port: u16,
    process: Mutex<Option<Child>>,
}

impl Operator {
    /// As a kubelet restarts a container that was killed.
    pub fn restart(&self) {
        self.kill();
        let log = std::fs::File::options().create(true).append(true).open(self.log_file()).unwrap();
        let mut command = tool("spillway");
        command.args([
            "operator",
            "--kubeconfig",
            &self.kubeconfig,
            "--replica-name",
            &self.name,
            &format!("--metrics-port={}", self.metrics_port),
            &format!("--leader-lease=spillway-leader-{}", self.name),
            "--home-id",
            &self.name,
            "--kubelet-secret=none",
        ]);
        *self.process.lock() = Some(command.stdin(Stdio::null()).stderr(log).spawn().unwrap());
    }

    fn kill(&self) {
        if let Some(mut process) = self.process.lock().take() {
            process.kill().ok();
            process.wait().ok();
        }
    }

    pub fn log_file(&self) -> String {
        format!("{}.log", self.kubeconfig)
    }

    pub fn metric(&self, series: &str) -> Option<f64> {
        let page = run(
            tool("curl").args([
                "-sS",
                "--noproxy",
                "*",
                &format!("http://{}:{}/metrics", servers::ADDRESS, self.metrics_port),
            ]),
            "",
        );
        page.ok().lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok())
    }

    /// Its peak resident memory, in MiB. It fails if the process has died.
    pub fn peak_memory(&self) -> u64 {
        let mut process = self.process.lock();
        let process = process.as_mut().unwrap();
        assert!(process.try_wait().unwrap().is_none(), "the operator died; see {}", self.log_file());
        let status = std::fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok())
            .unwrap()
            / 1024
    }
}

fn kubeconfig(cluster: &Value, token: &str) -> String {
    json!({"contexts": [{"name": "x", "context": {"cluster": "x", "user": "x"}}], "current-context": "x", "clusters": [{"name": "x", "cluster": cluster}], "users": [{"name": "x", "user": {"token": token}}]}).to_string()
}

impl Rig {
    /// The installed operator must be stopped.
    pub fn start() -> Self {
        let mut t = Case::plain(Site::Peer);
        t.foreign_cluster.clone_from(&t.name);
        let (home, peer, system) =
            (Proxy::to("home", &t.name), Proxy::to("peer", &t.name), t.home.within("spillway-system"));
        spillway(&format!("invite {} --kubeconfig @peer --read-pods", t.name)).ok();
        let [own, theirs] = [system.clone(), t.peer.within(&format!("spillway-account-{}", t.name))]
            .map(|api| api.kubectl(&["create", "token", "spillway", "--duration=24h"]));
        system.make(
            "Secret",
            &t.name,
            &format!("data: {{kubeconfig: {}}}", encode(kubeconfig(&peer.cluster, &theirs))),
        );
        let shard = format!("metadata: {{labels: {{shard: {}}}}}", t.name);
        t.home.make(
            "ForeignCluster",
            &t.name,
            &format!("{{{shard}, spec: {{kubeconfigSecretRef: {{name: {}}}}}}}", t.name),
        );
        t.home.make(
            "NamespaceOffloading",
            "offloading",
            &format!("{{{shard}, spec: {{strategy: Overflow, peerSelector: {{matchLabels: {{shard: {}}}}}}}}}", t.name),
        );
        let operator = Arc::new(Operator {
            name: t.name.clone(),
            kubeconfig: t.file("kubeconfig", kubeconfig(&home.cluster, &own)),
            metrics_port: NEXT_PORT.fetch_add(1, SeqCst),
            process: Mutex::default(),
        });
        operator.restart();
        let rig = Self { home, peer, operator, t };
        rig.t.home.wait("namespaceoffloadings", "offloading", |offloading| holds(offloading, "Ready"));
        rig
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.operator.kill();
        if std::thread::panicking() {
            let log = std::fs::read_to_string(self.operator.log_file()).unwrap_or_default();
            eprintln!(
                "--- this test's operator\n{}",
                log.lines().rev().take(20).collect::<Vec<_>>().into_iter().rev().collect::<Vec<_>>().join("\n")
            );
        }
    }
}
