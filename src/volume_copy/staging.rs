//! The folder in which a copy is put together, so that an unfinished one shows none of its files.
//!
//! Every path is opened one name at a time, and no link is followed. So nothing in a stream can lead out of it.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;

use super::pieces::{Kind, LOST_AND_FOUND, Piece};

pub const STAGING: &str = ".spillway-copy-unfinished";
const FILES: &str = "files";
/// How many pieces have been applied.
const COUNT: &str = "count";
/// Once the files are verified, this describes their top folder.
const VERIFIED: &str = "verified";
const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::RDONLY);

pub struct Staging {
    root: PathBuf,
    files: OwnedFd,
    count_file: File,
    count: u64,
    /// The file of the last piece, whose mode may not allow opening it again.
    current: Option<(PathBuf, File)>,
}

impl Staging {
    /// `None` if the volume has files of its own.
    pub fn open(root: &Path) -> Result<Option<Self>> {
        let folder = root.join(STAGING);
        if folder.join(VERIFIED).exists() {
            move_into_place(root)?;
        }
        if root.read_dir()?.flatten().any(|entry| entry.file_name() != STAGING && entry.file_name() != LOST_AND_FOUND) {
            // The folder is empty, and is left only if the last run ended while it removed it.
            std::fs::remove_dir(&folder).ok();
            return Ok(None);
        }
        std::fs::create_dir_all(folder.join(FILES)).context("cannot write to the new volume")?;
        fs::chmod(&folder, Mode::RWXU)?;
        let count_file =
            File::options().read(true).write(true).create(true).truncate(false).open(folder.join(COUNT))?;
        let mut bytes = [0; 8];
        count_file.read_at(&mut bytes, 0)?;
        let files = fs::open(folder.join(FILES), FOLDER, Mode::empty())?;
        Ok(Some(Self { root: root.to_owned(), files, count_file, count: u64::from_le_bytes(bytes), current: None }))
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn files(&self) -> PathBuf {
        self.root.join(STAGING).join(FILES)
    }

    /// The folder that holds the path, made if need be, and the name in it.
    fn locate<'a>(&self, path: &'a Path) -> Result<(OwnedFd, &'a OsStr)> {
        let name = |part| {
            if let Component::Normal(name) = part { Ok(name) } else { bail!("the path leads out of the volume") }
        };
        let mut folder = self.files.try_clone()?;
        if path == Path::new(".") {
            return Ok((folder, path.as_os_str()));
        }
        let mut names = path.components().map(name).collect::<Result<Vec<_>>>()?;
        ensure!(names.first().is_some_and(|top| *top != STAGING && *top != LOST_AND_FOUND), "the name is reserved");
        let last = names.pop().unwrap_or_default();
        for name in names {
            folder = open_folder(&folder, name)?;
        }
        Ok((folder, last))
    }

    /// Applying a piece again does no harm.
    pub fn apply(&mut self, path: &Path, piece: &Piece, data: &[u8]) -> Result<()> {
        let (folder, name) = self.locate(path)?;
        let earlier = self.current.take().filter(|(own, _)| own == path).map(|(_, file)| file);
        if matches!(piece.kind, Kind::Symlink(_) | Kind::HardLink(_) | Kind::Fifo) {
            fs::unlinkat(&folder, name, AtFlags::empty()).ok();
        }
        match &piece.kind {
            Kind::File { size, offset } => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK;
                let file = earlier
                    .map_or_else(|| fs::openat(&folder, name, flags, Mode::RUSR | Mode::WUSR).map(File::from), Ok)?;
                file.write_all_at(data, *offset)?;
                if data.len() as u64 != *size {
                    file.set_len(*size)?;
                }
                self.current = Some((path.to_owned(), file));
            }
            Kind::Folder => drop(open_folder(&folder, name)?),
            Kind::Symlink(target) => fs::symlinkat(OsStr::from_bytes(target), &folder, name)?,
            Kind::HardLink(first) => {
                let (beside, first) = self.locate(Path::new(OsStr::from_bytes(first)))?;
                fs::linkat(beside, first, &folder, name, AtFlags::empty())?;
            }
            Kind::Fifo => fs::mknodat(&folder, name, FileType::Fifo, Mode::empty(), 0)?,
        }
        // The first name has described the file, which may be a link that must not be followed.
        if !matches!(piece.kind, Kind::HardLink(_)) {
            describe(&folder, name, piece)?;
        }
        self.count += 1;
        Ok(self.count_file.write_all_at(&self.count.to_le_bytes(), 0)?)
    }

    pub fn publish(self) -> Result<()> {
        let top = self.files().metadata()?;
        let folder = self.root.join(STAGING);
        let piece = Piece {
            kind: Kind::Folder,
            mode: top.mode(),
            owner: (top.uid(), top.gid()),
            modified: (top.mtime(), top.mtime_nsec()),
        };
        std::fs::write(folder.join(COUNT), serde_json::to_vec(&piece)?)?;
        fs::syncfs(&self.files)?;
        std::fs::rename(folder.join(COUNT), folder.join(VERIFIED))?;
        move_into_place(&self.root)
    }

    pub fn discard(self) -> Result<()> {
        std::fs::remove_file(self.root.join(STAGING).join(COUNT))?;
        Ok(std::fs::remove_dir_all(self.files())?)
    }
}

fn open_folder(parent: &OwnedFd, name: &OsStr) -> Result<OwnedFd, Errno> {
    match fs::openat(parent, name, FOLDER, Mode::empty()) {
        Err(Errno::NOENT) => {
            fs::mkdirat(parent, name, Mode::RWXU).and_then(|()| fs::openat(parent, name, FOLDER, Mode::empty()))
        }
        opened => opened,
    }
}

/// A change of owner clears the set-ID bits, so the mode comes after it.
fn describe(folder: &OwnedFd, name: &OsStr, Piece { kind, mode, owner, modified }: &Piece) -> Result<()> {
    ensure!(owner.0 != u32::MAX && owner.1 != u32::MAX, "the owner is not valid");
    fs::chownat(folder, name, Some(Uid::from_raw(owner.0)), Some(Gid::from_raw(owner.1)), AtFlags::SYMLINK_NOFOLLOW)
        .context("this volume does not let root set owners")?;
    if !matches!(kind, Kind::Symlink(_)) {
        fs::chmodat(folder, name, Mode::from_raw_mode(mode & 0o7777), AtFlags::empty())?;
    }
    let time = Timespec { tv_sec: modified.0, tv_nsec: modified.1 };
    Ok(fs::utimensat(
        folder,
        name,
        &Timestamps { last_access: time, last_modification: time },
        AtFlags::SYMLINK_NOFOLLOW,
    )?)
}

fn move_into_place(root: &Path) -> Result<()> {
    let folder = root.join(STAGING);
    let top = fs::open(root, FOLDER, Mode::empty())?;
    let piece: Piece = serde_json::from_slice(&std::fs::read(folder.join(VERIFIED))?)?;
    if folder.join(FILES).exists() {
        let names = folder.join(FILES).read_dir()?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
        for name in &names {
            std::fs::rename(folder.join(FILES).join(name), root.join(name))?;
        }
        std::fs::remove_dir(folder.join(FILES))?;
    }
    std::fs::remove_dir_all(folder)?;
    describe(&top, OsStr::new("."), &piece)?;
    Ok(fs::syncfs(top)?)
}
