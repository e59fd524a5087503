//! A folder's contents as a series of pieces. Equal folders give equal series, however their holes lie on disk.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, SeekFrom};
use serde::{Deserialize, Serialize};

use super::Report;

/// The key of the pax record that describes a piece.
pub const RECORD: &str = "SPILLWAY.piece";
/// The file system makes this folder at the top of a volume.
pub const LOST_AND_FOUND: &str = "lost+found";
pub const LARGEST_PIECE: usize = 1 << 20;
/// A block of zeros becomes a hole.
const BLOCK: usize = 4096;
const REPORT_PERIOD: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
pub enum Record {
    Piece(Piece),
    /// The checksum of all the pieces, those that were not sent again too.
    End(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Piece {
    pub kind: Kind,
    pub mode: u32,
    pub owner: (u32, u32),
    /// Seconds and nanoseconds.
    pub modified: (i64, i64),
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Kind {
    /// One run of a file's data. A file without any has one empty run.
    File {
        size: u64,
        offset: u64,
    },
    /// It follows its contents, which would change its time.
    Folder,
    Symlink(Vec<u8>),
    /// Another name of the earlier file with this path.
    HardLink(Vec<u8>),
    Fifo,
}

/// Reports progress, but not too often.
pub struct Meter<'a> {
    report: &'a mut dyn FnMut(Report),
    reported: Instant,
    pub total: u64,
}

impl<'a> Meter<'a> {
    pub fn new(report: &'a mut dyn FnMut(Report)) -> Self {
        Self { report, reported: Instant::now(), total: 0 }
    }

    pub fn show(&mut self, done: u64) {
        if self.reported.elapsed() > REPORT_PERIOD {
            (self.report)(Report::Progress { done, total: self.total });
            self.reported = Instant::now();
        }
    }
}

/// Visits what is under `root` by name, each folder after its contents and `root` itself last, as ".".
pub fn walk(root: &Path, path: &Path, visit: &mut dyn FnMut(&Path, &Metadata) -> Result<()>) -> Result<()> {
    let full = root.join(path);
    let is_root = path.as_os_str().is_empty();
    let cannot = || format!("cannot read {}", path.display());
    let metadata = full.symlink_metadata().with_context(cannot)?;
    if metadata.is_dir() {
        let names = full.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
        let mut names: Vec<_> = names.with_context(cannot)?;
        names.sort_unstable();
        for name in names {
            if !is_root || name != LOST_AND_FOUND {
                walk(root, &path.join(name), visit)?;
            }
        }
    }
    visit(if is_root { Path::new(".") } else { path }, &metadata)
}

#[derive(Default)]
pub struct Summary {
    pub checksum: String,
    pub entries: u64,
    pub bytes: u64,
    pub skipped: u64,
}

/// Passes on each piece with its path and data.
pub fn read(
    root: &Path,
    meter: &mut Meter,
    mut visit: impl FnMut(&Path, &Piece, &[u8]) -> Result<()>,
) -> Result<Summary> {
    let mut digest = ring::digest::Context::new(&ring::digest::SHA256);
    let mut summary = Summary::default();
    let mut linked = HashMap::<_, PathBuf>::new();
    let mut buffer = vec![0; LARGEST_PIECE];
    let mut bytes = 0;
    walk(root, Path::new(""), &mut |path, metadata| {
        let mut emit = |kind, data: &[u8]| {
            let owner = (metadata.uid(), metadata.gid());
            let modified = (metadata.mtime(), metadata.mtime_nsec());
            let piece = Piece { kind, mode: metadata.mode() & 0o7777, owner, modified };
            digest.update(&serde_json::to_vec(&(path.as_os_str().len(), &piece, data.len()))?);
            digest.update(path.as_os_str().as_encoded_bytes());
            digest.update(data);
            bytes += data.len() as u64;
            meter.show(bytes);
            visit(path, &piece, data)
        };
        let kind = metadata.file_type();
        if kind.is_socket() || kind.is_block_device() || kind.is_char_device() {
            summary.skipped += 1;
            return Ok(());
        }
        summary.entries += 1;
        let first = (metadata.nlink() > 1 && !kind.is_dir())
            .then(|| &*linked.entry((metadata.dev(), metadata.ino())).or_insert_with(|| path.to_owned()));
        match first.filter(|first| *first != path) {
            Some(first) => emit(Kind::HardLink(first.clone().into_os_string().into_vec()), &[]),
            None if kind.is_dir() => emit(Kind::Folder, &[]),
            None if kind.is_fifo() => emit(Kind::Fifo, &[]),
            None if kind.is_symlink() => {
                emit(Kind::Symlink(root.join(path).read_link()?.into_os_string().into_vec()), &[])
            }
            None => runs(&root.join(path), metadata.len(), &mut buffer, emit),
        }
        .with_context(|| format!("cannot copy {}", path.display()))
    })?;
    let checksum = digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    Ok(Summary { checksum, bytes, ..summary })
}

/// Passes on each run of blocks that are not all zeros.
fn runs(path: &Path, size: u64, buffer: &mut [u8], mut emit: impl FnMut(Kind, &[u8]) -> Result<()>) -> Result<()> {
    let file = File::from(rustix::fs::open(path, OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK, Mode::empty())?);
    let mut window = 0;
    let mut has_data = false;
    while window < size {
        if size > LARGEST_PIECE as u64 {
            match rustix::fs::seek(&file, SeekFrom::Data(window)) {
                Err(rustix::io::Errno::NXIO) => break,
                next => window = next? / LARGEST_PIECE as u64 * LARGEST_PIECE as u64,
            }
        }
        let data = &mut buffer[..size.saturating_sub(window).min(LARGEST_PIECE as u64) as usize];
        file.read_exact_at(data, window).context("it is being written")?;
        let is_zero: Vec<_> = data.chunks(BLOCK).map(|block| *block == [0; BLOCK][..block.len()]).collect();
        let mut start = 0;
        for run in is_zero.chunk_by(PartialEq::eq) {
            let end = data.len().min(start + run.len() * BLOCK);
            if !run[0] {
                emit(Kind::File { size, offset: window + start as u64 }, &data[start..end])?;
                has_data = true;
            }
            start = end;
        }
        window += LARGEST_PIECE as u64;
    }
    if has_data { Ok(()) } else { emit(Kind::File { size, offset: 0 }, &[]) }
}
