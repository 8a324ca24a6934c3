//! The service's directory: its lock, its table's file and its socket.

use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use drivers::sys::descriptor::FileId;
use drivers::table_file::{TableFile, TablePlace};
use rustix::fs::{FlockOperation, OFlags, flock};

use crate::ServiceError;
use crate::control::Control;

pub struct Home {
    pub control: Control,
    /// The lock and the table, by name and as we opened them.
    files: [(PathBuf, FileId); 2],
    _lock: File,
}

impl Home {
    pub fn take(directory: &Path) -> Result<(Self, TableFile), ServiceError> {
        let in_directory = |error| ServiceError::Directory(directory.display().to_string(), error);
        if fs::create_dir(directory).is_ok() {
            fs::set_permissions(directory, Permissions::from_mode(0o755)).map_err(in_directory)?;
        }
        // Users must not be able to open this file, or they could hold its lock.
        let (path, flags) = (directory.join("lock"), OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC);
        let lock = rustix::fs::open(&path, flags, 0o600.into()).map_err(|errno| in_directory(errno.into()))?;
        flock(&lock, FlockOperation::NonBlockingLockExclusive).map_err(|_| ServiceError::AlreadyRunning)?;

        let place = TablePlace::system(directory);
        let table = place.take_over().map_err(|cause| ServiceError::Table(directory.display().to_string(), cause))?;
        let files = [(path, FileId::of(lock.as_raw_fd()).map_err(in_directory)?), (place.path(), table.source.id)];
        Ok((Self { control: Control::open(directory).map_err(in_directory)?, files, _lock: lock.into() }, table))
    }

    /// False once someone has removed our files, so that nobody would find us and a second service could start.
    pub fn is_intact(&self) -> bool {
        self.files.iter().all(|(path, id)| FileId::at(path).is_ok_and(|found| found == *id))
    }
}
