//! A Service with 5,000 endpoints and a namespace with 1,000 Services. Each must arrive whole.

use std::time::Instant;

use crate::figure::Figure;
use crate::harness::{items, json, text};
use crate::sightings::{Sightings, seconds};
use crate::{growth, meter, workload};

const SLICES: usize = 50;
const SERVICES: usize = 1000;

pub fn run() -> Vec<Figure> {
    let (home, abroad) = workload::offloaded("shop", "peer");
    let endpoints = Sightings::of(&abroad, "endpointslices", "", |slice| {
        let addresses = items(&slice.data["endpoints"]).iter().map(|endpoint| text(&endpoint["addresses"][0]));
        addresses.filter(|address| address.starts_with("10.7.")).map(|address| ("exists", address.to_owned())).collect()
    });
    let started = Instant::now();
    workload::for_each(SLICES, |number| {
        let endpoints: Vec<_> = (1..=100).map(|host| json!({"addresses": [format!("10.7.{number}.{host}")]})).collect();
        home.create(json!({
            "kind": "EndpointSlice",
            "metadata": {"name": format!("inventory-{number}"), "labels": {"kubernetes.io/service-name": "inventory"}},
            "addressType": "IPv4", "ports": [{"name": "http", "port": 8080}], "endpoints": endpoints,
        }));
    });
    let endpoints_copied = seconds(started, endpoints.reach("exists", 100 * SLICES));
    meter::await_quiet();

    let services = Sightings::of(&abroad, "services", "", |service| {
        let name = service.metadata.name.clone().filter(|name| name.starts_with("wide-"));
        name.map(|name| ("exists", name)).into_iter().collect()
    });
    let add = |numbers: std::ops::Range<usize>| {
        workload::for_each(numbers.len(), |number| {
            let name = format!("wide-{}", numbers.start + number);
            home.make("Service", &name, "spec: {selector: {app: wide}, ports: [{port: 80}]}");
        });
        services.reach("exists", numbers.end);
    };
    let ([cpu, memory], _) = growth::tenfold("Service", SERVICES, add, || ());
    home.create(workload::unprobed_pod("reader"));
    home.ready("reader");
    assert_eq!(home.sh("reader", "env | grep -c '^WIDE_.*_SERVICE_HOST='"), SERVICES.to_string());
    vec![
        Figure::new("A Service's 5,000 endpoints, made at home and copied", "s", [endpoints_copied]),
        cpu,
        memory,
        Figure::new("Those Services and endpoints: peak memory", "MB", [meter::peak()]),
    ]
}
