//! Whether a library is in this process, and why. `dlopen` would search the disk, and at exit would run constructors again.

use std::ffi::{CStr, c_char, c_int, c_void};

const DT_NULL: usize = 0;
const DT_NEEDED: usize = 1;
const DT_STRTAB: usize = 5;
const DT_SONAME: usize = 14;

struct Search<'a> {
    name: &'a CStr,
    /// Whether an object has it as its file's name, as its soname, and among those that it links.
    has_file: bool,
    is_loaded: bool,
    is_needed: bool,
}

/// Whether it is loaded, and no other object links it.
pub fn is_opened_directly(soname: &CStr) -> bool {
    let search = search(soname);
    search.is_loaded && !search.is_needed
}

pub fn has_file(name: &CStr) -> bool {
    search(name).has_file
}

fn search(name: &CStr) -> Search<'_> {
    let mut search = Search { name, has_file: false, is_loaded: false, is_needed: false };
    // SAFETY: `visit` is given the search, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search
}

unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _size: usize, search: *mut c_void) -> c_int {
    // SAFETY: the loader keeps the object mapped during the call. Its dynamic section ends with `DT_NULL`,
    // and names are offsets into its string table.
    unsafe {
        let (object, search) = (&*object, &mut *search.cast::<Search>());
        search.has_file |= !object.dlpi_name.is_null()
            && CStr::from_ptr(object.dlpi_name).to_bytes().ends_with(search.name.to_bytes());
        let (base, headers) =
            (object.dlpi_addr as usize, (0..object.dlpi_phnum.into()).map(|n| *object.dlpi_phdr.add(n)));
        for header in headers.filter(|header| header.p_type == libc::PT_DYNAMIC) {
            let first = (base + header.p_vaddr as usize) as *const [usize; 2];
            let entries = || (0..).map(|n| *first.add(n)).take_while(|&[tag, _]| tag != DT_NULL);
            let Some([_, strings]) = entries().find(|&[tag, _]| tag == DT_STRTAB) else { continue };
            // The loader relocates this address, unless the section is read-only.
            let strings = if strings < base { base + strings } else { strings } as *const c_char;
            let has =
                |wanted| entries().any(|[tag, at]| tag == wanted && CStr::from_ptr(strings.add(at)) == search.name);
            (search.is_loaded, search.is_needed) =
                (search.is_loaded || has(DT_SONAME), search.is_needed || has(DT_NEEDED));
        }
    }
    0
}
