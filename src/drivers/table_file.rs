//! The files behind shared path tables, and the checks that make them trustworthy.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use rustix::fs::{
    AtFlags, FallocateFlags, FlockOperation, Mode, OFlags, Stat, fallocate, fchmod, flock, fstat, fstatfs, openat,
};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Resource, geteuid, getrlimit};
use tables::{Heap, Kind, PathTable, Space, VERSION};
use wire::Moment;
use zerocopy::IntoBytes;

use crate::sys::descriptor::FileId;
use crate::sys::region::{Access, Region};
use crate::sys::thread::with_signals_blocked;
use crate::table_memory::MappedTable;

/// Each level starts at a multiple of the largest page size.
const ALIGNMENT: u64 = 64 << 10;
/// A program that touches a hole in a full tmpfs dies of `SIGBUS`. So we take space only where this
/// much is free, and only an eighth of that.
const LEAST_FREE: u64 = 16 << 20;
/// How often a table in use gets a new date, which keeps cleaners of old files off it.
const TOUCH: Duration = Duration::from_secs(3600);

/// Why a table cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error("it does not exist")]
    Missing,
    #[error("it is a symbolic link or not a plain file")]
    NotPlain,
    #[error("it or its directory belongs to user {0}")]
    Foreign(u32),
    #[error("its permissions are unsafe: it or its directory has mode {0:o}")]
    Exposed(u32),
    #[error("it has the wrong size")]
    WrongSize,
    #[error("it has another version's header")]
    WrongVersion,
    #[error("it is not on a tmpfs")]
    NotInMemory,
    #[error("its file system is short of space")]
    Crowded,
    #[error("this process is in a time namespace with a clock of its own")]
    OtherClock,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<Errno> for Unusable {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::NOENT => Self::Missing,
            Errno::LOOP | Errno::NOTDIR | Errno::ISDIR => Self::NotPlain,
            _ => Self::Io(errno.into()),
        }
    }
}

/// Where a table lives, and who must own it.
#[derive(Clone)]
pub struct TablePlace {
    kind: Kind,
    directory: PathBuf,
    owner: u32,
}

/// Enough to open the same file again when the table grows. Keeping it open would cost a descriptor.
pub struct TableSource {
    place: TablePlace,
    access: Access,
    pub id: FileId,
}

/// A file that has passed the checks of its place.
pub struct TableFile {
    file: File,
    pub source: TableSource,
}

fn file_name() -> String {
    format!("paths.v{VERSION}")
}

/// The user's number outside its user namespace: a rootless container's root must not take real root's name.
fn outer_name(user: u32) -> String {
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let range =
        |line: &str| <[u32; 3]>::try_from(line.split_whitespace().flat_map(str::parse).collect::<Vec<_>>()).ok();
    match map.lines().filter_map(range).find(|&[inner, _, count]| user.wrapping_sub(inner) < count) {
        None | Some([0, 0, u32::MAX]) => user.to_string(),
        // That may be the root of a container around this one.
        Some([inner, 0, _]) if inner == user => "0-contained".to_owned(),
        Some([inner, outer, _]) => (user - inner + outer).to_string(),
    }
}

impl TablePlace {
    pub fn user(table_dir: &Path) -> Self {
        let owner = geteuid().as_raw();
        Self { kind: Kind::User, directory: table_dir.join(format!("rdmaresolve-{}", outer_name(owner))), owner }
    }

    /// Each directory that is named as a user's, with that user. What is in it is that user's to write.
    pub fn of_all_users(table_dir: &Path) -> Vec<(u32, Self)> {
        let place = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let owner: u32 = name.strip_prefix("rdmaresolve-")?.parse().ok()?;
            (name == format!("rdmaresolve-{owner}"))
                .then(|| (owner, Self { kind: Kind::User, directory: entry.path(), owner }))
        };
        let mut places: Vec<_> = fs::read_dir(table_dir).into_iter().flatten().flatten().filter_map(place).collect();
        places.sort_by_key(|&(owner, _)| owner);
        places
    }

    pub fn system(service_dir: &Path) -> Self {
        Self { kind: Kind::System, directory: service_dir.to_owned(), owner: 0 }
    }

    pub fn path(&self) -> PathBuf {
        self.directory.join(file_name())
    }

    pub fn open(&self) -> Result<TableFile, Unusable> {
        let access = if self.kind == Kind::User { Access::ReadWrite } else { Access::Read };
        self.open_in(&self.directory()?, &file_name(), access, OFlags::empty())
    }

    pub fn map(&self) -> Result<MappedTable, Unusable> {
        MappedTable::new(self.kind, Some(self.open()?))
    }

    /// Processes that start together all make the same file, and each step can be repeated.
    pub fn open_or_create(&self) -> Result<TableFile, Unusable> {
        let made = rustix::fs::mkdir(&self.directory, Mode::RWXU);
        let directory = self.directory().map_err(|error| match made {
            Err(cause) if cause != Errno::EXIST => Unusable::Io(cause.into()),
            _ => error,
        })?;
        let opened = self.open_in(&directory, &file_name(), Access::ReadWrite, OFlags::CREATE)?;
        if opened.file.metadata()?.modified()?.elapsed().is_ok_and(|age| age > TOUCH) {
            let _ = opened.file.set_modified(SystemTime::now());
        }
        Ok(opened)
    }

    /// For the service: the table that it left, or else an empty one in place of whatever is there.
    pub fn take_over(&self) -> Result<TableFile, Unusable> {
        let (directory, draft) = (self.directory()?, "paths.new");
        let left = self.open_in(&directory, &file_name(), Access::ReadWrite, OFlags::empty());
        if let Some(left) = left.ok().filter(|left| left.map(0).is_ok()) {
            return Ok(left);
        }
        for entry in fs::read_dir(&self.directory)?
            .flatten()
            .filter(|entry| entry.file_name().to_string_lossy().starts_with("paths."))
        {
            let _ = rustix::fs::unlinkat(&directory, entry.file_name(), AtFlags::empty());
        }
        let opened = self.open_in(&directory, draft, Access::ReadWrite, OFlags::CREATE | OFlags::EXCL)?;
        opened.map(0)?;
        fchmod(&opened.file, Mode::from(0o644))?;
        rustix::fs::renameat(&directory, draft, &directory, file_name())?;
        Ok(opened)
    }

    fn directory(&self) -> Result<OwnedFd, Unusable> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let directory = rustix::fs::open(&self.directory, flags, Mode::empty())?;
        self.check_ownership(&fstat(&directory)?)?;
        // Entries are dated by this boot's clock, so they must not outlive it or reach another host.
        if fstatfs(&directory)?.f_type != libc::TMPFS_MAGIC {
            return Err(Unusable::NotInMemory);
        }
        let offsets = fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
        if offsets.lines().next().is_some_and(|monotonic| monotonic.split_whitespace().skip(1).any(|n| n != "0")) {
            return Err(Unusable::OtherClock);
        }
        Ok(directory)
    }

    fn check_ownership(&self, stat: &Stat) -> Result<(), Unusable> {
        let forbidden = if self.kind == Kind::User { 0o077 } else { 0o022 };
        if stat.st_uid != self.owner {
            return Err(Unusable::Foreign(stat.st_uid));
        }
        if stat.st_mode & forbidden != 0 {
            return Err(Unusable::Exposed(stat.st_mode & 0o7777));
        }
        Ok(())
    }

    fn open_in(&self, directory: &OwnedFd, name: &str, access: Access, flags: OFlags) -> Result<TableFile, Unusable> {
        let careful = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC | OFlags::NOCTTY;
        let mode = if access == Access::Read { OFlags::RDONLY } else { OFlags::RDWR };
        let file = File::from(openat(directory, name, mode | flags | careful, Mode::RUSR | Mode::WUSR)?);
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(Unusable::NotPlain);
        }
        self.check_ownership(&fstat(&file)?)?;
        match metadata.len() {
            0 if !flags.contains(OFlags::CREATE) => return Err(Unusable::Missing),
            length if length != 0 && !extents(self.kind).any(|(start, bytes)| start + bytes == length) => {
                return Err(Unusable::WrongSize);
            }
            _ => {}
        }
        Ok(TableFile { source: TableSource { place: self.clone(), access, id: FileId::of(file.as_raw_fd())? }, file })
    }
}

/// Each level's offset and length in bytes.
fn extents(kind: Kind) -> impl Iterator<Item = (u64, u64)> {
    kind.levels().scan(0, |next: &mut u64, words| {
        let (start, bytes) = (*next, (words * size_of::<u64>()) as u64);
        *next = (start + bytes).next_multiple_of(ALIGNMENT);
        Some((start, bytes))
    })
}

impl TableSource {
    pub(crate) fn map(&self, level: usize) -> Result<Region, Unusable> {
        let file = self.place.open_in(&self.place.directory()?, &file_name(), self.access, OFlags::empty())?;
        if file.source.id == self.id { file.map(level) } else { Err(Unusable::Missing) }
    }
}

impl TableFile {
    /// For another user's file. Were it mapped, its owner could shorten it and so kill us.
    pub fn copy(&self) -> Result<PathTable, Unusable> {
        let (kind, heap, length) = (self.source.place.kind, Heap::leaked(), self.file.metadata()?.len());
        for (level, (start, bytes)) in
            extents(kind).enumerate().take_while(|(_, (start, bytes))| start + bytes <= length)
        {
            let mut words = vec![0u64; bytes as usize / size_of::<u64>()];
            self.file.read_exact_at(words.as_mut_bytes(), start)?;
            let copy = heap.level(level, words.len()).ok_or(Unusable::WrongSize)?;
            copy.iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
            if level == 0 && !Kind::check_version(copy, false) {
                return Err(Unusable::WrongVersion);
            }
        }
        PathTable::new(heap, kind).ok_or(Unusable::WrongSize)
    }

    /// Voids every path, without mapping the file.
    pub fn note_change(&self, now: Moment) -> io::Result<()> {
        self.file.write_all_at(now.as_bytes(), PathTable::CHANGE_OFFSET)
    }

    pub(crate) fn map(&self, level: usize) -> Result<Region, Unusable> {
        let (kind, may_write) = (self.source.place.kind, self.source.access == Access::ReadWrite);
        let (start, bytes) = extents(kind).nth(level).ok_or(Unusable::WrongSize)?;
        let (metadata, bytes_so_far) =
            (self.file.metadata()?, extents(kind).take(level + 1).map(|(_, bytes)| bytes).sum());
        if metadata.len() < start + bytes || metadata.blocks() * 512 < bytes_so_far {
            self.reserve(start, bytes)?;
        }
        // The mapping keeps the lock, which tells systemd-tmpfiles that the file is in use.
        let _ = flock(&self.file, FlockOperation::NonBlockingLockShared);
        let region = Region::shared(&self.file, start, bytes as usize / size_of::<u64>(), self.source.access)?;
        if level == 0 && !Kind::check_version(&region, may_write) {
            return Err(Unusable::WrongVersion);
        }
        Ok(region)
    }

    /// Touching a hole on a full file system raises `SIGBUS`, and growing past the limit `SIGXFSZ`.
    fn reserve(&self, start: u64, bytes: u64) -> Result<(), Unusable> {
        let space = fstatfs(&self.file)?;
        // A tmpfs of unlimited size has no blocks at all.
        if space.f_blocks != 0 && space.f_bavail * (space.f_bsize as u64) < LEAST_FREE.max(8 * bytes) {
            return Err(Unusable::Crowded);
        }
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < start + bytes) {
            return Err(Errno::FBIG.into());
        }
        // tmpfs starts over after each signal, so under a fast timer it would never finish.
        Ok(with_signals_blocked(|| retry_on_intr(|| fallocate(&self.file, FallocateFlags::empty(), start, bytes)))?)
    }
}
