//! Our environment variables, noted once.

use std::ffi::{CStr, c_char};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use once_cell::race::OnceBox;

pub const PREFIX: &str = "RDMARESOLVE_";

unsafe extern "C" {
    static mut environ: *const *const c_char;
}

// Later, the host may be editing its environment on another thread, or have overwritten it with a
// process title.
ctor::declarative::ctor! {
    #[ctor(unsafe)]
    fn note_at_load() {
        variables();
    }
}

/// Each `RDMARESOLVE_*` variable as a name without the prefix and a value. A set-uid program has none.
pub fn variables() -> &'static [(String, String)] {
    static NOTED: OnceBox<Vec<(String, String)>> = OnceBox::new();
    // With nothing to note, loading allocates nothing: a process's first `malloc` is slow.
    static NONE: AtomicBool = AtomicBool::new(false);
    if NOTED.get().is_none() && !NONE.load(Acquire) {
        match read() {
            found if found.is_empty() => NONE.store(true, Release),
            found => drop(NOTED.set(Box::new(found))),
        }
    }
    NOTED.get().map_or(&[], Vec::as_slice)
}

fn read() -> Vec<(String, String)> {
    let mut found = Vec::new();
    // SAFETY: `environ` is null or a null-terminated array of C strings. This runs while libraries
    // are being loaded. std's accessors would copy every variable, under a lock that `fork` can strand.
    unsafe {
        let mut entry = environ;
        while libc::getauxval(libc::AT_SECURE) == 0 && !entry.is_null() && !(*entry).is_null() {
            if let Some(ours) = CStr::from_ptr(*entry).to_bytes().strip_prefix(PREFIX.as_bytes())
                && let Some((name, value)) = String::from_utf8_lossy(ours).split_once('=')
            {
                found.push((name.to_owned(), value.to_owned()));
            }
            entry = entry.add(1);
        }
    }
    found
}
