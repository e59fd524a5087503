//! The kubelet API.

use crate::harness::*;

parity! {
    fn logs_take_every_option_and_a_quiet_stream_stays_open(t) {
        let script = "if [ -e /v/ran ]; then seq 5; until [ -e /tmp/go ]; do sleep 0.3; done; echo late; sleep 3600; fi; touch /v/ran; echo first life";
        t.pod("app", script, "{main: {volumeMounts: [{name: v, mountPath: /v}]}, spec: {terminationGracePeriodSeconds: 1, volumes: [{name: v, emptyDir: {}}]}}");
        t.home.wait("pods", "app", |pod| first_container(pod)["restartCount"] == 1 && holds(pod, "Ready"));
        until_eq(|| t.home.kubectl(&["logs", "app", "--tail=2"]), "4\n5");
        let mut follower = Background::start(&mut t.home.command(&["logs", "app", "-f", "--tail=1"]));
        assert_eq!(follower.line(), "5");
        for (option, expected) in [("--previous", "first life"), ("--limit-bytes=3", "1\n2"), ("--since=1h", "1\n2\n3\n4\n5"), ("--since-time=2999-01-01T00:00:00Z", "")] {
            assert_eq!(t.home.kubectl(&["logs", "app", option]), expected);
        }
        assert!(t.home.kubectl(&["logs", "app", "--timestamps"]).starts_with("20"));
        t.home.sh("app", "touch /tmp/go");
        assert_eq!(follower.line(), "late");
    }

    fn exec_attach_cp_and_port_forward_work_by_websocket_and_spdy(t) {
        t.pod("app", "hostname >/tmp/index.html; httpd -p 8080 -h /tmp; while read line; do echo heard $line; done", "{main: {stdin: true}, spec: {terminationGracePeriodSeconds: 1}}");
        t.home.ready("app");
        let content: String = (0..100_000).map(|number| format!("{number}\n")).collect();
        let (sent, received) = (t.file("sent", &content), t.file("received", ""));
        for websockets in ["true", "false"] {
            let kubectl = |arguments: &[&str]| {
                let mut command = t.home.command(arguments);
                command.env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", websockets).env("KUBECTL_PORT_FORWARD_WEBSOCKETS", websockets);
                command
            };
            let done = run(&mut kubectl(&["exec", "-i", "app", "--", "sh", "-c", "tr a-z A-Z; echo \"$0\" >&2; exit 7", "a&b=c d"]), "piped");
            assert!(done.out == "PIPED" && done.code == 7 && done.err.starts_with("a&b=c d"), "{done:?}");
            run(&mut kubectl(&["cp", &sent, "app:/tmp/copy"]), "").ok();
            run(&mut kubectl(&["cp", "app:/tmp/copy", &received]), "").ok();
            assert!(std::fs::read_to_string(&received).unwrap() == content);

            let mut attached = Background::start(&mut kubectl(&["attach", "-i", "-q", "app"]));
            attached.send(websockets);
            until(|| t.home.kubectl(&["logs", "app", "--tail=1"]), |last| *last == format!("heard {websockets}"));
            attached.send("again");
            while attached.line() != "heard again" {}

            let mut forward = Background::start(&mut kubectl(&["port-forward", "app", ":8080"]));
            let url = format!("http://{}", forward.line().split(' ').nth(2).unwrap());
            assert_eq!(run(tool("curl").args(["-sS", "--noproxy", "*", &url]), "").ok(), "app");
        }
    }
}

#[test]
fn strangers_get_401_and_the_unentitled_403() {
    let t = Case::new();
    t.pod("app", &format!("echo hello; {IDLE}"), "{}");
    t.home.ready("app");
    let status = &t.home.get("nodes", "spillway-peer")["status"];
    let kubelet = format!(
        "https://{}:{}",
        text(&status["addresses"][0]["address"]),
        status["daemonEndpoints"]["kubeletEndpoint"]["Port"]
    );
    let (logs, exec) =
        (format!("/containerLogs/{}/app/main", t.name), format!("/exec/{}/app/main?command=id&output=1", t.name));
    let file = |name: &str| lab_file(name).display().to_string();
    let code = |path: &str, credential: &[&str]| {
        let curl = [
            "in",
            "home-1",
            "curl",
            "-s",
            "--noproxy",
            "*",
            "-o",
            "/dev/null",
            "-w",
            "%{http_code}",
            "--cacert",
            &file("home/ca.crt"),
            &format!("{kubelet}{path}"),
        ];
        lab(&[&curl[..], credential].concat())
    };
    let bearer = format!("Authorization: Bearer {}", t.home.kubectl(&["create", "token", "default"]));
    assert_eq!(code(&logs, &[]), "401");
    assert_eq!(code(&logs, &["-H", "Authorization: Bearer forged"]), "401");
    assert_eq!(code(&logs, &["--cert", &file("peer/admin.crt"), "--key", &file("peer/admin.key")]), "401");
    assert_eq!(code(&logs, &["--cert", &file("home/apiserver.crt"), "--key", &file("home/apiserver.key")]), "403");
    assert_eq!(code("/metrics/resource", &["-H", &bearer]), "403");

    t.borrow(
        &t.home,
        "ClusterRole",
        "clusterroles",
        &t.name,
        "rules: [{apiGroups: [''], resources: [nodes/proxy], verbs: [get]}]",
    );
    let binding = format!(
        "{{roleRef: {{kind: ClusterRole, name: {0}}}, subjects: [{{kind: ServiceAccount, name: default, namespace: {0}}}]}}",
        t.name
    );
    t.borrow(&t.home, "ClusterRoleBinding", "clusterrolebindings", &t.name, &binding);
    until_eq(|| code(&logs, &["-H", &bearer]), "200");
    assert_eq!(code(&exec, &["-H", &bearer]), "403");
}

#[test]
fn no_request_for_logs_is_refused_while_the_foreign_cluster_is_edited() {
    // The lab's own peer is used, since replicas never hand it to each other. These edits disturb no other test.
    let t = Case::new();
    t.pod("app", &format!("echo hello; {IDLE}"), "{}");
    t.home.ready("app");
    let logs = || t.home.raw(&format!("{}/app/log", t.home.path("pods")));
    until(logs, |logs| logs.as_deref() == Ok("hello\n")).unwrap();
    std::thread::scope(|scope| {
        let editor = scope.spawn(|| {
            let pool = format!("pools: [{{name: empty, nodeSelector: {{{}: x}}}}]", t.name);
            for spec in ["node: {labels: {edited: x}}", &pool, "{node: null, pools: null}"] {
                t.configure(spec);
            }
        });
        while !editor.is_finished() {
            assert_eq!(logs().as_deref(), Ok("hello\n"));
        }
    });
}
