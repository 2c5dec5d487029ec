//! Token buckets: one for each client, and one for each client and tool.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::time::Instant;

use cordon_policy::config::file::{Config, Rate};
use parking_lot::Mutex;

use crate::api::{Code, Result};

const FAILED_LOGINS: Rate = Rate {
    per_second: 0.2,
    burst: NonZeroU32::new(200).unwrap(),
};

const UNLIMITED: Rate = Rate {
    per_second: 0.0,
    burst: NonZeroU32::MIN,
};

/// Keyed by owner and tool. The client's own bucket has no tool.
#[derive(Default)]
pub struct Rates(Mutex<HashMap<(String, Option<String>), Bucket>>);

struct Bucket {
    tokens: f64,
    filled: Instant,
}

impl Rates {
    pub fn admit(&self, owner: &str, tool: &str, config: &Config) -> Result<()> {
        self.admit_with(config.rate, owner, tool, config)
    }

    /// For a call that the client's own bucket has paid for already.
    pub fn admit_again(&self, owner: &str, tool: &str, config: &Config) -> Result<()> {
        self.admit_with(UNLIMITED, owner, tool, config)
    }

    fn admit_with(
        &self,
        client_rate: Rate,
        owner: &str,
        tool: &str,
        config: &Config,
    ) -> Result<()> {
        let own = config.tool(tool);
        let tool_rate = match (own.per_second, own.burst) {
            (None, None) => UNLIMITED,
            (per_second, burst) => {
                let per_second = per_second.unwrap_or(config.rate.per_second);
                let one_second =
                    NonZeroU32::new(per_second.ceil() as u32).unwrap_or(NonZeroU32::MIN);
                Rate {
                    per_second,
                    burst: burst.unwrap_or(one_second),
                }
            }
        };
        self.take(
            owner,
            &[(None, client_rate), (Some(tool), tool_rate)],
            Instant::now(),
        )
        .map_err(|(tool, seconds)| {
            let error = Code::RateLimited.because(format_args!(
                "the rate limit for {} is reached",
                tool.unwrap_or("this client")
            ));
            error.fix(format_args!(
                "retry in {} s",
                (seconds * 100.0).ceil() / 100.0
            ))
        })
    }

    pub fn admit_failed_login(&self) -> bool {
        self.take("", &[(None, FAILED_LOGINS)], Instant::now())
            .is_ok()
    }

    /// Takes a token from every bucket or from none. The error is the longest wait, and whose it
    /// is.
    fn take<'a>(
        &self,
        owner: &str,
        rates: &[(Option<&'a str>, Rate)],
        now: Instant,
    ) -> Result<(), (Option<&'a str>, f64)> {
        let mut buckets = self.0.lock();
        let key = |tool: &Option<&str>| (owner.to_owned(), tool.map(String::from));
        let rates = rates.iter().filter(|(_, rate)| rate.per_second > 0.0);
        let mut longest = (None, 0.0);
        for (tool, Rate { per_second, burst }) in rates.clone() {
            let bucket = buckets.entry(key(tool)).or_insert(Bucket {
                tokens: f64::MAX,
                filled: now,
            });
            bucket.tokens = (bucket.tokens + (now - bucket.filled).as_secs_f64() * per_second)
                .min(burst.get().into());
            bucket.filled = now;
            let wait = (1.0 - bucket.tokens) / per_second;
            if wait > longest.1 {
                longest = (*tool, wait);
            }
        }
        if longest.1 > 0.0 {
            return Err(longest);
        }
        for (tool, _) in rates {
            buckets
                .entry(key(tool))
                .and_modify(|bucket| bucket.tokens -= 1.0);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_refused_call_costs_nothing_and_learns_when_to_retry() {
        let rate = |per_second, burst| Rate {
            per_second,
            burst: NonZeroU32::new(burst).unwrap(),
        };
        let client = (None, rate(1.0, 2));
        let tool = (Some("exec"), rate(0.25, 1));
        let rates = Rates::default();
        let start = Instant::now();

        assert_eq!(rates.take("a", &[client, tool], start), Ok(()));
        assert_eq!(
            rates.take("a", &[client, tool], start),
            Err((Some("exec"), 4.0))
        );
        assert_eq!(rates.take("a", &[client], start), Ok(()));
        assert_eq!(rates.take("a", &[client], start), Err((None, 1.0)));
        assert_eq!(rates.take("b", &[client, tool], start), Ok(()));
        assert_eq!(
            rates.take("a", &[client, tool], start + Duration::from_secs(4)),
            Ok(())
        );
    }
}
