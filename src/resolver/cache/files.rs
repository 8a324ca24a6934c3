//! The files behind shared path tables, and the checks that make them trustworthy.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{AtFlags, FallocateFlags, Mode, OFlags, Stat, fallocate, fchmod, fstat, fstatfs, openat};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Resource, geteuid, getrlimit};

use super::paths::{Kind, MAGIC, MAGIC_AT, PathTable, VERSION};
use drivers::sys::descriptor::FileId;
use drivers::sys::region::{Access, Region};
use drivers::sys::thread::with_signals_blocked;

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
pub struct Location {
    kind: Kind,
    directory: PathBuf,
    owner: u32,
}

/// A file that has passed every check but that of its header.
pub struct TableFile {
    file: File,
    kind: Kind,
    pub id: FileId,
}

fn file_name() -> String {
    format!("paths.v{VERSION}")
}

impl Location {
    pub fn user(table_dir: &Path) -> Self {
        let owner = geteuid().as_raw();
        Self { kind: Kind::User, directory: table_dir.join(format!("rdmaresolve-{owner}")), owner }
    }

    pub fn system(service_dir: &Path) -> Self {
        Self { kind: Kind::System, directory: service_dir.to_owned(), owner: 0 }
    }

    pub fn path(&self) -> PathBuf {
        self.directory.join(file_name())
    }

    pub fn open(&self) -> Result<TableFile, Unusable> {
        let access = if self.kind == Kind::User { OFlags::RDWR } else { OFlags::RDONLY };
        self.open_in(&self.directory()?, &file_name(), access)
    }

    pub fn map(&self) -> Result<PathTable, Unusable> {
        self.open()?.map()
    }

    /// Processes that start together all make the same file, and each step can be repeated.
    pub fn open_or_create(&self) -> Result<TableFile, Unusable> {
        let made = rustix::fs::mkdir(&self.directory, Mode::RWXU);
        let directory = self.directory().map_err(|error| match made {
            Err(cause) if cause != Errno::EXIST => Unusable::Io(cause.into()),
            _ => error,
        })?;
        self.open_in(&directory, &file_name(), OFlags::RDWR | OFlags::CREATE)
    }

    /// Puts an empty system table in place of any other, which readers keep until they notice.
    pub fn publish(&self) -> Result<PathTable, Unusable> {
        let (directory, draft) = (self.directory()?, "paths.new");
        let _ = rustix::fs::unlinkat(&directory, draft, AtFlags::empty());
        let opened = self.open_in(&directory, draft, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL)?;
        let table = opened.map_as(Access::ReadWrite)?;
        fchmod(&opened.file, Mode::from(0o644))?;
        rustix::fs::renameat(&directory, draft, &directory, file_name())?;
        Ok(table)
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

    fn open_in(&self, directory: &OwnedFd, name: &str, flags: OFlags) -> Result<TableFile, Unusable> {
        let careful = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(openat(directory, name, flags | careful, Mode::RUSR | Mode::WUSR)?);
        let (metadata, size) = (file.metadata()?, (self.kind.words() * size_of::<u64>()) as u64);
        if !metadata.is_file() {
            return Err(Unusable::NotPlain);
        }
        self.check_ownership(&fstat(&file)?)?;
        if metadata.len() != size && !(metadata.len() == 0 && flags.contains(OFlags::CREATE)) {
            return Err(Unusable::WrongSize);
        }
        // Touching a hole on a full file system raises SIGBUS, and growing past the limit SIGXFSZ.
        if metadata.len() == 0 || metadata.blocks() * 512 < size {
            if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < size) {
                return Err(Errno::FBIG.into());
            }
            // tmpfs starts over after each signal, so under a fast timer it would never finish.
            with_signals_blocked(|| retry_on_intr(|| fallocate(&file, FallocateFlags::empty(), 0, size)))?;
        }
        Ok(TableFile { id: FileId::of(file.as_raw_fd())?, file, kind: self.kind })
    }
}

impl TableFile {
    pub fn map(&self) -> Result<PathTable, Unusable> {
        self.map_as(if self.kind == Kind::User { Access::ReadWrite } else { Access::Read })
    }

    fn map_as(&self, access: Access) -> Result<PathTable, Unusable> {
        let region = Region::shared(&self.file, self.kind.words(), access)?;
        if access == Access::ReadWrite {
            let _ = region[MAGIC_AT].compare_exchange(0, MAGIC, Relaxed, Relaxed);
        }
        if region[MAGIC_AT].load(Relaxed) != MAGIC {
            return Err(Unusable::WrongVersion);
        }
        Ok(PathTable { region, kind: self.kind })
    }
}
