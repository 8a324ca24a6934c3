//! Tells `rdmaresolve run --report` of a program that took librdmacm by `dlopen`, where no preload reaches.

use std::fs::OpenOptions;
use std::io::Write;

use drivers::sys::environment;
use drivers::sys::library::Library;

use super::{guarded, stock};

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = report_bypass;

extern "C" fn report_bypass() {
    let Some((_, report)) = environment::variables().iter().find(|(name, _)| name == "REPORT_FILE") else { return };
    guarded(|| {
        // SAFETY: the function is never called.
        let is_linked = || unsafe { Library::NEXT.function::<extern "C" fn()>(c"rdma_create_id") }.is_some();
        Library::if_loaded(c"librdmacm.so.1").filter(|_| !stock::has_been_needed() && !is_linked())?;
        OpenOptions::new().append(true).open(report).ok()?.write_all(&[1]).ok()
    });
}
