//! cordon beside its peers, taking turns in one run. `benches/run` installs the peers and starts
//! this.
//!
//! Arguments name the sections to run. Those marked here need what `CORDON_BENCH_TOOLS` holds.

#![allow(clippy::unwrap_used)]

mod checkpoints;
mod client;
mod files;
mod latency;
mod machine;
mod network;
mod projects;
mod report;
mod scale;
mod snapshots;

const SECTIONS: [(&str, fn()); 20] = [
    ("cold", latency::cold),
    ("calls", latency::calls), // tools
    ("home", latency::home),
    ("remote", latency::remote), // sshd, and so root
    ("snapshots", snapshots::all),
    ("checkpoints", checkpoints::all),
    ("many", checkpoints::many),
    ("guards", projects::guards),
    ("repositories", projects::repositories),
    ("views", projects::views),
    ("memory", projects::memory),
    ("history", latency::history),
    ("load", scale::load),
    ("build", scale::build), // tools
    ("bulk", scale::bulk),
    ("network", network::all),
    ("search", files::search),
    ("transfer", files::transfer),
    ("jobs", scale::jobs),
    ("idle", scale::idle),
];

fn main() {
    let wanted: Vec<_> = std::env::args()
        .skip(1)
        .filter(|word| !word.starts_with('-'))
        .collect();
    assert!(
        wanted
            .iter()
            .all(|word| SECTIONS.iter().any(|(name, _)| name == word)),
        "there is no such section"
    );
    for (name, section) in SECTIONS
        .iter()
        .filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|word| word == name))
    {
        println!("\n== {name}");
        section();
    }
}
