//! What a request to a kubelet means, who may make it, and how the peer's API server spells it.

pub mod usage;

use crate::k8s::object::Key;

#[derive(Debug, PartialEq)]
pub enum Route {
    Stream(Stream),
    Health,
    Pods,
    Summary,
    ResourceMetrics,
    Cadvisor,
    /// Series that only a real kubelet has. They answer, so that no scrape fails.
    NoMetrics,
    Unknown,
}

#[derive(Debug, PartialEq)]
pub struct Stream {
    pub pod: Key,
    pub subresource: &'static str,
    pub query: String,
}

const LOG_OPTIONS: [&str; 8] =
    ["follow", "previous", "timestamps", "sinceSeconds", "sinceTime", "tailLines", "limitBytes", "stream"];

impl Route {
    pub fn parse(path: &str, query: &str) -> Self {
        let (subresource, namespace, pod, container) = match path.trim_matches('/').split('/').collect::<Vec<_>>()[..] {
            ["containerLogs", namespace, pod, container] => ("log", namespace, pod, Some(container)),
            ["exec", namespace, pod, container] => ("exec", namespace, pod, Some(container)),
            ["attach", namespace, pod, container] => ("attach", namespace, pod, Some(container)),
            ["portForward", namespace, pod] => ("portforward", namespace, pod, None),
            ["healthz"] => return Self::Health,
            ["pods"] => return Self::Pods,
            ["stats", "summary"] => return Self::Summary,
            ["metrics", "resource"] => return Self::ResourceMetrics,
            ["metrics", "cadvisor"] => return Self::Cadvisor,
            ["metrics"] | ["metrics", "probes" | "slis"] => return Self::NoMetrics,
            _ => return Self::Unknown,
        };
        let mut foreign = form_urlencoded::Serializer::new(String::new());
        foreign.extend_pairs(container.map(|container| ("container", container)));
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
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
            foreign.append_pair(renamed, &value);
        }
        Self::Stream(Stream { pod: Key::new(namespace, pod), subresource, query: foreign.finish() })
    }

    /// The verb, and the node's subresources of which the caller needs one.
    pub fn permission(&self) -> (&'static str, &'static [&'static str]) {
        match self {
            // Whatever the method: a WebSocket opens with GET, and still runs commands.
            Self::Stream(stream) if stream.subresource != "log" => ("create", &["proxy"]),
            Self::Stream(_) | Self::Unknown => ("get", &["proxy"]),
            Self::Health => ("get", &["healthz", "proxy"]),
            Self::Pods => ("get", &["pods", "proxy"]),
            Self::Summary => ("get", &["stats"]),
            Self::ResourceMetrics | Self::Cadvisor | Self::NoMetrics => ("get", &["metrics"]),
        }
    }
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
            assert_eq!(route.permission().0, verb);
            assert_eq!(
                route,
                Route::Stream(Stream { pod: Key::new("shop", "web"), subresource, query: foreign.to_owned() })
            );
        }
        assert_eq!(Route::parse("/exec/shop/web/main/../../x", ""), Route::Unknown);
    }
}
