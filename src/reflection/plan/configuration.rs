//! Secrets and ConfigMaps.

use serde_json::Value;

use super::{Context, Demand, Draft, pick};
use crate::api::condition::Cause;
use crate::k8s::object::text;
use crate::tokens;

pub(super) fn config_map(source: &Value) -> Value {
    pick(source, &["data", "binaryData", "immutable"])
}

pub(super) fn secret(source: &Value, context: &Context, draft: &mut Draft) -> Option<Value> {
    let mut body = pick(source, &["data", "type", "immutable"]);
    match text(&source["type"]) {
        "kubernetes.io/service-account-token" | "helm.sh/release.v1" if context.demand == Demand::Blanket => {
            return None;
        }
        "kubernetes.io/service-account-token" if !tokens::plan::may_send(context.peer) => {
            draft.warnings.push(Cause::new(
                "TokensWithheld",
                format!("Not copied to {}, whose spec.homeApi.sendTokens is false.", context.owner.peer),
            ));
            return None;
        }
        // The peer's token controller would delete it, or fill in a token of its own.
        "kubernetes.io/service-account-token" => body["type"] = "Opaque".into(),
        _ => {}
    }
    Some(body)
}

#[cfg(test)]
mod tests {
    use crate::fixtures::direct;
    use crate::reflection::plan::tests::copy_with;
    use crate::reflection::plan::{Demand, Reflected};

    #[test]
    fn tokens_and_releases_travel_only_on_request() {
        let token = "kubernetes.io/service-account-token";
        for (kind, peer, demand, expected) in [
            ("kubernetes.io/dockerconfigjson", "", Demand::Blanket, Some("kubernetes.io/dockerconfigjson")),
            ("helm.sh/release.v1", "", Demand::Blanket, None),
            (token, "", Demand::Blanket, None),
            (token, "", Demand::Specific, Some("Opaque")),
            (token, "homeApi: {sendTokens: false}", Demand::Specific, None),
        ] {
            let copy = copy_with(Reflected::Secret, &format!("type: {kind}"), peer, &direct(), demand)
                .object
                .unwrap_or_default();
            assert_eq!(copy["type"].as_str(), expected, "{kind} {peer} {demand:?}");
        }
    }
}
