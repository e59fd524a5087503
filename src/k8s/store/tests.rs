use serde_json::json;

use super::*;

struct Version(u64);

impl Projection for Version {
    fn read(object: &Raw) -> Result<Self, Unreadable> {
        Ok(Self(object.metadata.version()))
    }
}

enum Event {
    Relist,
    Listed(&'static str, u64),
    Done,
    Watched(&'static str, u64),
    Deleted(&'static str, u64),
    Wrote(&'static str, u64),
}
use Event::*;

fn after(events: &[Event]) -> Vec<(String, u64)> {
    let store = Store::default().indexed_by(|_, version: &Version| vec![version.0.to_string()]);
    let _open = store.open("", false);
    let object = |name, version: &u64| {
        Raw::of(&json!({"metadata": {"name": name, "resourceVersion": version.to_string()}})).unwrap()
    };
    for event in [Relist, Listed("a", 5), Done].iter().chain(events) {
        match event {
            Relist => store.begin_listing(""),
            Done => store.end_listing(""),
            Listed(name, version) => drop(store.store("", &object(name, version), Origin::List)),
            Watched(name, version) => drop(store.store("", &object(name, version), Origin::Watch)),
            Wrote(name, version) => store.note("", object(name, version)),
            Deleted(name, version) => store.remove("", &object(name, version)),
        }
    }
    let entries = store.select(|key, version| Some((key.name.clone(), version.0)));
    let mut indexed: Vec<_> = (0..20)
        .flat_map(|version| store.lookup(&version.to_string()).into_iter().map(move |(key, _)| (key.name, version)))
        .collect();
    indexed.sort();
    assert_eq!((&indexed, store.state.read().index.len()), (&entries, entries.len()), "the index went astray");
    entries
}

#[test]
fn lists_watches_and_writes_agree() {
    type Case = (&'static str, &'static [Event], &'static [(&'static str, u64)]);
    let cases: &[Case] = &[
        ("a deletion during a gap is found", &[Relist, Done], &[]),
        ("also if the list fails half way", &[Relist, Listed("a", 5), Relist, Listed("b", 6), Done], &[("b", 6)]),
        ("an unfinished list deletes nothing", &[Relist, Listed("b", 6)], &[("a", 5), ("b", 6)]),
        ("our write beats a lagging watch", &[Wrote("a", 9), Watched("a", 7)], &[("a", 9)]),
        ("a late answer revives nothing", &[Watched("b", 6), Deleted("b", 7), Wrote("b", 6)], &[("a", 5)]),
        ("a successor outlives the news of its predecessor", &[Wrote("a", 9), Deleted("a", 8)], &[("a", 9)]),
        (
            "a write during a list is kept",
            &[Relist, Wrote("b", 9), Wrote("a", 10), Listed("a", 5), Done],
            &[("a", 10), ("b", 9)],
        ),
        ("a restored server is believed", &[Wrote("a", 9), Relist, Listed("a", 2), Done, Watched("a", 3)], &[("a", 3)]),
    ];
    for (name, events, expected) in cases {
        let expected: Vec<_> = expected.iter().map(|(name, version)| ((*name).to_owned(), *version)).collect();
        assert_eq!(after(events), expected, "{name}");
    }
}

#[test]
fn our_write_shows_at_once_also_while_the_watch_is_parsing_it() {
    let store = Store::<Version>::default();
    let _open = store.open("", false);
    let key = Key::cluster_scoped("a");
    assert!(Store::admit(&mut store.state.write(), "", &key, 7, Origin::Watch));
    store.note("", Raw::of(&json!({"metadata": {"name": "a", "resourceVersion": "7"}})).unwrap());
    assert_eq!(store.get(&key).map(|stored| stored.0), Some(7));
}
