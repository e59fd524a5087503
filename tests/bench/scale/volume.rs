//! `spillway volume copy` from home to the peer, against `tar` piped between two `kubectl exec`s.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use crate::figure::{Figure, progress, rounds};
use crate::harness::{Api, Case, IDLE, Site, json, lab_file, merged, run, spillway, tool, yaml};
use crate::meter;

const GIBIBYTE: u64 = 1 << 30;

/// The lab's usual volumes are in memory, and these are on disk.
fn disk(cluster: &Api, name: &str, class: &str) -> PathBuf {
    let folder = lab_file(&format!("volumes/{name}"));
    std::fs::create_dir_all(&folder).unwrap();
    let spec = json!({"storageClassName": class, "capacity": {"storage": "20Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": folder}});
    cluster.make("PersistentVolume", name, &json!({"spec": spec}).to_string());
    folder
}

/// The data is random, so compression gains nothing.
fn fill(folder: &Path, files: usize, size: u64) {
    let random = File::open("/dev/urandom").unwrap();
    for number in 0..files {
        let parent = folder.join((number / 1000).to_string());
        std::fs::create_dir_all(&parent).unwrap();
        let mut file = File::create(parent.join(number.to_string())).unwrap();
        std::io::copy(&mut (&random).take(size), &mut file).unwrap();
    }
}

/// The most that the command or one of its helpers has held, in MB.
fn peak_of_the_copy() -> f64 {
    let peak = |process: std::fs::DirEntry| {
        let read = |name| std::fs::read_to_string(process.path().join(name)).ok();
        read("cmdline").filter(|line| line.contains("spillway\0volume\0"))?;
        read("status")?
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse::<f64>().ok())
    };
    std::fs::read_dir("/proc").unwrap().flatten().filter_map(peak).fold(0.0, f64::max) * 1024.0 / 1e6
}

/// Gives the seconds and the peak memory.
fn copy(t: &Case, source: &str, name: &str) -> (f64, f64) {
    let (target, started, mut peak) = (disk(&t.peer, name, "standard"), Instant::now(), 0.0);
    std::thread::scope(|scope| {
        let command = scope.spawn(|| spillway(&format!("volume copy -n {} {source} {name} --to peer", t.name)).ok());
        while !command.is_finished() {
            peak = peak_of_the_copy().max(peak);
            std::thread::sleep(Duration::from_millis(200));
        }
    });
    let seconds = started.elapsed().as_secs_f64();
    std::fs::remove_dir_all(target).unwrap();
    (seconds, peak)
}

/// Its time too runs from making the two pods until they are gone.
fn pipe(t: &Case, source: &Path) -> f64 {
    let (target, started) = (lab_file("volumes/piped"), Instant::now());
    let ends = [(&t.home, source), (&t.peer, &target)];
    for (cluster, folder) in ends {
        let volume = json!({"name": "data", "hostPath": {"path": folder, "type": "DirectoryOrCreate"}});
        let mount =
            format!("{{main: {{volumeMounts: [{{name: data, mountPath: /data}}]}}, spec: {{volumes: [{volume}]}}}}");
        cluster
            .within("default")
            .create(merged(t.template("tar", IDLE, &mount), &yaml("{kind: Pod, metadata: {name: tar}}")));
    }
    let ends = ends.map(|(cluster, _)| cluster.within("default"));
    for cluster in &ends {
        cluster.ready("tar");
    }
    // `kubectl exec` can lose the end of an output that is read slowly, so zeros follow the archive.
    let script = r#"set -o pipefail
        "$0" --kubeconfig "$1" exec tar -- sh -c 'tar -cC /data . && dd if=/dev/zero bs=1M count=16' |
        "$0" --kubeconfig "$2" exec -i tar -- tar -xC /data"#;
    run(
        Command::new("bash")
            .args(["-c", script])
            .arg(tool("kubectl").get_program())
            .args(ends.iter().map(|end| &end.kubeconfig)),
        "",
    )
    .ok();
    for cluster in &ends {
        cluster.delete("pods", "tar");
    }
    for cluster in &ends {
        cluster.gone("pods", "tar");
    }
    let seconds = started.elapsed().as_secs_f64();
    std::fs::remove_dir_all(target).unwrap();
    seconds
}

pub fn run_all() -> Vec<Figure> {
    let t = Case::plain(Site::Unstated);
    t.offload("{}");
    t.disks_on(&t.peer, 0);
    let mut figures = Vec::new();
    for (case, name, files, size, rounds) in [
        ("1 GiB", "small", 1, GIBIBYTE, rounds()),
        ("10 GiB", "large", 1, 10 * GIBIBYTE, 1),
        ("100,000 files of 4 KiB", "many", 100_000, 4096, rounds()),
    ] {
        let source = disk(&t.home, name, name);
        fill(&source, files, size);
        let spec = format!(
            "spec: {{storageClassName: {name}, accessModes: [ReadWriteOnce], resources: {{requests: {{storage: 20Gi}}}}}}"
        );
        t.home.make("PersistentVolumeClaim", name, &spec);
        t.home.wait("persistentvolumeclaims", name, |claim| claim["status"]["phase"] == "Bound");
        let (mut times, mut peaks, mut baseline) = (Vec::new(), Vec::new(), Vec::new());
        for round in 0..rounds {
            meter::await_quiet();
            let (seconds, peak) = copy(&t, name, &format!("{name}-{round}"));
            times.push(seconds);
            peaks.push(peak);
            meter::await_quiet();
            baseline.push(pipe(&t, &source));
            progress(&format!("{case}: {seconds:.1} s against {:.1} s", baseline[round]));
        }
        std::fs::remove_dir_all(source).unwrap();
        figures.push(Figure::new(&format!("Copying {case}"), "s", times).against(baseline).at_most(1.0));
        figures.push(Figure::new(&format!("Copying {case}: peak memory of one process"), "MB", peaks).at_most(50.0));
    }
    figures
}
