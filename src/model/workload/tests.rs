use serde_json::json;

use super::*;
use crate::fixtures::{raw, resources, yaml};
use crate::k8s::object::Key;
use crate::k8s::resources::Resources;

const GPU: &str = "nvidia.com/gpu";

/// `body` has the object's spec and status.
fn try_read(kind: &str, name: &str, annotations: &str, body: &str) -> Option<Workload> {
    let plural = format!("{}s", kind.to_lowercase());
    let api_version = if kind.len() > 3 && kind.ends_with("Job") { "kubeflow.org/v1" } else { "example.com/v1" };
    let parent = Parent { api_version: api_version.to_owned(), plural, key: Key::new("shop", name) };
    let metadata =
        format!("{{name: {}, namespace: shop, uid: u, annotations: {{{annotations}}}}}", parent.object_name());
    Workload::read(&parent, &raw(&format!("{{apiVersion: {api_version}, kind: {kind}, metadata: {metadata}, {body}}}")))
}

fn read(kind: &str, annotations: &str, body: &str) -> Workload {
    try_read(kind, "train", annotations, body).unwrap()
}

fn template(gpus: u32) -> String {
    let asked = if gpus == 0 { "requests: {cpu: 50m}".to_owned() } else { format!("limits: {{{GPU}: {gpus}}}") };
    format!("{{spec: {{containers: [{{name: c, resources: {{{asked}}}}}]}}}}")
}

/// A replicated job, with `more` of its fields.
fn replicated(name: &str, replicas: u32, pods: u32, gpus: u32, more: &str) -> String {
    let job = format!("{{spec: {{parallelism: {pods}, completions: {pods}, template: {}}}}}", template(gpus));
    format!("{{name: {name}, replicas: {replicas}, template: {job}, {more}}}")
}

fn spec_of(role: &Role) -> &k8s_openapi::api::core::v1::PodSpec {
    role.template.as_ref().unwrap().spec.as_ref().unwrap()
}

/// Gives the size and then each stage. `w 4x2` is four pods of the role w, with two GPUs each.
fn describe(workload: &Workload) -> String {
    let describe_role = |&index: &usize| {
        let role = &workload.roles[index];
        let gpus = role.template.as_ref().map(|_| Resources::requested_by(spec_of(role)).get(GPU) / 1000);
        let gpus = gpus.map(|gpus| format!("x{gpus}")).unwrap_or_default();
        let first =
            if role.made_at_once < role.count { format!(" ({} first)", role.made_at_once) } else { String::new() };
        let later = if role.has_begun { "" } else { " later" };
        format!("{} {}{gpus}{first}{later}", role.name, role.count).trim().to_owned()
    };
    let describe_stage = |stage: &Vec<usize>| stage.iter().map(describe_role).collect::<Vec<_>>().join(", ");
    let stages: Vec<_> = workload.stages.iter().map(describe_stage).collect();
    let elastic = if workload.is_elastic { " elastic" } else { "" };
    let stopped = if workload.is_stopped { " stopped" } else { "" };
    format!("{}{elastic}{stopped}: {}", workload.size(), stages.join(" | "))
}

#[test]
fn a_job_counts_the_indexes_that_are_left() {
    for (spec, status, expected) in [
        ("parallelism: 3, completions: 3", "", "3: 3x2"),
        ("parallelism: 8, completions: 2", "", "2: 2x2"),
        ("backoffLimit: 0", "", "1: 1x2"),
        ("parallelism: 4, completions: 100", "completedIndexes: 0-49", "4: 4x2"),
        ("parallelism: 8, completions: 8, suspend: true", "completedIndexes: '0,2-4'", "4 stopped: 4x2 later"),
        (
            "parallelism: 8, completions: 8, suspend: false",
            "completedIndexes: '0,2-4', conditions: [{type: Suspended, status: 'False'}]",
            "4: 4x2",
        ),
        ("parallelism: 8, completions: 8", "completedIndexes: 0-2, failedIndexes: '5,7'", "3: 3x2"),
        ("parallelism: 8, completions: 8", "completedIndexes: '9-1,x,0-4294967295'", "0: "),
        ("parallelism: 8, completions: 8", "conditions: [{type: FailureTarget, status: 'True'}]", "0 stopped: "),
    ] {
        let job = read("Job", "", &format!("spec: {{{spec}, template: {}}}, status: {{{status}}}", template(2)));
        assert_eq!(describe(&job), expected, "{spec} {status}");
    }
}

#[test]
fn a_job_set_is_counted_by_role_and_stage() {
    let after = |name: &str, status: &str| format!("dependsOn: [{{name: {name}, status: {status}}}]");
    let in_order = "startupPolicy: {startupPolicyOrder: InOrder}";
    let init = || replicated("init", 1, 1, 0, "");
    let depends_on = vec![init(), replicated("w", 1, 2, 2, &after("init", "Complete"))];
    let driven = vec![replicated("driver", 1, 1, 0, ""), replicated("w", 1, 2, 2, "")];
    let both = "dependsOn: [{name: dataset, status: Complete}, {name: model, status: Complete}]";
    let torchtune =
        vec![replicated("dataset", 1, 1, 0, ""), replicated("model", 1, 1, 0, ""), replicated("node", 1, 4, 1, both)];
    let served = vec![
        replicated("cache", 1, 1, 0, ""),
        init(),
        replicated("w", 1, 2, 1, &after("init", "Complete")),
        replicated("launcher", 1, 1, 0, &after("w", "Ready")),
    ];
    let cycle =
        vec![replicated("a", 1, 1, 1, &after("b", "Complete")), replicated("b", 1, 1, 1, &after("a", "Complete"))];
    let huge = vec![replicated("a", u32::MAX, 9, 1, ""), replicated("b", 9, 9, 1, "")];
    for (jobs, spec, counts, expected) in [
        (&vec![replicated("leader", 1, 1, 1, ""), replicated("w", 1, 2, 1, "")], "", "", "3: leader 1x1, w 2x1"),
        (&vec![replicated("w", 1, 4, 2, "")], "", "", "4: w 4x2"),
        (&vec![replicated("w", 1, 10, 1, "")], "", "", "10: w 10x1"),
        (&vec![replicated("w", 3, 2, 1, "")], "", "{name: w, succeeded: 1, failed: 1}", "4: w 4x1"),
        (&depends_on, "", "", "2: init 1x0 | w 2x2 later"),
        (&depends_on, "", "{name: init, ready: 1}", "2: init 1x0 | w 2x2 later"),
        (&depends_on, "", "{name: init, succeeded: 1}", "2: w 2x2"),
        (&driven, in_order, "", "3: driver 1x0, w 2x2 later"),
        (&driven, in_order, "{name: driver, ready: 1}", "3: driver 1x0, w 2x2"),
        (&driven, in_order, "{name: driver, active: 1}, {name: w, active: 1}", "3: driver 1x0, w 2x2"),
        (&driven, "suspend: true", "", "3 stopped: driver 1x0 later, w 2x2 later"),
        (&torchtune, "", "", "4: dataset 1x0, model 1x0 | node 4x1 later"),
        (&torchtune, "", "{name: dataset, succeeded: 1}", "4: model 1x0 | node 4x1 later"),
        (&torchtune, "", "{name: dataset, succeeded: 1}, {name: model, succeeded: 1}", "4: node 4x1"),
        (&served, "", "", "4: cache 1x0, init 1x0 | cache 1x0, w 2x1 later, launcher 1x0 later"),
        (&cycle, "", "", "1: a 1x1 | b 1x1 later"),
        (&huge, "", "", "4294967295: a 4294967295x1, b 81x1"),
        (&vec!["{name: w, replicas: -1}".to_owned()], "", "", "0: "),
        (&vec!["{name: w}".to_owned()], "", "", "1: w 1"),
    ] {
        let jobs = jobs.join(", ");
        let body = format!("spec: {{replicatedJobs: [{jobs}], {spec}}}, status: {{replicatedJobsStatus: [{counts}]}}");
        assert_eq!(describe(&read("JobSet", "", &body)), expected, "{body}");
    }
    let failed = "status: {conditions: [{type: Failed, status: 'True'}]}";
    let body = format!("spec: {{replicatedJobs: [{}]}}, {failed}", depends_on.join(", "));
    assert_eq!(describe(&read("JobSet", "", &body)), "0 stopped: ");
}

#[test]
fn an_exclusive_topology_makes_the_leaders_first() {
    let key = "alpha.jobset.sigs.k8s.io/exclusive-topology";
    let plain = replicated("w", 2, 2, 1, "");
    let own = plain.replacen("template: {", &format!("template: {{metadata: {{annotations: {{{key}: zone}}}}, "), 1);
    for (annotations, job, topology, expected) in [
        (format!("{key}: rack"), &plain, "rack", "4: w 4x1 (2 first)"),
        (format!("{key}: kubernetes.io/hostname"), &plain, "kubernetes.io/hostname", "4: w 4x1 (2 first)"),
        (format!("{key}: rack"), &own, "zone", "4: w 4x1 (2 first)"),
        (format!("{key}: rack, alpha.jobset.sigs.k8s.io/node-selector: 'true'"), &plain, "rack", "4: w 4x1"),
    ] {
        let set = read("JobSet", &annotations, &format!("spec: {{replicatedJobs: [{job}]}}"));
        assert_eq!(describe(&set), expected);
        assert_eq!(set.roles[0].template.as_ref().unwrap().metadata.annotation(key), Some(topology));
    }
}

#[test]
fn a_leader_worker_set_has_one_leader_in_each_group() {
    let exclusive = "leaderworkerset.sigs.k8s.io/exclusive-topology: rack";
    let small_leader = format!("size: 3, leaderTemplate: {}", template(0));
    for (annotations, spec, templates, gpus, expected) in [
        ("", "replicas: 2", "size: 3", 1, "3: leader 1x1, worker 2x1"),
        ("", "startupPolicy: LeaderReady", &small_leader, 2, "3: leader 1x0, worker 2x2 later"),
        (exclusive, "startupPolicy: LeaderCreated", "size: 3", 1, "3: leader 1x1, worker 2x1 later"),
        ("", "replicas: 2", "size: 1", 1, "1: leader 1x1"),
    ] {
        let body =
            format!("spec: {{{spec}, leaderWorkerTemplate: {{{templates}, workerTemplate: {}}}}}", template(gpus));
        let set = read("LeaderWorkerSet", annotations, &body);
        assert_eq!(describe(&set), expected);
        assert_eq!(spec_of(&set.roles[1]).restart_policy.as_deref(), Some("Always"));
        assert_eq!(set.roles[1].template.as_ref().unwrap().metadata.annotations.is_some(), annotations == exclusive);
    }
}

#[test]
fn a_training_job_has_a_role_for_each_replica_type() {
    let workers = format!("Worker: {{replicas: 3, template: {}}}", template(1));
    let torch = format!("pytorchReplicaSpecs: {{Master: {{template: {}}}, {workers}}}", template(1));
    let mpi = format!("mpiReplicaSpecs: {{Launcher: {{template: {}}}, {workers}}}", template(0));
    let waits = "launcherCreationPolicy: WaitForWorkersReady";
    for (roles, spec, status, expected) in [
        (&*torch, "", "conditions: null, replicaStatuses: null", "4: master 1x1, worker 3x1"),
        (&torch, "elasticPolicy: {}", "", "4: master 1x1, worker 3x1"),
        (&torch, "elasticPolicy: {maxReplicas: 3}", "", "4: master 1x1, worker 3x1"),
        (&torch, "elasticPolicy: {minReplicas: 3, maxReplicas: 3}", "", "4: master 1x1, worker 3x1"),
        (&torch, "elasticPolicy: {minReplicas: 1, maxReplicas: 3}", "", "4 elastic: master 1x1, worker 3x1"),
        (&torch, "", "replicaStatuses: {Worker: {succeeded: 2}}", "2: master 1x1, worker 1x1"),
        (&torch, "runPolicy: {suspend: true}", "", "4 stopped: master 1x1 later, worker 3x1 later"),
        (&torch, "", "conditions: [{type: Succeeded, status: 'True'}]", "0 stopped: "),
        (&mpi, "", "", "4: launcher 1x0, worker 3x1"),
        (&mpi, waits, "", "4: launcher 1x0 later, worker 3x1"),
        (&mpi, waits, "replicaStatuses: {Launcher: {active: 1}}", "4: launcher 1x0, worker 3x1"),
        ("mpiReplicaSpecs: {Launcher: {}, Worker: {}}", "", "", "1: launcher 1"),
        ("tfReplicaSpecs: {PS: {replicas: 2}, Worker: {}}", "", "", "3: ps 2, worker 1"),
    ] {
        let kind = if roles.starts_with("mpi") { "MPIJob" } else { "PyTorchJob" };
        let job = read(kind, "", &format!("spec: {{{roles}, {spec}}}, status: {{{status}}}"));
        assert_eq!(describe(&job), expected, "{spec} {status}");
    }
    for (stated, expected) in [("''", "Never"), ("ExitCode", "Never"), ("Always", "Always")] {
        let worker =
            format!("{{restartPolicy: {stated}, template: {{spec: {{restartPolicy: OnFailure, containers: []}}}}}}");
        let job = read("TFJob", "", &format!("spec: {{tfReplicaSpecs: {{Worker: {worker}}}}}"));
        assert_eq!(spec_of(&job.roles[0]).restart_policy.as_deref(), Some(expected));
    }
}

#[test]
fn a_pod_group_has_only_a_count() {
    let entries = "podGroups: [{name: a, policy: {gang: {minCount: 4}}}, {name: b, policy: {basic: {}}}]";
    for (kind, name, spec, expected) in [
        ("PodGroup", "g", "minMember: 6", Some("6: 6")),
        ("PodGroup", "g", "schedulingPolicy: {gang: {minCount: 5}}", Some("5: 5")),
        ("PodGroup", "g", "schedulingPolicy: {basic: {}}", Some("1: 1")),
        ("PodGroup", "g", "minMember: many", None),
        ("Workload", "w/a", entries, Some("4: 4")),
        ("Workload", "w/b", entries, Some("1: 1")),
        ("Workload", "w/c", entries, None),
        ("Deployment", "web", "replicas: 2", None),
    ] {
        let found = try_read(kind, name, "", &format!("spec: {{{spec}}}"));
        assert_eq!(found.as_ref().map(describe).as_deref(), expected, "{name} {spec}");
    }
}

#[test]
fn a_ray_cluster_has_its_head_and_its_worker_groups() {
    for (spec, group, expected) in [
        ("", "replicas: 2", "3: headgroup 1x0, gpus 2x1"),
        ("", "replicas: 9, maxReplicas: 2, numOfHosts: 2", "5: headgroup 1x0, gpus 4x1"),
        ("", "replicas: 2, suspend: true", "1: headgroup 1x0"),
        ("enableInTreeAutoscaling: true", "minReplicas: 1", "2 elastic: headgroup 1x0, gpus 1x1"),
    ] {
        let head = format!("headGroupSpec: {{template: {}}}", template(0));
        let workers = format!("workerGroupSpecs: [{{groupName: gpus, {group}, template: {}}}]", template(1));
        assert_eq!(describe(&read("RayCluster", "", &format!("spec: {{{head}, {workers}, {spec}}}"))), expected);
    }
}

#[test]
fn a_template_becomes_the_pod_that_the_api_server_would_store() {
    let job = read(
        "Job",
        "",
        "spec: {template: {metadata: {name: x, labels: {a: b}, annotations: {c: d}}, spec: {
            resources: {limits: {cpu: '8', memory: 1Gi}},
            initContainers: [{name: i, resources: {limits: {example.com/nic: 1}}}],
            containers: [{name: c, resources: {requests: {cpu: '1'}, limits: {cpu: '2', nvidia.com/gpu: 3}}}]}}}",
    );
    assert_eq!(json!(job.owner), yaml("{apiVersion: example.com/v1, kind: Job, name: train, uid: u}"));
    let pod = job.roles[0].template.as_ref().unwrap();
    assert_eq!(json!(pod.metadata), yaml("{namespace: shop, labels: {a: b}, annotations: {c: d}}"));
    let requested = Resources::requested_by(spec_of(&job.roles[0]));
    for (name, amount) in resources("{cpu: '1', memory: 1Gi, nvidia.com/gpu: '3', example.com/nic: '1'}").iter() {
        assert_eq!(requested.get(name), amount, "{name}");
    }

    let unreadable = read("Job", "", "spec: {parallelism: 2, template: {spec: {containers: 7}}}");
    assert_eq!(describe(&unreadable), "2: 2");
}
