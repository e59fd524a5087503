//! Jobs and other work that ends.

use crate::harness::*;

const NEVER: &str = "spec: {restartPolicy: Never}";

fn job_ends(t: &Case, name: &str, kind: &str) -> Value {
    t.home.wait("jobs", name, |job| holds(job, kind))
}

fn ending(pod: &Value) -> &Value {
    &first_container(pod)["state"]["terminated"]
}

parity! {
    fn jobs_count_their_successes_and_failures(t) {
        t.workload("Job", "indexed", t.template("indexed", "echo part $JOB_COMPLETION_INDEX of $(hostname)", NEVER), "{completionMode: Indexed, completions: 2, parallelism: 2}");
        t.workload("Job", "bad", t.template("bad", "echo -n why >/dev/termination-log; exit 3", NEVER), "backoffLimit: 1");
        let policy = "podFailurePolicy: {rules: [{action: FailJob, onExitCodes: {operator: In, values: [42]}}]}";
        t.workload("Job", "fatal", t.template("fatal", "exit 42", NEVER), policy);
        let flaky = "{main: {volumeMounts: [{name: v, mountPath: /v}]}, spec: {restartPolicy: OnFailure, volumes: [{name: v, emptyDir: {}}]}}";
        t.workload("Job", "flaky", t.template("flaky", "[ -e /v/tried ] || { touch /v/tried; exit 1; }", flaky), "{}");

        assert_eq!(job_ends(t, "indexed", "Complete")["status"]["completedIndexes"], "0,1");
        let logs: Vec<_> = t.home.names("pods", "app=indexed").iter().map(|pod| t.home.kubectl(&["logs", pod])).collect();
        assert_eq!(logs, ["part 0 of indexed-0", "part 1 of indexed-1"]);
        assert_eq!(condition(&job_ends(t, "fatal", "Failed"), "Failed")["reason"], "PodFailurePolicy");
        job_ends(t, "flaky", "Complete");
        assert_eq!(t.home.list("pods", "app=flaky").iter().map(|pod| first_container(pod)["restartCount"].clone()).collect::<Vec<_>>(), [1]);
        assert_eq!(job_ends(t, "bad", "Failed")["status"]["failed"], 2);
        assert!(t.home.list("pods", "app=bad").iter().all(|pod| ending(pod)["exitCode"] == 3 && ending(pod)["message"] == "why"));
    }

    fn a_suspended_job_stops_and_resumes(t) {
        t.workload("Job", "long", t.template("long", IDLE, NEVER), "backoffLimit: 0");
        t.home.replicas("long", 1);
        t.home.patch("jobs", "long", "spec: {suspend: true}");
        t.home.replicas("long", 0);
        assert!(t.host().list("pods", "").is_empty());
        t.home.patch("jobs", "long", "spec: {suspend: false}");
        t.home.replicas("long", 1);
        assert!(t.home.get("jobs", "long")["status"]["failed"].is_null());
    }

    fn a_cron_job_runs(t) {
        let job = json!({"spec": {"template": t.template("tick", "echo tick", NEVER)}});
        t.home.make("CronJob", "tick", &format!("spec: {{schedule: '* * * * *', suspend: true, jobTemplate: {job}}}"));
        // A missed run is made up at once, which spares the wait for the next minute.
        t.home.patch("cronjobs", "tick/status", &format!("status: {{lastScheduleTime: '{:.0}'}}", jiff::Timestamp::now() - jiff::SignedDuration::from_mins(2)));
        t.home.patch("cronjobs", "tick", "spec: {suspend: false}");
        t.home.wait("cronjobs", "tick", |cron| cron["status"]["lastSuccessfulTime"].is_string());
        assert_eq!(t.home.kubectl(&["logs", &t.home.names("pods", "app=tick")[0]]), "tick");
    }

    fn a_deadline_ends_any_pod(t) {
        let endless = "trap 'exit 1' TERM; sleep 3600 & wait";
        t.pod("once", endless, "spec: {restartPolicy: Never, activeDeadlineSeconds: 4}");
        t.pod("always", endless, "{}");
        t.home.ready("always");
        t.home.patch("pods", "always", "spec: {activeDeadlineSeconds: 2}");
        for name in ["once", "always"] {
            t.home.wait("pods", name, |pod| pod["status"]["phase"] == "Failed" && pod["status"]["reason"] == "DeadlineExceeded");
        }
        until(|| t.host().list("pods", ""), |pods| pods.iter().all(|pod| pod["status"]["phase"] == "Failed"));
    }

    fn an_eviction_is_a_disruption_that_a_failure_policy_can_ignore(t) {
        let spec = "{backoffLimit: 0, podFailurePolicy: {rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]}}";
        t.workload("Job", "long", t.template("long", "trap 'exit 143' TERM; sleep 3600 & wait", NEVER), spec);
        let first = t.home.replicas("long", 1).remove(0);
        t.host().evict(name_of(&first));
        until(|| t.home.list("pods", "app=long"), |pods| pods.iter().any(|pod| holds(pod, "Ready") && uid_of(pod) != uid_of(&first)));
        assert!(t.home.get("jobs", "long")["status"]["failed"].is_null());
    }

    fn init_containers_and_sidecars_run_in_order(t) {
        let mounts = "volumeMounts: [{name: v, mountPath: /v}]";
        let init = format!(
            "[{{name: prepare, image: 'busybox:1', command: [sh, -c, 'echo prepared >/v/input'], {mounts}}}, {{name: side, image: 'busybox:1', restartPolicy: Always, command: [sh, -c, \"{IDLE}\"]}}]"
        );
        t.pod("app", "cat /v/input", &format!("{{main: {{{mounts}}}, spec: {{restartPolicy: Never, volumes: [{{name: v, emptyDir: {{}}}}], initContainers: {init}}}}}"));
        t.pod("stuck", IDLE, "spec: {restartPolicy: Never, initContainers: [{name: fail, image: 'busybox:1', command: [sh, -c, exit 5]}]}");
        assert_eq!(items(&t.home.phase("app", "Succeeded")["status"]["initContainerStatuses"]).len(), 2);
        assert_eq!(t.home.kubectl(&["logs", "app", "-c", "main"]), "prepared");
        let stuck = t.home.phase("stuck", "Failed");
        assert_eq!((&stuck["status"]["initContainerStatuses"][0]["state"]["terminated"]["exitCode"], &first_container(&stuck)["state"]["waiting"]["reason"]), (&json!(5), &json!("PodInitializing")));
    }
}

#[test]
fn finished_work_never_runs_again_and_lost_work_fails_once() {
    let t = Case::new();
    t.pod("done", "true", NEVER);
    t.pod("lost", IDLE, NEVER);
    t.pod("witness", IDLE, "{}");
    let done = t.home.phase("done", "Succeeded");
    t.home.ready("lost");
    t.home.ready("witness");
    assert!(t.peer.get("replicasets", "done").is_null());

    t.peer.delete("namespaces", &t.name);
    assert!(holds(&t.home.phase("lost", "Failed"), "DisruptionTarget"));
    t.home.wait("pods", "witness", |pod| first_container(pod)["restartCount"] == 1 && holds(pod, "Ready"));
    assert_eq!((t.home.get("pods", "done"), t.peer.list("pods", "app!=witness")), (done, Vec::new()));
}
