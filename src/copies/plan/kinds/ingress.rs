//! Copies Ingresses. A copy could claim a public name, so one is made only where the annotation asks.

use k8s_openapi::api::networking::v1::Ingress;

use crate::api::offloading::Extent;
use crate::copies::plan::{Draft, Reflector, Target};

pub(super) fn reflector() -> Reflector {
    // No pod refers to an Ingress, so under this extent only the annotation `spillway.dev/reflect` asks for a copy.
    Reflector { demand: |query| query.under(Extent::Referenced), ..Reflector::of(translate) }
}

fn translate(ingress: Ingress, target: &Target, draft: &mut Draft) -> Option<Ingress> {
    let mut spec = ingress.spec?;
    let annotated_class = draft.annotations.remove("kubernetes.io/ingress.class");
    let home_class = spec.ingress_class_name.or(annotated_class);
    let foreign_class = home_class.map(|class| target.peer.classes.ingress.get(&class).cloned().unwrap_or(class));
    // A class that is mapped to the empty name stands for the peer's default.
    spec.ingress_class_name = foreign_class.filter(|class| !class.is_empty());
    Some(Ingress { spec: Some(spec), ..Ingress::default() })
}

#[cfg(test)]
mod tests {
    use crate::copies::plan::Demand;
    use crate::copies::plan::tests::copy_with;
    use crate::fixtures::direct;

    #[test]
    fn ingress_classes_are_mapped() {
        for (source, class) in [
            ("spec: {ingressClassName: a}", Some("b")),
            ("spec: {ingressClassName: c}", None),
            ("{metadata: {annotations: {kubernetes.io/ingress.class: d}}, spec: {}}", Some("d")),
        ] {
            let copy = copy_with("Ingress", source, "classes: {ingress: {a: b, c: ''}}", &direct(), Demand::Specific)
                .object
                .unwrap();
            assert_eq!(copy.data["spec"]["ingressClassName"].as_str(), class);
        }
    }
}
