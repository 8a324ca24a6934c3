//! Why a library is in this process. `dlopen` cannot be asked at exit: it would run constructors again.

use std::ffi::{CStr, c_char, c_int, c_void};

const DT_NULL: usize = 0;
const DT_NEEDED: usize = 1;
const DT_STRTAB: usize = 5;
const DT_SONAME: usize = 14;

struct Search<'a> {
    soname: &'a CStr,
    is_loaded: bool,
    is_needed: bool,
}

/// Whether it is loaded, and no other object links it.
pub fn is_opened_directly(soname: &CStr) -> bool {
    let mut search = Search { soname, is_loaded: false, is_needed: false };
    // SAFETY: `visit` is given the search, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.is_loaded && !search.is_needed
}

unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _size: usize, search: *mut c_void) -> c_int {
    // SAFETY: the loader keeps the object mapped during the call. Its dynamic section ends with `DT_NULL`,
    // and names are offsets into its string table.
    unsafe {
        let (object, search) = (&*object, &mut *search.cast::<Search>());
        let (base, headers) =
            (object.dlpi_addr as usize, (0..object.dlpi_phnum.into()).map(|n| *object.dlpi_phdr.add(n)));
        for header in headers.filter(|header| header.p_type == libc::PT_DYNAMIC) {
            let first = (base + header.p_vaddr as usize) as *const [usize; 2];
            let entries = || (0..).map(|n| *first.add(n)).take_while(|&[tag, _]| tag != DT_NULL);
            let Some([_, strings]) = entries().find(|&[tag, _]| tag == DT_STRTAB) else { continue };
            // The loader relocates this address, unless the section is read-only.
            let strings = if strings < base { base + strings } else { strings } as *const c_char;
            let has =
                |wanted| entries().any(|[tag, at]| tag == wanted && CStr::from_ptr(strings.add(at)) == search.soname);
            (search.is_loaded, search.is_needed) =
                (search.is_loaded || has(DT_SONAME), search.is_needed || has(DT_NEEDED));
        }
    }
    0
}
