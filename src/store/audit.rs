//! The audit log. A record goes in before the work starts, and is completed afterwards.

use rusqlite::{Connection, params};
use serde_json::Value;

use super::{ServerId, Store, json_column, to_json};
use crate::wire::{AuditDetail, AuditRecord, Result, Timestamp};

/// With the record's time, since a database that has taken the place of a deleted one counts from 1 again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AuditId {
    row: i64,
    time: Timestamp,
}

pub struct NewAudit<'a> {
    pub owner: &'a str,
    pub client: &'a str,
    pub tool: &'a str,
    pub arguments: &'a Value,
}

#[derive(Clone, Copy)]
pub enum AuditQuery<'a> {
    /// The latest records of one owner.
    Latest {
        owner: &'a str,
    },
    /// The first records after the one with this id, and no older than this.
    After {
        id: i64,
        since: Timestamp,
    },
    One {
        id: i64,
    },
}

impl AuditId {
    /// Names no record.
    pub const UNRECORDED: Self = Self { row: -1, time: Timestamp(0) };

    /// Whether enough calls have been recorded for a checkpoint to be due.
    pub fn is_milestone(self) -> bool {
        self.row % 256 == 0
    }
}

impl Store {
    pub fn open_audit(&self, server: ServerId, new: &NewAudit<'_>) -> Result<AuditId> {
        self.insert_audit(Some(server), new, &AuditDetail { outcome: "running".into(), ..AuditDetail::default() })
    }

    /// Records something that is over already.
    pub fn add_audit(&self, new: &NewAudit<'_>, detail: &AuditDetail) -> Result<()> {
        self.insert_audit(None, new, detail).map(drop)
    }

    pub fn close_audit(&self, id: AuditId, detail: &AuditDetail) -> Result<()> {
        self.with(|db| update(db, id, None, detail))
    }

    fn insert_audit(&self, server: Option<ServerId>, new: &NewAudit<'_>, detail: &AuditDetail) -> Result<AuditId> {
        let time = Timestamp::now();
        self.with(|db| {
            let values =
                params![time, new.owner, new.client, new.tool, to_json(new.arguments)?, server, to_json(detail)?];
            db.prepare_cached("INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)")?
                .insert(values)
                .map(|row| AuditId { row, time })
        })
    }

    /// At most `limit` records, oldest first.
    pub fn audit(&self, query: AuditQuery<'_>, limit: u32) -> Result<Vec<AuditRecord>> {
        self.settle_dead_servers()?;
        let (sql, values) = match &query {
            AuditQuery::Latest { owner } => ("WHERE owner = ? ORDER BY id DESC", params![*owner, limit]),
            AuditQuery::After { id, since } => ("WHERE id > ? AND time >= ? ORDER BY id", params![*id, *since, limit]),
            AuditQuery::One { id } => ("WHERE id = ?", params![*id, limit]),
        };
        let mut records: Vec<_> = self.with(|db| {
            let mut query = db.prepare_cached(&format!("SELECT * FROM audit {sql} LIMIT ?"))?;
            let records = query.query_map(values, |row| {
                Ok(AuditRecord {
                    id: row.get("id")?,
                    time: row.get("time")?,
                    client: row.get("client")?,
                    tool: row.get("tool")?,
                    arguments: json_column(row, "arguments")?,
                    detail: json_column(row, "detail")?,
                })
            });
            records?.collect()
        })?;
        records.sort_by_key(|record| record.id);
        Ok(records)
    }
}

/// `server` is the process that will complete the record, or `None` if this does.
pub(super) fn update(
    db: &Connection,
    id: AuditId,
    server: Option<ServerId>,
    detail: &AuditDetail,
) -> rusqlite::Result<()> {
    let mut statement = db.prepare_cached("UPDATE audit SET server = ?, detail = ? WHERE id = ? AND time = ?")?;
    statement.execute(params![server, to_json(detail)?, id.row, id.time]).map(drop)
}
