//! getaddrinfo(3).

use std::ffi::{CStr, c_char, c_int};
use std::{mem, ptr, slice};

use wire::SockAddr;

/// The fields of `struct addrinfo` that steer a look-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NssHints {
    pub flags: c_int,
    pub family: c_int,
    pub socket_type: c_int,
    pub protocol: c_int,
}

/// The first result, which is all that librdmacm looks at.
#[derive(Clone, Copy)]
pub struct NssAddress {
    pub address: SockAddr,
    pub socket_type: c_int,
    pub protocol: c_int,
}

/// An `EAI_*` code, with the `errno` that goes with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NssError {
    pub code: c_int,
    pub errno: c_int,
}

// Cancelling the thread unwinds out of this call, which `libc`'s declaration does not allow.
unsafe extern "C-unwind" {
    fn getaddrinfo(
        node: *const c_char,
        service: *const c_char,
        hints: *const libc::addrinfo,
        result: *mut *mut libc::addrinfo,
    ) -> c_int;
}

/// A cancellation point: call it with nothing to drop on the stack, outside any `catch_unwind`.
pub fn look_up(node: Option<&CStr>, service: Option<&CStr>, hints: Option<NssHints>) -> Result<NssAddress, NssError> {
    let hints = hints.map(|hints| libc::addrinfo {
        ai_flags: hints.flags,
        ai_family: hints.family,
        ai_socktype: hints.socket_type,
        ai_protocol: hints.protocol,
        // SAFETY: all zeros is a valid `addrinfo`.
        ..unsafe { mem::zeroed() }
    });
    let text = |text: Option<&CStr>| text.map_or(ptr::null(), CStr::as_ptr);
    let mut list = ptr::null_mut();
    // SAFETY: each argument is null or valid. On success `list` has at least one entry, whose address
    // is `ai_addrlen` bytes long, and is ours to free.
    unsafe {
        let code = getaddrinfo(text(node), text(service), hints.as_ref().map_or(ptr::null(), ptr::from_ref), &mut list);
        if code != 0 {
            return Err(NssError::new(code));
        }
        let first = *list;
        let address = SockAddr::read(slice::from_raw_parts(first.ai_addr.cast(), first.ai_addrlen as usize));
        libc::freeaddrinfo(list);
        let address = address.ok_or(NssError::new(libc::EAI_FAMILY))?;
        Ok(NssAddress { address, socket_type: first.ai_socktype, protocol: first.ai_protocol })
    }
}

impl NssError {
    const EAI_ADDRFAMILY: c_int = -9;

    fn new(code: c_int) -> Self {
        let errno = match code {
            libc::EAI_SYSTEM => std::io::Error::last_os_error().raw_os_error().filter(|&e| e != 0).unwrap_or(libc::EIO),
            libc::EAI_AGAIN => libc::EAGAIN,
            libc::EAI_MEMORY => libc::ENOMEM,
            libc::EAI_FAMILY | Self::EAI_ADDRFAMILY => libc::EAFNOSUPPORT,
            _ if Self::means_unknown(code) => libc::ENOENT,
            _ => libc::EINVAL,
        };
        Self { code, errno }
    }

    fn means_unknown(code: c_int) -> bool {
        matches!(code, libc::EAI_NONAME | libc::EAI_NODATA)
    }

    /// Whether the name is unknown, or no name server answered: another source may know it.
    pub fn is_about_the_name(self) -> bool {
        Self::means_unknown(self.code) || self.code == libc::EAI_AGAIN
    }
}

impl std::fmt::Display for NssError {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        // SAFETY: `gai_strerror` returns a static C string for any code.
        out.write_str(&unsafe { CStr::from_ptr(libc::gai_strerror(self.code)) }.to_string_lossy())
    }
}
