//! Sizes and lengths of time, as people write them in a file or a flag.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A number of bytes, written as `512M`, `1.5 GiB` or `4096`. Units are powers of 1024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ByteSize(pub u64);

const SIZE_UNITS: [(&str, u64); 4] = [
    ("T", 1 << 40),
    ("G", 1 << 30),
    ("M", 1 << 20),
    ("K", 1 << 10),
];

impl FromStr for ByteSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || format!("{text:?} is not a size; write one like 512M or 4G");
        let upper = text.trim().to_ascii_uppercase();
        let digits = upper.trim_end_matches(char::is_alphabetic);
        let unit = &upper[digits.len()..];
        let scale = match unit
            .strip_suffix("IB")
            .or(unit.strip_suffix('B'))
            .unwrap_or(unit)
        {
            "" => 1,
            unit => {
                SIZE_UNITS
                    .iter()
                    .find(|(name, _)| *name == unit)
                    .ok_or_else(invalid)?
                    .1
            }
        };
        let bytes = digits.trim().parse::<f64>().map_err(|_| invalid())? * scale as f64;
        if !(1.0..i64::MAX as f64).contains(&bytes) {
            return Err(invalid());
        }
        Ok(Self(bytes as u64))
    }
}

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match SIZE_UNITS
            .iter()
            .find(|(_, scale)| self.0.is_multiple_of(*scale))
        {
            Some((unit, scale)) => write!(f, "{}{unit}", self.0 / scale),
            None => write!(f, "{}", self.0),
        }
    }
}

/// A length of time, written as seconds (`90`, `0.5`) or with a unit (`12h`, `14d`).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, schemars::JsonSchema)]
pub struct Span(#[schemars(with = "f64")] pub Duration);

impl Span {
    /// A century. Anything longer would overflow a clock.
    const MAX: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    /// For settings where 0 means "no limit".
    pub fn unless_zero(self) -> Option<Duration> {
        (!self.0.is_zero()).then_some(self.0)
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let duration = match lower.parse::<f64>() {
            Ok(seconds) if seconds > Self::MAX.as_secs_f64() => Some(Self::MAX),
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            Err(_) => humantime::parse_duration(&lower).ok(),
        };
        duration
            .map(|duration| Self(duration.min(Self::MAX)))
            .ok_or_else(|| {
                format!("{text:?} is not a length of time; write seconds, or one like 90m or 14d")
            })
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} s", self.0.as_secs_f64())
    }
}

impl Serialize for ByteSize {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0.subsec_nanos() {
            0 => serializer.serialize_u64(self.0.as_secs()),
            _ => serializer.serialize_f64(self.0.as_secs_f64()),
        }
    }
}

impl<'de> Deserialize<'de> for ByteSize {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_scalar(deserializer)
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_scalar(deserializer)
    }
}

/// Reads a string or a number through `T`'s own parser.
pub fn parse_scalar<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: fmt::Display>,
{
    let text = match serde_json::Value::deserialize(deserializer)? {
        serde_json::Value::String(text) => text,
        serde_json::Value::Number(number) => number.to_string(),
        other => {
            return Err(de::Error::custom(format!(
                "expected a string or a number, not {other}"
            )));
        }
    };
    text.parse().map_err(de::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_means_the_same_however_it_is_spelt() {
        for text in ["512M", "512m", " 512 MB ", "512MiB", "0.5G", "536870912"] {
            assert_eq!(text.parse(), Ok(ByteSize(512 << 20)), "{text}");
        }
        for text in ["", "M", "0", "-1G", "4X", "nan", "1e30"] {
            assert!(text.parse::<ByteSize>().is_err(), "{text}");
        }
        assert_eq!(ByteSize(3 << 29).to_string(), "1536M");
    }

    #[test]
    fn a_span_is_seconds_unless_it_has_a_unit() {
        for text in ["7200", "2h", " 2H ", "120m", "2 hours"] {
            assert_eq!(text.parse(), Ok(Span::seconds(7200)), "{text}");
        }
        assert_eq!("1e300".parse(), Ok(Span(Span::MAX)));
        assert!("-1".parse::<Span>().is_err());
        assert!("soon".parse::<Span>().is_err());
    }
}
