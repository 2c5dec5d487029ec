//! A project's own system packages, without root.
//!
//! ```text
//! manager.rs   the host's package manager, in a sandbox: resolves, fetches, verifies and unpacks
//! shelf.rs     what is stored: each package once, and a layer for each project
//! tree.rs      puts a layer together from packages, with what their scripts would have done
//! build.rs     from a list of names to a project's new layer
//! runs.rs      gives a run its layers, and those that it asks for
//! ```
//!
//! A layer never changes. A new one takes its place whole, and runs keep the one that they have.

mod alternatives;
mod build;
mod manager;
mod runs;
mod shelf;
mod tree;

pub use build::{Change, Installer};
pub use runs::provide;
pub use shelf::{Contents, PackageName, Refusal, Shelf};
