//! Points in time, as they are stored and shown.

use std::fmt;
use std::time::{Duration, SystemTime};

use schemars::JsonSchema;
use serde::{Serialize, Serializer};

/// Milliseconds since 1970, shown as RFC 3339 in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, JsonSchema)]
#[schemars(description = "A time in RFC 3339 form.", extend("format" = super::text::KEYWORD))]
pub struct Timestamp(#[schemars(with = "String")] pub i64);

impl Timestamp {
    pub fn now() -> Self {
        Self(
            SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .as_millis() as i64,
        )
    }

    pub fn ago(age: Duration) -> Self {
        Self(Self::now().0 - age.as_millis() as i64)
    }

    pub fn after(delay: Duration) -> Self {
        Self(Self::now().0 + delay.as_millis() as i64)
    }

    pub fn elapsed_ms(self) -> u64 {
        (Self::now().0 - self.0).max(0) as u64
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_seconds(
            SystemTime::UNIX_EPOCH + Duration::from_millis(self.0.max(0) as u64),
        )
        .fmt(f)
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
