//! The crate's imports run one way, between its modules and between the files of each folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

type Imports = BTreeMap<String, BTreeSet<String>>;

/// The names that follow `prefix` in a file, leaving out its tests.
fn names_after(prefix: &str, file: &Path) -> Vec<String> {
    let text = fs::read_to_string(file).unwrap();
    let code = text.split("#[cfg(test)]").next().unwrap();
    let name = |rest: &str| rest.chars().take_while(|&c| c.is_alphanumeric() || c == '_').collect();
    code.split(prefix).skip(1).map(name).collect()
}

fn stem(path: &Path) -> String {
    path.file_stem().unwrap().to_str().unwrap().to_owned()
}

/// Takes away whatever imports nothing that is left. What remains is a circle, or imports a name that is no module.
fn tangled(mut imports: Imports) -> Imports {
    while let Some(leaf) = imports.iter().find(|(_, names)| names.is_empty()).map(|(name, _)| name.clone()) {
        imports.remove(&leaf);
        for names in imports.values_mut() {
            names.remove(&leaf);
        }
    }
    imports
}

#[test]
fn no_imports_run_in_a_circle() {
    let entries = |folder: &Path| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect::<Vec<_>>();
    let mut modules = Imports::new();
    for module in entries(Path::new(env!("CARGO_MANIFEST_DIR"))).iter().filter(|path| stem(path) != "tests") {
        let files = if module.is_dir() { entries(module) } else { vec![module.clone()] };
        modules.insert(stem(module), files.iter().flat_map(|file| names_after("crate::", file)).collect());
        let within = files.iter().map(|file| (stem(file), names_after("super::", file).into_iter().collect()));
        assert_eq!(tangled(within.collect()), Imports::new(), "in {}", module.display());
    }
    assert!(modules["process"].contains("caches"));
    assert_eq!(tangled(modules), Imports::new());
}
