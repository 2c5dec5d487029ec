//! A view in cordon's state: its private tree, and what its runs have changed there.

mod in_use;
mod kept;
mod lifecycle;
mod migrate;
mod moves;
mod private_tree;
mod scan;
mod set;
mod stock;
mod sweep;
mod view;

pub use in_use::{ViewInUse, ViewsInUse};
pub use scan::ScanMode;
pub use set::ViewSet;
pub use stock::MAX_READ_BYTES;
pub use sweep::{sweep, sweep_now};
pub use view::{View, take_turn};
