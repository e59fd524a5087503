//! Copies between real folders.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use super::pieces::{Kind, Piece, Record};
use super::staging::STAGING;
use super::{Report, receive, send};

/// Has the folders source and target, and is removed when dropped.
struct Scratch(PathBuf);

impl Scratch {
    fn new(name: &str) -> Self {
        let scratch = Self(std::env::temp_dir().join(format!("spillway-{name}-{}", std::process::id())));
        for folder in ["source/deep/er", "source/empty", "target/lost+found"] {
            fs::create_dir_all(scratch.0.join(folder)).unwrap();
        }
        let source = scratch.0.join("source");
        let noise: Vec<_> = (0..(3_u32 << 20)).map(|index| (index.wrapping_mul(index) >> 7) as u8).collect();
        fs::write(source.join("large"), noise).unwrap();
        let sparse = File::create(source.join("sparse")).unwrap();
        sparse.write_all_at(b"middle", 1 << 29).and_then(|()| sparse.set_len(1 << 30)).unwrap();
        for name in [&b"line\nbreak -\xff"[..], &[b'n'; 255], b"deep/er/file", b"..."] {
            fs::write(source.join(OsStr::from_bytes(name)), name).unwrap();
        }
        File::create(source.join("nothing")).unwrap();
        fs::set_permissions(source.join("deep/er/file"), Permissions::from_mode(0o2551)).unwrap();
        fs::hard_link(source.join("deep/er/file"), source.join("twin")).unwrap();
        symlink("/etc//../nowhere/", source.join("link")).unwrap();
        scratch
    }

    fn stream(&self, skip: u64) -> Vec<u8> {
        let mut stream = Vec::new();
        send::run(&self.0.join("source"), skip, &mut stream, &mut drop).unwrap();
        stream
    }

    /// Gives how many pieces the receiver had, and its last word or its error.
    fn receive(&self, stream: &[u8]) -> (u64, String) {
        let mut reports = Vec::new();
        let outcome = receive::run(&self.0.join("target"), stream, &mut |report| reports.push(report));
        let Report::Ready { pieces } = reports[0] else { panic!("{reports:?}") };
        (pieces, outcome.map_or_else(|error| format!("{error:#}"), |()| format!("{:?}", reports.last().unwrap())))
    }

    fn listing(&self, side: &str) -> Vec<String> {
        fn list(root: &Path, path: &Path, lines: &mut Vec<String>) {
            let full = root.join(path);
            let metadata = root.join(path).symlink_metadata().unwrap();
            let content = (metadata.is_file() && metadata.len() < 1 << 24)
                .then(|| crate::k8s::names::digest_bytes(&fs::read(&full).unwrap()));
            let size = metadata.is_file().then(|| (metadata.len(), metadata.nlink()));
            lines.push(format!(
                "{} {:o} {:?} {size:?} {content:?} {:?}",
                path.as_os_str().as_bytes().escape_ascii(),
                metadata.mode(),
                metadata.modified(),
                full.read_link().ok()
            ));
            let entries = metadata
                .is_dir()
                .then(|| full.read_dir().unwrap())
                .into_iter()
                .flatten()
                .map(|entry| entry.unwrap().file_name());
            for name in entries.filter(|name| name != "lost+found") {
                list(root, &path.join(name), lines);
            }
        }
        let mut lines = Vec::new();
        list(&self.0.join(side), Path::new(""), &mut lines);
        lines.sort();
        lines
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.0).ok();
    }
}

#[test]
fn an_interrupted_copy_shows_no_file_and_goes_on_where_it_stopped() {
    let scratch = Scratch::new("resume");
    let before = scratch.listing("source");
    let whole = scratch.stream(0);
    assert!(!scratch.receive(&whole[..whole.len() / 2]).1.starts_with("Verified"));
    let mut shown: Vec<_> =
        scratch.0.join("target").read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect();
    shown.sort();
    assert_eq!(shown, [STAGING, "lost+found"]);
    let rest = scratch.stream(scratch.receive(&[]).0);
    assert!(rest.len() < whole.len() * 3 / 4, "{} of {} bytes were sent again", rest.len(), whole.len());
    assert!(scratch.receive(&rest).1.starts_with("Verified"));
    assert_eq!((scratch.listing("source"), scratch.listing("target")), (before.clone(), before));
    let sparse = File::open(scratch.0.join("target/sparse")).unwrap();
    let mut middle = [0; 6];
    sparse.read_exact_at(&mut middle, 1 << 29).unwrap();
    assert!(&middle == b"middle" && sparse.metadata().unwrap().blocks() < 4096);

    assert!(scratch.receive(&scratch.stream(u64::MAX)).1.starts_with("Verified"), "a finished copy is only checked");
    fs::write(scratch.0.join("source/nothing"), "new").unwrap();
    assert!(scratch.receive(&scratch.stream(u64::MAX)).1.contains("holds other files"));
}

#[test]
fn a_source_that_changed_meanwhile_is_copied_afresh() {
    let scratch = Scratch::new("changed");
    let whole = scratch.stream(0);
    scratch.receive(&whole[..whole.len() / 2]);
    fs::write(scratch.0.join("source/..."), "___").unwrap();
    assert_eq!(scratch.receive(&scratch.stream(scratch.receive(&[]).0)).1, "Mismatch");
    let (had, said) = scratch.receive(&scratch.stream(0));
    assert!(had == 0 && said.starts_with("Verified"), "{said}");
    assert_eq!(scratch.listing("source"), scratch.listing("target"));
}

#[test]
fn no_stream_reaches_outside_the_target() {
    let scratch = Scratch::new("hostile");
    let before = scratch.listing("source");
    let outside = scratch.0.join("source");
    let bytes = |path: &Path| path.as_os_str().as_bytes().to_vec();
    let file = || Kind::File { size: 4, offset: 0 };
    let own = outside.metadata().unwrap();
    let to_folder = || ("a", Kind::Symlink(bytes(&outside)));
    let to_file = || ("a", Kind::Symlink(bytes(&outside.join("nothing"))));
    for pieces in [
        vec![to_folder(), ("a/new", file())],
        vec![to_folder(), ("a", Kind::Folder)],
        vec![to_folder(), ("b", Kind::HardLink(b"a/nothing".to_vec()))],
        vec![to_file(), ("a", file())],
        vec![("c", file()), ("c", Kind::Symlink(bytes(&outside.join("nothing")))), ("c", file())],
        vec![to_file(), ("b", Kind::HardLink(b"a".to_vec())), ("b", file())],
        vec![("b", Kind::HardLink(bytes(&outside.join("nothing"))))],
        vec![("b", Kind::HardLink(b"../../../source/nothing".to_vec()))],
        vec![(STAGING, Kind::Folder)],
    ] {
        let mut archive = tar::Builder::new(lz4_flex::frame::FrameEncoder::new(Vec::new()));
        for (path, kind) in pieces {
            let piece = Piece { kind, mode: 0o777, owner: (own.uid(), own.gid()), modified: (1, 0) };
            send::append(&mut archive, Path::new(path), &Record::Piece(piece), b"evil").unwrap();
        }
        let (_, said) = scratch.receive(&archive.into_inner().unwrap().finish().unwrap());
        assert!(said.starts_with("cannot write") && scratch.listing("source") == before, "{said}");
    }
}
