fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,librdmaresolve.so.0");
    // The helper thread and the fork handlers must outlive a dlclose.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
