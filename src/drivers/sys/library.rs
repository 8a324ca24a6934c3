//! Functions of libraries that we find at run time. Linking them would slow the start of every
//! process that inherits `LD_PRELOAD`.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

/// A handle for `dlsym`. It is never closed, so what it finds stays loaded.
#[derive(Clone, Copy)]
pub struct Library(*mut c_void);

impl Library {
    /// Whatever follows us in the search order.
    pub const NEXT: Self = Self(libc::RTLD_NEXT);
    /// Whatever the program itself would be bound to.
    pub const GLOBAL: Self = Self(libc::RTLD_DEFAULT);

    pub fn open(name: &CStr) -> Option<Self> {
        // SAFETY: `name` is a C string, and names one of rdma-core's libraries.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        found(handle).map(|handle| Self(handle.as_ptr()))
    }

    /// Finds a function, but never one of our own exports.
    ///
    /// # Safety
    /// `F` must be the function pointer type of `name`.
    pub unsafe fn function<F: Copy>(self, name: &CStr) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        // SAFETY: the handle is one that `dlsym` accepts, and `name` is a C string.
        let address = found(unsafe { libc::dlsym(self.0, name.as_ptr()) })?;
        let ours = object_of(address.as_ptr()) == object_of(object_of as *const c_void);
        // SAFETY: the caller promises the type.
        (!ours).then(|| unsafe { std::mem::transmute_copy(&address) })
    }
}

/// Clears the error that a failed look-up leaves, which the host would take for its own.
fn found(result: *mut c_void) -> Option<NonNull<c_void>> {
    if result.is_null() {
        // SAFETY: no preconditions.
        unsafe { libc::dlerror() };
    }
    NonNull::new(result)
}

fn object_of(address: *const c_void) -> *mut c_void {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` only compares the address, and all zeros is a valid `Dl_info`.
    unsafe {
        libc::dladdr(address, info.as_mut_ptr());
        info.assume_init().dli_fbase
    }
}

/// Declares a struct of function pointers, and `find`, which fills it from a [`Library`].
#[macro_export]
macro_rules! functions {
    ($(#[$doc:meta])* $visibility:vis struct $table:ident { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        $(#[$doc])*
        $visibility struct $table {
            $($visibility $name: unsafe extern "C-unwind" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            fn find(library: $crate::sys::library::Library) -> Option<Self> {
                Some(Self {$($name: {
                    let name = ::std::ffi::CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()).ok()?;
                    // SAFETY: the declaration follows the library's header.
                    unsafe { library.function(name) }?
                },)*})
            }
        }
    };
}
pub use functions;
