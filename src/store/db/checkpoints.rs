//! The records of checkpoints. Each names a state whose content is among the objects.

use std::path::{Path, PathBuf};

use rusqlite::{Connection, OptionalExtension, Params, Row, params};

use crate::api::{CheckpointId, CheckpointSummary, JobId, Name, Result, Timestamp};
use crate::store::Store;

#[derive(Clone)]
pub struct CheckpointRecord {
    /// It gets its own when it is added.
    pub id: CheckpointId,
    pub workspace: PathBuf,
    pub time: Timestamp,
    /// `None` while the job that it comes before is running.
    pub ended: Option<Timestamp>,
    pub job: Option<JobId>,
    pub step: u32,
    pub owner: String,
    pub profile: String,
    pub summary: String,
    pub is_service: bool,
    pub root: String,
    /// The state at the job's end, if that was seen.
    pub after: Option<String>,
}

impl CheckpointRecord {
    /// Whether the workspace may have been different after its call.
    pub fn is_before_change(&self) -> bool {
        self.after.as_ref() != Some(&self.root)
    }

    pub fn summary(&self) -> CheckpointSummary {
        CheckpointSummary {
            id: self.id,
            time: self.time,
            job_id: self.job,
            step: self.step,
            before: self.summary.clone(),
            workspace: Name(self.workspace.clone()).to_string(),
        }
    }
}

impl Store {
    pub fn add_checkpoint(&self, new: &CheckpointRecord) -> Result<CheckpointId> {
        self.with(|db| {
            let transaction = db.transaction()?;
            if let (Some(job), 0) = (new.job, new.step) {
                remove_unended(&transaction, job, Some(&new.workspace))?;
            }
            let id = insert(&transaction, new)?;
            transaction.commit().map(|()| id)
        })
    }

    /// For a job that turns out to have none.
    pub fn withdraw_checkpoint(&self, job: JobId, workspace: &Path) -> Result<()> {
        self.with(|db| remove_unended(db, job, Some(workspace)))
    }

    /// Records the state in which a job has left its workspace, if that is known.
    pub fn end_checkpoint(&self, id: CheckpointId, after: Option<&str>) -> Result<()> {
        let sql = "UPDATE checkpoints SET ended = ?, after = ? WHERE id = ?";
        self.with(|db| {
            db.prepare_cached(sql)?
                .execute(params![Timestamp::now(), after, id])
        })
        .map(drop)
    }

    pub fn remove_checkpoints(&self, ids: &[CheckpointId]) -> Result<()> {
        let sql = "DELETE FROM checkpoints WHERE id IN (SELECT value FROM json_each(?))";
        let ids = serde_json::Value::from_iter(ids.iter().map(|id| id.0));
        self.with(|db| db.execute(sql, [ids.to_string()]).map(drop))
    }

    pub fn checkpoint(&self, id: CheckpointId) -> Result<Option<CheckpointRecord>> {
        Ok(self.select("id = ?", [id])?.pop())
    }

    /// Those from before `job`, one for each of its projects. That of its workspace comes first.
    pub fn checkpoints_of(&self, job: JobId) -> Result<Vec<CheckpointRecord>> {
        self.select("job = ? AND step = 0 ORDER BY id", [job])
    }

    /// The first in the workspace since the job of `earlier` has ended.
    pub fn checkpoint_after(&self, earlier: &CheckpointRecord) -> Result<Option<CheckpointRecord>> {
        let choice = "id > ? AND workspace = ? AND time >= ? ORDER BY id LIMIT 1";
        let values = params![earlier.id, text_of(&earlier.workspace), earlier.ended];
        Ok(self.select(choice, values)?.pop())
    }

    /// Newest first, without those before a job that has changed nothing.
    pub fn checkpoints(
        &self,
        workspace: Option<&Path>,
        below: Option<CheckpointId>,
        most: u32,
    ) -> Result<Vec<CheckpointRecord>> {
        let choice = "(?1 IS NULL OR workspace = ?1) AND id < coalesce(?2, 1 << 62)
            AND after IS NOT root ORDER BY id DESC LIMIT ?3";
        self.select(choice, params![workspace.map(text_of), below, most])
    }

    /// The other calls that may have written the workspace of `own` between its time and `until`.
    pub fn checkpoints_beside(
        &self,
        own: &CheckpointRecord,
        until: Timestamp,
    ) -> Result<Vec<CheckpointRecord>> {
        let choice = "id != ?1 AND step = 0 AND time <= ?2 AND coalesce(ended > ?3, true)";
        let mut others = self.select(choice, params![own.id, until, own.time])?;
        others.retain(|it| {
            it.workspace.starts_with(&own.workspace) || own.workspace.starts_with(&it.workspace)
        });
        Ok(others)
    }

    /// Shows `visit` every one: those of running jobs first, and then from the latest to end.
    pub fn visit_checkpoints(&self, mut visit: impl FnMut(CheckpointRecord)) -> Result<()> {
        let sql = "SELECT * FROM checkpoints ORDER BY ended DESC NULLS FIRST, id DESC";
        self.on(&self.maintenance, |db| {
            let mut query = db.prepare(sql)?;
            let mut rows = query.query_map([], record)?;
            rows.try_for_each(|row| row.map(&mut visit))
        })
    }

    /// When the job of the oldest has ended.
    pub fn oldest_checkpoint(&self) -> Result<Option<Timestamp>> {
        let sql = "SELECT ended FROM checkpoints WHERE ended IS NOT NULL ORDER BY id LIMIT 1";
        self.read(|db| db.query_row(sql, [], |row| row.get(0)).optional())
    }

    fn select(&self, choice: &str, values: impl Params) -> Result<Vec<CheckpointRecord>> {
        let sql = format!("SELECT * FROM checkpoints WHERE {choice}");
        self.read(|db| {
            db.prepare_cached(&sql)?
                .query_map(values, record)?
                .collect()
        })
    }
}

pub(super) fn insert(db: &Connection, new: &CheckpointRecord) -> rusqlite::Result<CheckpointId> {
    let sql = "INSERT INTO checkpoints (workspace, time, ended, job, step, owner, profile, summary, \
               is_service, root) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
    db.prepare_cached(sql)?.execute(params![
        text_of(&new.workspace),
        new.time,
        new.ended,
        new.job,
        new.step,
        new.owner,
        new.profile,
        new.summary,
        new.is_service,
        new.root
    ])?;
    Ok(CheckpointId(db.last_insert_rowid() as u32))
}

/// For a job whose end is not recorded yet. Unless it `is_unchanged`, its last state is unknown.
pub(super) fn end(db: &Connection, job: JobId, is_unchanged: bool) -> rusqlite::Result<()> {
    let sql = "UPDATE checkpoints SET ended = ?, after = iif(?, root, NULL) \
               WHERE job = ? AND ended IS NULL";
    let values = params![Timestamp::now(), is_unchanged, job];
    db.prepare_cached(sql)?.execute(values).map(drop)
}

pub(super) fn remove_unended(
    db: &Connection,
    job: JobId,
    workspace: Option<&Path>,
) -> rusqlite::Result<()> {
    let sql = "DELETE FROM checkpoints WHERE job = ? AND ended IS NULL \
               AND workspace = coalesce(?, workspace)";
    let values = params![job, workspace.map(text_of)];
    db.prepare_cached(sql)?.execute(values).map(drop)
}

fn text_of(workspace: &Path) -> String {
    Name(workspace.to_owned()).into()
}

fn record(row: &Row<'_>) -> rusqlite::Result<CheckpointRecord> {
    Ok(CheckpointRecord {
        id: row.get("id")?,
        workspace: Name::from(row.get::<_, String>("workspace")?).0,
        time: row.get("time")?,
        ended: row.get("ended")?,
        job: row.get("job")?,
        step: row.get("step")?,
        owner: row.get("owner")?,
        profile: row.get("profile")?,
        summary: row.get("summary")?,
        is_service: row.get("is_service")?,
        root: row.get("root")?,
        after: row.get("after")?,
    })
}
