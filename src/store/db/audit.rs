//! The audit log. A record goes in before the work starts, and is completed afterwards.

use rusqlite::{Connection, params};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::search;
use crate::api::text::name_of;
use crate::api::{AuditDetail, AuditRecord, Result, State, Timestamp};
use crate::store::ipc::control::ServerId;
use crate::store::{Store, json_column, to_json};

/// The owner and the client of what is done on the command line.
pub const OPERATOR: &str = "cli";
const CALLS_A_CHECKPOINT: i64 = 256;

/// With the record's time, since a database that has taken the place of a deleted one counts from 1
/// again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AuditId {
    row: i64,
    time: i64,
}

#[derive(Clone)]
pub struct NewAudit {
    pub owner: String,
    pub client: String,
    pub tool: String,
    pub arguments: Value,
}

/// The record of a call that is under way.
#[derive(Clone)]
pub enum CallRecord {
    /// It goes in with the call's job, in one commit.
    Unwritten(NewAudit),
    Stored(AuditId),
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
    /// The latest records before the one with this id that have these words.
    Search {
        before: i64,
        text: &'a str,
    },
}

impl Store {
    pub fn open_audit(&self, server: ServerId, new: &NewAudit) -> Result<AuditId> {
        self.with(|db| self.insert_audit(db, Some(server), new, &AuditDetail::running()))
    }

    /// Completes a record, or records something that is over already.
    pub fn close_audit(&self, record: &CallRecord, detail: &AuditDetail) -> Result<()> {
        self.with(|db| self.write_audit(db, record, None, detail))
            .map(drop)
    }

    pub fn add_audit(&self, new: &NewAudit, detail: &AuditDetail) -> Result<()> {
        self.with(|db| self.insert_audit(db, None, new, detail))
            .map(drop)
    }

    pub(in crate::store) fn write_audit(
        &self,
        db: &Connection,
        record: &CallRecord,
        server: Option<ServerId>,
        detail: &AuditDetail,
    ) -> rusqlite::Result<AuditId> {
        match record {
            CallRecord::Unwritten(new) => self.insert_audit(db, server, new, detail),
            CallRecord::Stored(id) => update(db, *id, server, detail).map(|()| *id),
        }
    }

    fn insert_audit(
        &self,
        db: &Connection,
        server: Option<ServerId>,
        new: &NewAudit,
        detail: &AuditDetail,
    ) -> rusqlite::Result<AuditId> {
        let time = Timestamp::now();
        let values = params![
            time,
            new.owner,
            new.client,
            new.tool,
            to_json(&new.arguments)?,
            server,
            to_json(detail)?
        ];
        let row = db
            .prepare_cached("INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)")?
            .insert(values)?;
        if row % CALLS_A_CHECKPOINT == 0 {
            self.flush_due.notify_one();
        }
        Ok(AuditId { row, time: time.0 })
    }

    /// At most `limit` records, oldest first.
    pub fn audit(&self, query: AuditQuery<'_>, limit: u32) -> Result<Vec<AuditRecord>> {
        let has_words = search::has_all("concat_ws(' ', client, tool, arguments, detail)", "?");
        let searching = format!("WHERE id < ? AND {has_words} ORDER BY id DESC");
        let (sql, values) = match &query {
            AuditQuery::Latest { owner } => {
                ("WHERE owner = ? ORDER BY id DESC", params![*owner, limit])
            }
            AuditQuery::After { id, since } => (
                "WHERE id > ? AND time >= ? ORDER BY id",
                params![*id, *since, limit],
            ),
            AuditQuery::Search { before, text } => {
                (&*searching, params![*before, search::patterns(text), limit])
            }
            AuditQuery::One { id } => ("WHERE id = ?", params![*id, limit]),
        };
        let mut records: Vec<_> = self.read(|db| {
            let mut query = db.prepare_cached(&format!("SELECT * FROM audit {sql} LIMIT ?"))?;
            let records = query.query_map(values, |row| {
                let mut detail: AuditDetail = json_column(row, "detail")?;
                if row
                    .get::<_, Option<ServerId>>("server")?
                    .is_some_and(|server| self.is_dead(server))
                {
                    detail.outcome = name_of(State::Interrupted);
                }
                Ok(AuditRecord {
                    id: row.get("id")?,
                    time: row.get("time")?,
                    client: row.get("client")?,
                    tool: row.get("tool")?,
                    arguments: json_column(row, "arguments")?,
                    detail,
                })
            });
            records?.collect()
        })?;
        records.sort_by_key(|record| record.id);
        Ok(records)
    }
}

/// `server` is the process that will complete the record, or `None` if this does.
pub(in crate::store) fn update(
    db: &Connection,
    id: AuditId,
    server: Option<ServerId>,
    detail: &AuditDetail,
) -> rusqlite::Result<()> {
    let mut statement =
        db.prepare_cached("UPDATE audit SET server = ?, detail = ? WHERE id = ? AND time = ?")?;
    statement
        .execute(params![server, to_json(detail)?, id.row, id.time])
        .map(drop)
}
