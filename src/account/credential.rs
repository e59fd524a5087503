//! Reads a peer's kubeconfig, which is input: it may not make us run programs or read our own files.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use crate::api::condition::Cause;
use crate::api::foreign_cluster::SecretRef;
use crate::api::reason::Reason;
use crate::k8s::names::{enumerate, is_loopback};

pub const SIZE_LIMIT: usize = 1 << 20;
pub const DEFAULT_KEY: &str = "kubeconfig";

/// One cluster and one user, as a kubeconfig spells them.
#[derive(Clone, PartialEq)]
pub struct Credential {
    pub cluster: Value,
    pub user: Value,
}

#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub allowed_commands: Vec<String>,
    /// Inside a pod, loopback is the pod itself.
    pub allow_loopback: bool,
}

const CLUSTER_FIELDS: [&str; 5] =
    ["server", "certificate-authority-data", "insecure-skip-tls-verify", "proxy-url", "tls-server-name"];
const USER_FIELDS: [&str; 9] = [
    "token",
    "client-certificate-data",
    "client-key-data",
    "username",
    "password",
    "exec",
    "as",
    "as-uid",
    "as-groups",
];
/// With these, an allowed command could be made to load other code or read other files.
const HARMLESS_VARIABLES: [&str; 6] = [
    "AWS_PROFILE",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_STS_REGIONAL_ENDPOINTS",
    "AZURE_CLIENT_ID",
    "AZURE_TENANT_ID",
];

fn invalid(message: impl AsRef<str>) -> Cause {
    Cause::new(
        Reason::KubeconfigInvalid,
        format!("{}. `kubectl config view --minify --flatten` prints a kubeconfig that works.", message.as_ref()),
    )
}

fn unsafe_field(message: String) -> Cause {
    Cause::new(Reason::KubeconfigUnsafe, message)
}

/// The Secret in which the operator keeps a credential that it has seen work.
pub fn kept_secret(peer: &str) -> String {
    format!("spillway-credential-{peer}")
}

pub fn secret<const N: usize>(metadata: ObjectMeta, data: [(&str, String); N]) -> Secret {
    let data = data.map(|(key, value)| (key.to_owned(), ByteString(value.into())));
    Secret { metadata, data: Some(data.into()), ..Secret::default() }
}

pub fn secret_value<'a>(secret: &'a Secret, key: &str) -> Option<&'a [u8]> {
    Some(&secret.data.as_ref()?.get(key)?.0)
}

// A kubeconfig is vetted as a document, so that each fault in it can be named without quoting it.
fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn from_secret<'a>(secret: Option<&'a Secret>, namespace: &str, reference: &SecretRef) -> Result<&'a [u8], Cause> {
    let name = &reference.name;
    let Some(secret) = secret else {
        let fix = format!("kubectl -n {namespace} create secret generic {name} --from-file={DEFAULT_KEY}=FILE");
        return Err(Cause::new(
            Reason::SecretMissing,
            format!("There is no Secret {namespace}/{name}. Create it: {fix}"),
        ));
    };
    let present: Vec<_> = secret.data.iter().flat_map(std::collections::BTreeMap::keys).collect();
    let key = match (&reference.key, present.as_slice()) {
        (Some(key), _) | (None, &[key]) => key,
        (None, _) => DEFAULT_KEY,
    };
    secret_value(secret, key).ok_or_else(|| {
        let message = format!(
            "Secret {namespace}/{name} has no key {key:?}; it has [{}]. Add it, or set spec.kubeconfigSecretRef.key.",
            enumerate(&present)
        );
        Cause::new(Reason::SecretKeyMissing, message)
    })
}

/// Text as editors and PowerShell save it: UTF-8 or UTF-16, with or without a byte order mark.
pub fn decode_text(bytes: &[u8]) -> Option<String> {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&rest.as_chunks().0.iter().map(|pair| unit(*pair)).collect::<Vec<_>>()).ok()
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => Some(String::from_utf8_lossy(rest).into_owned()),
    }
}

pub fn parse_document(bytes: &[u8]) -> Result<Value, Cause> {
    if bytes.len() > SIZE_LIMIT {
        return Err(invalid("The kubeconfig is larger than 1 MiB"));
    }
    let text = decode_text(bytes).ok_or_else(|| invalid("The kubeconfig is not UTF-8 or UTF-16 text"))?;
    let mut options = serde_saphyr::Options::default();
    options.strict_booleans = true;
    // The parser's own message quotes the file, credentials and all.
    let document: Value = serde_json::from_str(&text)
        .or_else(|_| serde_saphyr::from_str_with_options(&text, options))
        .map_err(|error| {
            invalid(format!(
                "The kubeconfig is not valid YAML or JSON{}",
                error.location().map(|at| format!(" at line {}", at.line())).unwrap_or_default()
            ))
        })?;
    match &document {
        Value::Object(_) => Ok(document),
        Value::String(text) if STANDARD.decode(text.replace([' ', '\n'], "")).is_ok() => {
            Err(invalid("The kubeconfig is base64-encoded once too often"))
        }
        _ => Err(invalid("The kubeconfig is empty, or is not a kubeconfig")),
    }
}

impl Credential {
    pub fn parse(bytes: &[u8], rules: &Rules) -> Result<Self, Cause> {
        Self::select(&parse_document(bytes)?)?.checked(rules)
    }

    fn select(document: &Value) -> Result<Self, Cause> {
        // YAML reads a name such as 123 as a number.
        let spelled = |name: &Value| name.as_str().map_or_else(|| name.to_string(), str::to_owned);
        let entry = |kind: &str, name: &Value| {
            let found =
                items(&document[format!("{kind}s")]).iter().find(|entry| spelled(&entry["name"]) == spelled(name));
            found
                .map(|entry| entry[kind].clone())
                .ok_or_else(|| invalid(format!("The kubeconfig has no {kind} named {:?}", spelled(name))))
        };
        let current = Some(&document["current-context"]).filter(|name| !name.is_null() && *name != "");
        let context = match (current, items(&document["contexts"])) {
            (Some(name), _) => entry("context", name)?,
            (None, [only]) => only["context"].clone(),
            (None, []) => return Err(invalid("The kubeconfig has no context")),
            (None, all) => {
                return Err(invalid(format!(
                    "The kubeconfig has no current-context to choose among {}",
                    enumerate(all.iter().map(|context| spelled(&context["name"])))
                )));
            }
        };
        Ok(Self { cluster: entry("cluster", &context["cluster"])?, user: entry("user", &context["user"])? })
    }

    pub fn checked(self, rules: &Rules) -> Result<Self, Cause> {
        let given = |value: &Value| !value.is_null() && value != "";
        let files = [
            (&self.cluster, "certificate-authority", "certificate-authority-data"),
            (&self.user, "client-certificate", "client-certificate-data"),
            (&self.user, "client-key", "client-key-data"),
            (&self.user, "tokenFile", "token"),
        ];
        if let Some((_, field, _)) =
            files.iter().find(|(holder, file, inline)| given(&holder[file]) && !given(&holder[inline]))
        {
            return Err(unsafe_field(format!(
                "The kubeconfig's {field} names a local file, which is never read. Embed it: kubectl config view --minify --flatten"
            )));
        }
        if given(&self.user["auth-provider"]) {
            return Err(unsafe_field("The kubeconfig uses an auth-provider, which is not supported. Use a token or a client certificate; `spillway invite` makes one.".to_owned()));
        }
        if given(&self.user["exec"]) {
            check_command(&self.user["exec"], rules)?;
        }
        let keep = |holder: &Value, fields: &[&str]| {
            let tidy = |field: &str| match holder[field].as_str() {
                // Long base64 gets wrapped, and tokens get pasted with a newline.
                Some(value) if field.ends_with("-data") || field == "token" => {
                    value.split_whitespace().collect::<String>().into()
                }
                Some(value) if field == "server" => value.trim().into(),
                _ => holder[field].clone(),
            };
            fields
                .iter()
                .filter(|field| given(&holder[field]))
                .map(|field| ((*field).to_owned(), tidy(field)))
                .collect::<serde_json::Map<_, _>>()
                .into()
        };
        let credential = Self { cluster: keep(&self.cluster, &CLUSTER_FIELDS), user: keep(&self.user, &USER_FIELDS) };
        credential.check_server(rules)?;
        if !["token", "client-certificate-data", "username", "exec"].iter().any(|field| given(&credential.user[field]))
        {
            return Err(invalid("The kubeconfig's user has no token and no client certificate"));
        }
        for (holder, field) in [
            (&credential.cluster, "certificate-authority-data"),
            (&credential.user, "client-certificate-data"),
            (&credential.user, "client-key-data"),
            (&credential.user, "token"),
        ] {
            let value = text(&holder[field]);
            if matches!(value, "REDACTED" | "DATA+OMITTED") {
                return Err(invalid(format!("The kubeconfig's {field} was blanked by `kubectl config view`")));
            }
            if field != "token"
                && given(&holder[field])
                && !STANDARD.decode(value).is_ok_and(|pem| String::from_utf8_lossy(&pem).contains("-----END "))
            {
                return Err(invalid(format!("The kubeconfig's {field} is not a whole PEM file in base64")));
            }
        }
        Ok(credential)
    }

    fn check_server(&self, rules: &Rules) -> Result<(), Cause> {
        let url = self
            .server()
            .parse::<http::Uri>()
            .ok()
            .filter(|url| url.scheme_str() == Some("https") && !self.server().contains('@'));
        url.as_ref()
            .and_then(http::Uri::host)
            .ok_or_else(|| invalid("The kubeconfig's server is not an https:// address"))?;
        if is_loopback(self.server()) && !rules.allow_loopback && self.cluster["proxy-url"].is_null() {
            let fix = "Put an address there that pods can reach (for kind: kind get kubeconfig --internal), or pass --peer-server to `spillway peer`.";
            return Err(Cause::new(
                Reason::LoopbackAddress,
                format!(
                    "The kubeconfig's server {} is a loopback address, which in the operator's pod is the pod itself. {fix}",
                    self.server()
                ),
            ));
        }
        Ok(())
    }

    pub fn server(&self) -> &str {
        text(&self.cluster["server"])
    }

    pub fn token(&self) -> Option<&str> {
        self.user["token"].as_str()
    }

    pub fn runs_command(&self) -> bool {
        self.user["exec"].is_object()
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self { cluster: self.cluster.clone(), user: json!({"token": token}) }
    }

    pub fn client_certificate(&self) -> Option<Vec<u8>> {
        STANDARD.decode(self.user["client-certificate-data"].as_str()?).ok()
    }

    pub fn digest(&self) -> String {
        crate::k8s::names::digest(&self.to_kubeconfig())
    }

    pub fn to_kubeconfig(&self) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "peer",
            "contexts": [{"name": "peer", "context": {"cluster": "peer", "user": "peer"}}],
            "clusters": [{"name": "peer", "cluster": self.cluster}],
            "users": [{"name": "peer", "user": self.user}],
        })
    }
}

fn check_command(exec: &Value, rules: &Rules) -> Result<(), Cause> {
    let command = text(&exec["command"]);
    if !rules.allowed_commands.iter().any(|allowed| allowed == command) {
        let fix = "Use a token or a client certificate (`spillway invite` makes one), or add the program to the image and to the chart's allowedCommands.";
        return Err(unsafe_field(format!("The kubeconfig would run the program {command:?}. {fix}")));
    }
    match items(&exec["env"])
        .iter()
        .map(|variable| text(&variable["name"]))
        .find(|name| !HARMLESS_VARIABLES.contains(name))
    {
        Some(name) => Err(unsafe_field(format!(
            "The kubeconfig would set {name:?} for {command:?}. Set it in the chart's extraEnv instead."
        ))),
        None => Ok(()),
    }
}

/// When a token was issued and when it ends, if it is a JWT that says so.
pub fn token_life(token: &str) -> Option<(Timestamp, Timestamp)> {
    let claims = base64::engine::general_purpose::URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    let claims: Value = serde_json::from_slice(&claims).ok()?;
    let time = |claim: &str| Timestamp::from_second(claims[claim].as_i64()?).ok();
    time("exp").map(|end| (time("iat").unwrap_or(end), end))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::typed;

    const PLAIN: &str = "apiVersion: v1\nkind: Config\ncurrent-context: b\ncontexts:\n- name: a\n  context: {cluster: a, user: a}\n- name: b\n  context: {cluster: b, user: b}\n\
        clusters:\n- name: a\n  cluster: {server: 'https://wrong.test', certificate-authority: /etc/ca}\n- name: b\n  cluster:\n    server: https://peer.test:6443\n\
        users:\n- name: a\n  user: {exec: {command: other}}\n- name: b\n  user:\n    token: hunter2\n";

    fn parse(text: &str) -> Result<Credential, Cause> {
        Credential::parse(text.as_bytes(), &Rules { allowed_commands: vec!["aws".into()], allow_loopback: false })
    }

    #[test]
    fn kubeconfigs_are_read_as_people_save_them() {
        let json = parse_document(PLAIN.as_bytes()).unwrap();
        let utf16: Vec<u8> = format!("\u{feff}{PLAIN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let texts = [
            PLAIN.to_owned(),
            PLAIN.replace('\n', "\r\n"),
            format!("\u{feff}# a comment\n---\n{PLAIN}\n\n"),
            PLAIN.replace("hunter2", "|\n      hunter2"),
            PLAIN.replace(": b", ": 123"),
            PLAIN.replace("token:", "tokenFile: /ignored\n    token:"),
            format!("{json:#}").replace("  ", "\t"),
        ];
        for bytes in texts.map(String::into_bytes).into_iter().chain([utf16]) {
            let credential = Credential::parse(&bytes, &Rules::default()).unwrap();
            assert_eq!(
                (credential.server(), &credential.user),
                ("https://peer.test:6443", &json!({"token": "hunter2"}))
            );
        }
        assert!(
            parse(&PLAIN.replace("token: hunter2", "exec: {command: aws, env: [{name: AWS_REGION, value: x}]}"))
                .is_ok()
        );
    }

    #[test]
    fn each_fault_is_named_and_no_message_holds_the_token() {
        for (from, to, reason, hint) in [
            ("token: hunter2", "token: 'hunter2", "KubeconfigInvalid", "line"),
            ("current-context: b", "", "KubeconfigInvalid", "a, b"),
            ("current-context: b", "current-context: c", "KubeconfigInvalid", "no context named \"c\""),
            ("token: hunter2", "token: REDACTED", "KubeconfigInvalid", "blanked"),
            ("token: hunter2", "as: admin", "KubeconfigInvalid", "no token"),
            ("token: hunter2", "client-certificate-data: aGk=", "KubeconfigInvalid", "PEM"),
            ("https://peer", "http://peer", "KubeconfigInvalid", "https://"),
            ("https://peer", "https://me:hunter2@peer", "KubeconfigInvalid", "https://"),
            ("peer.test", "127.0.0.1", "LoopbackAddress", "--internal"),
            ("peer.test", "[::1]", "LoopbackAddress", "--peer-server"),
            ("peer.test", "localhost", "LoopbackAddress", "loopback"),
            ("token: hunter2", "tokenFile: /var/run/token", "KubeconfigUnsafe", "tokenFile"),
            ("token: hunter2", "client-key: /key", "KubeconfigUnsafe", "--flatten"),
            ("token: hunter2", "exec: {command: /tmp/aws}", "KubeconfigUnsafe", "allowedCommands"),
            ("token: hunter2", "exec: {command: aws, env: [{name: PATH, value: /tmp}]}", "KubeconfigUnsafe", "PATH"),
            (
                "token: hunter2",
                "auth-provider: {name: gcp, config: {cmd-path: /bin/sh}}",
                "KubeconfigUnsafe",
                "auth-provider",
            ),
            (PLAIN, "", "KubeconfigInvalid", "empty"),
            (PLAIN, &STANDARD.encode(PLAIN), "KubeconfigInvalid", "base64"),
            (PLAIN, &"#".repeat(SIZE_LIMIT + 1), "KubeconfigInvalid", "1 MiB"),
        ] {
            let found = parse(&PLAIN.replace(from, to)).err().unwrap();
            assert!(
                found.reason.name() == reason && found.message.contains(hint) && !found.message.contains("hunter2"),
                "{hint}: {found:?}"
            );
        }
    }

    #[test]
    fn the_only_key_of_a_secret_is_used() {
        let reference = SecretRef { name: "s".into(), key: None };
        assert_eq!(from_secret(Some(&typed("data: {value: aGk=}")), "n", &reference), Ok(&b"hi"[..]));
        assert_eq!(
            from_secret(Some(&typed("data: {a: '', b: ''}")), "n", &reference).unwrap_err().reason,
            Reason::SecretKeyMissing
        );
    }
}
