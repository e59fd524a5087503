//! The kubelet API's certificate, against an API server that verifies it.

use crate::harness::*;

fn issuer() -> rcgen::Issuer<'static, rcgen::KeyPair> {
    let read = |name: &str| std::fs::read_to_string(lab_file(name)).unwrap();
    rcgen::Issuer::from_ca_cert_pem(&read("home/ca.crt"), rcgen::KeyPair::from_pem(&read("home/ca.key")).unwrap())
        .unwrap()
}

/// Signs each open request for our signer, and tells how many there were.
fn sign_requests(t: &Case, seconds: u64) -> usize {
    let open = t.home.list("certificatesigningrequests", "").into_iter().filter(|request| {
        request["spec"]["signerName"] == "lab.test/manual"
            && holds(request, "Approved")
            && request["status"]["certificate"].is_null()
    });
    let sign = |request: Value| {
        let mut parsed =
            rcgen::CertificateSigningRequestParams::from_pem(&decode(&request["spec"]["request"])).unwrap();
        parsed.params.not_after = (std::time::SystemTime::now() + std::time::Duration::from_secs(seconds)).into();
        t.home.patch(
            "certificatesigningrequests",
            &format!("{}/status", name_of(&request)),
            &format!("status: {{certificate: {}}}", encode(parsed.signed_by(&issuer()).unwrap().pem())),
        );
    };
    open.map(sign).count()
}

/// Puts the chart's defaults back.
struct Defaults;

impl Drop for Defaults {
    fn drop(&mut self) {
        helm_upgrade(&[]);
    }
}

#[test]
fn the_certificate_comes_from_a_signer_or_a_secret_and_is_renewed() {
    let (t, _defaults) = (Case::new(), Defaults);
    helm_upgrade(&["kubeletApi.signerName=lab.test/manual"]);
    t.pod("app", IDLE, "{}");
    assert_contains(&t.reason("KubeletAPIReady", "CertificateNotSigned"), "kubeletApi.signerName");
    t.home.ready("app");
    until(|| t.home.try_sh("app", "true"), |refused| refused.err.contains("x509"));

    sign_requests(&t, 20);
    t.reason("KubeletAPIReady", "CertificateIssued");
    until(|| sign_requests(&t, 3600), |renewals| *renewals > 0);
    until(|| (sign_requests(&t, 3600), t.home.try_sh("app", "hostname")), |(_, outcome)| outcome.out == "app");

    helm_upgrade(&[&format!("kubeletApi.secretName={}", t.name)]);
    assert_contains(&t.reason("KubeletAPIReady", "CertificateMissing"), &t.name);
    let system = t.home.within("spillway-system");
    let addresses: Vec<_> = system
        .list("pods", "app.kubernetes.io/component=operator")
        .iter()
        .map(|pod| text(&pod["status"]["podIP"]).to_owned())
        .collect();
    let key = rcgen::KeyPair::generate().unwrap();
    let certificate = rcgen::CertificateParams::new(addresses).unwrap().signed_by(&key, &issuer()).unwrap();
    t.borrow(
        &system,
        "Secret",
        "secrets",
        &t.name,
        &json!({"stringData": {"tls.crt": certificate.pem(), "tls.key": key.serialize_pem()}}).to_string(),
    );
    t.home.sees("app", "hostname", "app");
}
