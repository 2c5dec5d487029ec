//! Imports point down the table in `docs/architecture.md`, and no modules import each other in a
//! circle.
#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};

/// A module's path from the crate's root.
type Module = Vec<String>;

/// Collects the paths that start with `crate` or `super`, made absolute. It passes over unit tests.
struct Imports {
    module: Module,
    found: BTreeSet<Module>,
}

impl Imports {
    fn add(&mut self, path: &[String]) {
        let ups = path.iter().take_while(|part| *part == "super").count();
        if path[0] == "crate" {
            self.found.insert(path[1..].to_vec());
        } else if ups > 0 {
            self.found
                .insert([&self.module[..self.module.len() - ups], &path[ups..]].concat());
        }
    }

    fn add_tree(&mut self, start: &[String], tree: &syn::UseTree) {
        let with = |name: &syn::Ident| [start, &[name.to_string()]].concat();
        match tree {
            syn::UseTree::Path(path) => self.add_tree(&with(&path.ident), &path.tree),
            syn::UseTree::Name(name) => self.add(&with(&name.ident)),
            syn::UseTree::Rename(name) => self.add(&with(&name.ident)),
            syn::UseTree::Glob(_) => self.add(start),
            syn::UseTree::Group(group) => group
                .items
                .iter()
                .for_each(|tree| self.add_tree(start, tree)),
        }
    }
}

impl Visit<'_> for Imports {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_tree(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.add(&Vec::from_iter(
            path.segments.iter().map(|part| part.ident.to_string()),
        ));
        visit::visit_path(self, path);
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_item_mod(&mut self, _: &syn::ItemMod) {}
}

fn project_file(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
}

/// Each module of the product, with what it imports.
fn imports() -> BTreeMap<Module, BTreeSet<Module>> {
    ["src", "crates/cordon-policy/src"]
        .into_iter()
        .flat_map(imports_in)
        .collect()
}

fn imports_in(source: &str) -> BTreeMap<Module, BTreeSet<Module>> {
    let source = project_file(source);
    let mut all = BTreeMap::new();
    for entry in walkdir::WalkDir::new(&source) {
        let file = entry.unwrap().into_path();
        let name = file.strip_prefix(&source).unwrap().to_str().unwrap();
        let Some(name) = name.strip_suffix(".rs") else {
            continue;
        };
        let module: Module = name
            .split('/')
            .filter(|part| *part != "mod")
            .map(str::to_owned)
            .collect();
        if module
            .iter()
            .any(|part| ["lib", "main", "properties", "tests", "fixture"].contains(&part.as_str()))
        {
            continue;
        }
        let mut imports = Imports {
            module,
            found: BTreeSet::new(),
        };
        imports.visit_file(&syn::parse_file(&fs::read_to_string(&file).unwrap()).unwrap());
        all.insert(imports.module, imports.found);
    }
    all
}

/// The row of each top-level module in the table.
fn rows() -> BTreeMap<String, usize> {
    let page = fs::read_to_string(project_file("docs/architecture.md")).unwrap();
    let table = page
        .lines()
        .skip_while(|line| *line != "| Module | Job |")
        .skip(2);
    let mut rows = BTreeMap::new();
    for (row, line) in table.take_while(|line| line.starts_with('|')).enumerate() {
        for name in line.split('|').nth(1).unwrap().split(',') {
            let name = name.trim_matches([' ', '`', '/']).trim_end_matches(".rs");
            rows.insert(name.to_owned(), row);
        }
    }
    rows
}

#[test]
fn imports_point_down_the_table() {
    let rows = rows();
    let mut wrong = BTreeSet::new();
    for (module, imported) in imports() {
        assert!(
            rows.contains_key(&module[0]),
            "{} is not in the table",
            module[0]
        );
        for other in imported.iter().filter(|other| other[0] != module[0]) {
            if rows
                .get(&other[0])
                .is_some_and(|row| *row <= rows[&module[0]])
            {
                wrong.insert(format!(
                    "{} imports {}",
                    module.join("::"),
                    other.join("::")
                ));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let all = imports();
    // An import counts as one between the two siblings at which the paths part.
    let mut edges = BTreeSet::new();
    for (module, imported) in &all {
        for other in imported {
            let shared = module
                .iter()
                .zip(other)
                .take_while(|(ours, theirs)| ours == theirs)
                .count();
            if let (Some(from), Some(to)) = (module.get(..=shared), other.get(..=shared))
                && all.contains_key(to)
            {
                edges.insert((from.join("::"), to.join("::")));
            }
        }
    }
    assert!(edges.len() > 100, "the imports were not found");

    // An edge that leads nowhere, or that nothing leads to, is part of no circle.
    loop {
        let before = edges.clone();
        edges.retain(|(from, to)| {
            before.iter().any(|edge| edge.0 == *to) && before.iter().any(|edge| edge.1 == *from)
        });
        if edges.len() == before.len() {
            break;
        }
    }
    assert!(edges.is_empty(), "{edges:#?}");
}
