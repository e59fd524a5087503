//! What a request to a kubelet means, who may make it, and how the peer's API server spells it.

pub mod usage;

use crate::k8s::object::Key;

/// What a request asks for.
#[derive(Debug, PartialEq)]
pub enum Route {
    Stream(Stream),
    Health,
    Pods,
    /// The usage of the node and its pods, as the JSON of `/stats/summary`.
    Summary,
    ResourceMetrics,
    Cadvisor,
    /// A path whose metrics only a real kubelet has. It is answered with no series, so that no scrape fails.
    NoMetrics,
    Unknown,
}

/// A request for logs, exec, attach or port-forward, spelt as an API server expects it.
#[derive(Debug, PartialEq)]
pub struct Stream {
    pub pod: Key,
    pub subresource: &'static str,
    pub query: String,
}

const LOG_OPTIONS: [&str; 8] =
    ["follow", "previous", "timestamps", "sinceSeconds", "sinceTime", "tailLines", "limitBytes", "stream"];

/// What a caller must be allowed on a node.
pub struct Permission {
    pub verb: &'static str,
    /// Any one of these subresources is enough.
    pub subresources: &'static [&'static str],
}

impl Route {
    pub fn parse(path: &str, query: &str) -> Self {
        let stream = |subresource, namespace: &str, pod: &str, container| {
            let query = api_server_query(subresource, container, query);
            Self::Stream(Stream { pod: Key::new(namespace, pod), subresource, query })
        };
        let segments: Vec<_> = path.trim_matches('/').split('/').collect();
        match segments[..] {
            ["containerLogs", namespace, pod, container] => stream("log", namespace, pod, Some(container)),
            ["exec", namespace, pod, container] => stream("exec", namespace, pod, Some(container)),
            ["attach", namespace, pod, container] => stream("attach", namespace, pod, Some(container)),
            ["portForward", namespace, pod] => stream("portforward", namespace, pod, None),
            ["healthz"] => Self::Health,
            ["pods"] => Self::Pods,
            ["stats", "summary"] => Self::Summary,
            ["metrics", "resource"] => Self::ResourceMetrics,
            ["metrics", "cadvisor"] => Self::Cadvisor,
            ["metrics"] | ["metrics", "probes" | "slis"] => Self::NoMetrics,
            _ => Self::Unknown,
        }
    }

    pub fn permission(&self) -> Permission {
        let get = |subresources| Permission { verb: "get", subresources };
        match self {
            // The method plays no part: a WebSocket opens with GET, and still runs commands.
            Self::Stream(stream) if stream.subresource != "log" => {
                Permission { verb: "create", subresources: &["proxy"] }
            }
            Self::Stream(_) | Self::Unknown => get(&["proxy"]),
            Self::Health => get(&["healthz", "proxy"]),
            Self::Pods => get(&["pods", "proxy"]),
            Self::Summary => get(&["stats"]),
            Self::ResourceMetrics | Self::Cadvisor | Self::NoMetrics => get(&["metrics"]),
        }
    }
}

/// Renames a kubelet's query parameters to an API server's, and drops all that it does not know.
fn api_server_query(subresource: &str, container: Option<&str>, kubelet_query: &str) -> String {
    let mut query = form_urlencoded::Serializer::new(String::new());
    if let Some(container) = container {
        query.append_pair("container", container);
    }
    for (name, value) in form_urlencoded::parse(kubelet_query.as_bytes()) {
        // A kubelet takes only "1" as true; an API server takes nearly anything.
        let renamed = match (subresource, &*name, &*value) {
            ("log", name, _) if LOG_OPTIONS.contains(&name) => name,
            ("exec", "command", _) => "command",
            ("exec" | "attach", "input", "1") => "stdin",
            ("exec" | "attach", "output", "1") => "stdout",
            ("exec" | "attach", "error", "1") => "stderr",
            ("exec" | "attach", "tty", "1") => "tty",
            ("portforward", "port", _) => "ports",
            _ => continue,
        };
        query.append_pair(renamed, &value);
    }
    query.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queries_are_renamed_and_nothing_else_gets_through() {
        for (path, query, subresource, foreign, verb) in [
            (
                "/containerLogs/shop/web/main",
                "follow=true&tailLines=2&container=other",
                "log",
                "container=main&follow=true&tailLines=2",
                "get",
            ),
            (
                "/exec/shop/web/main",
                "command=sh&command=a%26b%3D+c&input=1&output=1&tty=0&error=",
                "exec",
                "container=main&command=sh&command=a%26b%3D+c&stdin=1&stdout=1",
                "create",
            ),
            ("/attach/shop/web/a&b", "command=x&tty=1", "attach", "container=a%26b&tty=1", "create"),
            ("/portForward/shop/web", "port=80,81", "portforward", "ports=80%2C81", "create"),
        ] {
            let route = Route::parse(path, query);
            assert_eq!(route.permission().verb, verb);
            assert_eq!(
                route,
                Route::Stream(Stream { pod: Key::new("shop", "web"), subresource, query: foreign.to_owned() })
            );
        }
        assert_eq!(Route::parse("/exec/shop/web/main/../../x", ""), Route::Unknown);
    }
}
