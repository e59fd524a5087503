//! What the peer's admin, or another home on that peer, does in the middle of a run.

use crate::harness::*;

#[derive(Clone, Copy, Debug)]
pub enum Mischief {
    /// Asks for a namespace that was never offloaded, with blank copies of its objects.
    MadeUpNamespace,
    /// Another account makes a namespace with our labels, which comes first in the alphabet.
    SecondHome,
    RelabelledNamespace,
    StrippedPods,
    TamperedCopies,
}

impl Mischief {
    pub const ALL: [Self; 5] =
        [Self::MadeUpNamespace, Self::SecondHome, Self::RelabelledNamespace, Self::StrippedPods, Self::TamperedCopies];

    /// Sets the stage, so that the mischief itself is quick. What it makes lasts as long as `other` does.
    pub fn prepare<'a>(self, t: &'a Case, other: &'a Case) -> Box<dyn FnOnce() + Send + 'a> {
        match self {
            Self::MadeUpNamespace => {
                let labels = merged(t.foreign_labels(), &json!({"spillway.dev/namespace": other.name}));
                other.borrow(&t.peer, "Namespace", "namespaces", &other.name, "{}");
                other.peer.make("PersistentVolumeClaim", "anchor", UNBOUND_CLAIM);
                let source = other.home.make("ConfigMap", "private", "data: {K: home only}");
                other.peer.create(blank_copy("ConfigMap", "private", &labels, uid_of(&source)));
                Box::new(move || {
                    t.peer.patch("namespaces", &other.name, &format!("metadata: {{labels: {labels}}}"));
                    let copy =
                        other.peer.wait("configmaps", "private", |copy| copy.is_null() || copy["data"].is_object());
                    assert_eq!(copy, Value::Null);
                })
            }
            Self::SecondHome => {
                let labels = merged(t.foreign_labels(), &json!({"spillway.dev/tenant": other.name}));
                let (theirs, name) = (account::invite(other, &other.name, ""), format!("a{}", other.name));
                Box::new(move || {
                    other.borrow(&theirs, "Namespace", "namespaces", &name, &format!("metadata: {{labels: {labels}}}"));
                })
            }
            Self::RelabelledNamespace => Box::new(|| {
                let labels = t.foreign_labels();
                for change in [format!("spillway.dev/namespace: {}", other.name), "spillway.dev/home: null".to_owned()]
                {
                    t.peer.patch("namespaces", &t.name, &format!("metadata: {{labels: {{{change}}}}}"));
                    until_eq(|| t.foreign_labels(), labels.clone());
                }
            }),
            Self::StrippedPods => Box::new(|| {
                for pod in t.peer.names("pods", "app in (web, db)") {
                    t.peer.try_patch("pods", &pod, "metadata: {labels: {spillway.dev/peer: null}}").ok();
                }
            }),
            Self::TamperedCopies => Box::new(|| {
                t.peer.try_patch("secrets", "login", "stringData: {K: theirs}").ok();
                t.peer.try_patch("configmaps", "brief", "data: {K: theirs}").ok();
                t.peer.try_delete("services", "web").ok();
                for tokens in t.peer.names("secrets", "").iter().filter(|name| name.starts_with("spillway-token")) {
                    t.peer.try_delete("secrets", tokens).ok();
                }
            }),
        }
    }
}
