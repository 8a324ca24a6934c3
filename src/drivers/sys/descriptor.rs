//! Descriptors that the host may close, and reuse for something else, behind our back.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::fstat;
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::process::{Resource, getrlimit};

const F_SETSIG: libc::c_int = 10;
const F_GETSIG: libc::c_int = 11;

/// Which file a descriptor number stood for when we looked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FileId(u64, u64);

impl FileId {
    pub fn at(path: &std::path::Path) -> io::Result<Self> {
        let stat = rustix::fs::stat(path)?;
        Ok(Self(stat.st_dev, stat.st_ino))
    }

    pub fn of(fd: RawFd) -> io::Result<Self> {
        let stat = fstat(borrow(fd)?)?;
        Ok(Self(stat.st_dev, stat.st_ino))
    }
}

/// An owned descriptor that is checked before each use and before it is closed.
pub struct Descriptor {
    fd: RawFd,
    file: FileId,
    /// Event descriptors all share one inode, so the open file also gets a tag: the signal that it
    /// would raise under `O_ASYNC`, which we never set.
    tag: libc::c_long,
}

impl Descriptor {
    pub fn new(mut fd: OwnedFd) -> io::Result<Self> {
        static NEXT: AtomicI32 = AtomicI32::new(0);
        // A host that closed its standard streams may still write to their numbers.
        if fd.as_raw_fd() <= libc::STDERR_FILENO {
            fd = fcntl_dupfd_cloexec(&fd, libc::STDERR_FILENO + 1)?;
        }
        check_headroom(fd.as_raw_fd())?;
        let tag = 35 + libc::c_long::from(NEXT.fetch_add(1, Relaxed).rem_euclid(29));
        // SAFETY: F_SETSIG takes an integer and touches no memory.
        if unsafe { libc::syscall(libc::SYS_fcntl, fd.as_raw_fd(), F_SETSIG, tag) } != 0 {
            return Err(io::Error::last_os_error());
        }
        let file = FileId::of(fd.as_raw_fd())?;
        Ok(Self { fd: fd.into_raw_fd(), file, tag })
    }

    /// Another descriptor for a file that the caller has just opened.
    pub fn copy_of(fd: RawFd) -> io::Result<Self> {
        Self::new(fcntl_dupfd_cloexec(borrow(fd)?, 0)?)
    }

    /// The descriptor, or `EBADF` if its number no longer stands for our file.
    pub fn get(&self) -> io::Result<BorrowedFd<'_>> {
        if tag_of(self.fd) == self.tag && FileId::of(self.fd)? == self.file {
            borrow(self.fd)
        } else {
            Err(Errno::BADF.into())
        }
    }

    /// For the further steps of an exchange that began with [`Descriptor::get`].
    pub fn just_checked(&self) -> io::Result<BorrowedFd<'_>> {
        borrow(self.fd)
    }

    /// Its number and tag in one word, which is never zero.
    pub(super) fn token(&self) -> u64 {
        (self.fd as u64) << 8 | self.tag as u64
    }

    /// For a forked child, which never uses or drops its parent's descriptors. It is async-signal-safe.
    pub(super) fn close_inherited(token: u64) {
        let (fd, tag) = ((token >> 8) as RawFd, (token & 0xff) as libc::c_long);
        if tag_of(fd) == tag {
            // SAFETY: the number still stands for our file, and nothing in this process uses it.
            drop(unsafe { OwnedFd::from_raw_fd(fd) });
        }
    }

    /// The bare number, unchecked: good for [`wait`] only.
    pub fn number(&self) -> RawFd {
        self.fd
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if self.get().is_ok() {
            // SAFETY: the number still stands for the file that `new` took over.
            drop(unsafe { OwnedFd::from_raw_fd(self.fd) });
        }
    }
}

fn tag_of(fd: RawFd) -> libc::c_long {
    // SAFETY: F_GETSIG takes no argument and touches no memory.
    unsafe { libc::syscall(libc::SYS_fcntl, fd, F_GETSIG) }
}

/// A new descriptor has the lowest free number. One near the limit must be left for librdmacm and the host.
fn check_headroom(newest: RawFd) -> io::Result<()> {
    const HEADROOM: u64 = 32;
    match getrlimit(Resource::Nofile).current {
        Some(limit) if newest as u64 + HEADROOM >= limit => Err(Errno::MFILE.into()),
        _ => Ok(()),
    }
}

/// Has the kernel run `program` on each message for this socket, and drop those that it refuses.
pub fn attach_filter(socket: BorrowedFd, program: &[libc::sock_filter]) -> io::Result<()> {
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
    let (level, name, size) = (libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, size_of_val(&program));
    // SAFETY: the kernel only reads the program, whose length is as stated.
    match unsafe { libc::syscall(libc::SYS_setsockopt, socket.as_raw_fd(), level, name, &raw const program, size) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Waits until one of `fds` is readable or broken, and returns those that are. Polling consumes
/// nothing, so a number that the host has reused comes to no harm.
pub fn wait(fds: &[RawFd], timeout: Duration) -> Vec<RawFd> {
    let mut polled: Vec<_> =
        fds.iter().filter_map(|&fd| Some(PollFd::from_borrowed_fd(borrow(fd).ok()?, PollFlags::IN))).collect();
    // A failure or a signal is a spurious wake-up, which every caller's loop allows for.
    let _ = poll(&mut polled, timeout.try_into().ok().as_ref());
    let ready = polled.iter().filter(|fd| !fd.revents().is_empty());
    ready.map(|fd| std::os::fd::AsFd::as_fd(fd).as_raw_fd()).collect()
}

fn borrow<'a>(fd: RawFd) -> io::Result<BorrowedFd<'a>> {
    if fd < 0 {
        return Err(Errno::BADF.into());
    }
    // SAFETY: the number is not -1. It is only inspected or polled until `Descriptor::get` has checked it.
    Ok(unsafe { BorrowedFd::borrow_raw(fd) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::event::{EventfdFlags, eventfd};

    #[test]
    fn a_reused_number_is_neither_used_nor_closed() {
        let open = || eventfd(0, EventfdFlags::CLOEXEC).unwrap();
        let ours = Descriptor::new(open()).unwrap();
        assert!(ours.get().is_ok());

        // SAFETY: the test stands in for a host that takes the number over.
        let mut hosts = unsafe { OwnedFd::from_raw_fd(ours.number()) };
        rustix::io::dup2(open(), &mut hosts).unwrap();
        assert!(ours.get().is_err());
        drop(ours);
        assert!(fstat(&hosts).is_ok());
    }
}
