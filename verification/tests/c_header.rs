//! The C header is what the source gives.

#[test]
fn header_is_current() {
    let folder = std::path::Path::new("../bindings/c");
    let config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(folder.join("src/lib.rs"));
    let has_changed = builder.generate().unwrap().write_to_file(folder.join("include/kvferry.h"));
    assert!(!has_changed, "kvferry.h was out of date, and is now rewritten");
}
