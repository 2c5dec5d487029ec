//! How many tokens each agent has taken on each day, by UTC.

use rusqlite::{OptionalExtension, TransactionBehavior, params};

use crate::api::Result;
use crate::store::Store;

impl Store {
    pub fn add_tokens<'a>(&self, agents: impl Iterator<Item = &'a str>, tokens: u64) -> Result<()> {
        // The bound keeps the sum an integer.
        let sql = "INSERT INTO spending VALUES (?, date(), ?) \
                   ON CONFLICT DO UPDATE SET tokens = min(tokens + excluded.tokens, 1 << 61)";
        self.with(|db| {
            let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            for agent in agents {
                let values = params![agent, tokens.min(1 << 61) as i64];
                transaction.prepare_cached(sql)?.execute(values)?;
            }
            transaction.commit()
        })
    }

    pub fn tokens_today(&self, agent: &str) -> Result<u64> {
        let sql = "SELECT tokens FROM spending WHERE agent = ? AND day = date()";
        let tokens = self.read(|db| {
            let mut query = db.prepare_cached(sql)?;
            query.query_row([agent], |row| row.get(0)).optional()
        })?;
        Ok(tokens.map_or(0, i64::unsigned_abs))
    }
}
