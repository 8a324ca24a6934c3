//! Tells `rdmaresolve run --report` of a program that took librdmacm by `dlopen`, where no preload reaches.

use std::fs::OpenOptions;
use std::io::Write;

use drivers::sys::{environment, loaded};

use super::guarded;

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = report_bypass;

extern "C" fn report_bypass() {
    let Some((_, report)) = environment::variables().iter().find(|(name, _)| name == "REPORT_FILE") else { return };
    guarded(|| {
        loaded::is_opened_directly(c"librdmacm.so.1").then_some(())?;
        OpenOptions::new().append(true).open(report).ok()?.write_all(&[1]).ok()
    });
}
