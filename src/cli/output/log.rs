//! Sends `tracing` to standard error, redacted, one event a line.

use std::io;
use std::io::Write;
use std::sync::Arc;

use cordon_policy::config::compat::Compat;
use cordon_policy::redact::Redactor;
use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::api::text::printable;

static REDACTOR: Mutex<Option<Arc<Redactor>>> = Mutex::new(None);

/// A server logs what it does, with times. Any other command only warns. A second call does
/// nothing.
pub fn start(server: Option<Option<Compat>>) {
    let is_server = server.is_some();
    let default = if is_server {
        LevelFilter::INFO
    } else {
        LevelFilter::WARN
    };
    let variables = ["CORDON_LOG"]
        .into_iter()
        .chain((server == Some(Some(Compat::CommandServer))).then_some("LOG_LEVEL"));
    let parse = |text: String| {
        text.to_lowercase()
            .replace("warning", "warn")
            .replace("critical", "error")
            .trim_matches([' ', '"', '\'', '\r'])
            .parse()
            .ok()
    };
    let level = variables
        .flat_map(std::env::var)
        .find_map(parse)
        .unwrap_or(default);
    // Libraries log whole messages, so they stay quiet unless asked.
    let libraries = if level > LevelFilter::INFO {
        level
    } else {
        LevelFilter::OFF
    };
    let filter = Targets::new()
        .with_target("cordon", level)
        .with_default(libraries);
    let format = tracing_subscriber::fmt::layer().with_writer(|| Sink);
    let format = if is_server {
        format.with_target(false).boxed()
    } else {
        format.without_time().with_target(false).boxed()
    };
    let _ = tracing_subscriber::registry()
        .with(format.with_filter(filter))
        .try_init();
    if is_server {
        std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    }
}

pub fn redact_with(redactor: &Arc<Redactor>) {
    *REDACTOR.lock() = Some(Arc::clone(redactor));
}

/// The formatter hands over each event in one piece.
struct Sink;

impl Write for Sink {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(event);
        let redactor = REDACTOR.lock().clone();
        let text = redactor.map_or_else(
            || text.to_string(),
            |redactor| redactor.text(&text).into_owned(),
        );
        // There is nowhere to report that the log can't be written.
        let _ = io::stderr().write_all(
            format!(
                "{}\n",
                printable(text.trim().replace("\n  ", "; ").as_str(), false)
            )
            .as_bytes(),
        );
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
