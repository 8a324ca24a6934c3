//! The C header must be what cbindgen makes of the source.

#[test]
fn the_header_has_not_drifted() {
    let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let mut generated = Vec::new();
    cbindgen::Builder::new().with_config(config).with_src("src/capi/own.rs").generate().unwrap().write(&mut generated);
    if std::env::var_os("WRITE_HEADER").is_some() {
        std::fs::write("include/rdmaresolve.h", &generated).unwrap();
    }
    let committed = std::fs::read_to_string("include/rdmaresolve.h").unwrap();
    assert_eq!(committed, String::from_utf8(generated).unwrap(), "run `make header`");
}
