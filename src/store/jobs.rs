//! Job records.

use std::path::PathBuf;

use rusqlite::{OptionalExtension, Row, TransactionBehavior, params};

use super::{AuditId, ServerId, Store, audit, json_column, to_json};
use crate::wire::{AuditDetail, Context, JobId, Result, Run, State, Timestamp};

#[derive(Debug)]
pub struct JobRecord {
    pub id: JobId,
    pub owner: String,
    pub client: String,
    pub tool: String,
    pub command: String,
    pub cwd: PathBuf,
    /// For a review run, the job that made its view.
    pub view: Option<JobId>,
    /// The process that runs it, for as long as it runs.
    pub server: Option<ServerId>,
    pub started: Timestamp,
    pub run: Run,
}

/// Whose jobs someone may read.
pub struct Visible<'a> {
    /// `None` is the operator, who sees all.
    pub owner: Option<&'a str>,
    /// Other owners' jobs are visible if they work beneath one of these.
    pub roots: Vec<PathBuf>,
}

impl JobRecord {
    fn interrupted(mut self) -> Self {
        self.server = None;
        self.run.state = State::Interrupted;
        self
    }
}

impl Visible<'_> {
    pub const ALL: Self = Self { owner: None, roots: Vec::new() };

    pub fn includes(&self, job: &JobRecord) -> bool {
        self.owner.is_none_or(|owner| owner == job.owner) || self.roots.iter().any(|root| job.cwd.starts_with(root))
    }
}

impl Store {
    /// An id that no stored job has.
    pub fn fresh_job_id(&self) -> Result<JobId> {
        loop {
            let id = JobId(getrandom::u32().cannot("get random bytes")?);
            if !self.has_job(id)? {
                return Ok(id);
            }
        }
    }

    pub(super) fn has_job(&self, id: JobId) -> Result<bool> {
        self.with(|db| db.prepare_cached("SELECT 1 FROM jobs WHERE id = ?")?.exists([id]))
    }

    /// Records a job that is about to start, and ties its call's audit record to it.
    pub fn add_job(&self, job: &JobRecord, audit: AuditId, detail: &AuditDetail) -> Result<()> {
        if let Some(view) = job.view {
            self.save_origin(job, view)?;
        }
        self.with(|db| {
            let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let (cwd, run) = (job.cwd.to_string_lossy(), to_json(&job.run)?);
            let values = params![
                job.id,
                job.owner,
                job.client,
                job.tool,
                job.command,
                cwd,
                job.view,
                job.server,
                job.started,
                run
            ];
            let sql = "INSERT INTO jobs (id, owner, client, tool, command, cwd, view, server, started, run)
                VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
            transaction.prepare_cached(sql)?.execute(values)?;
            audit::update(&transaction, audit, job.server, detail)?;
            transaction.commit()
        })
    }

    /// Records what has become known about a running job.
    pub fn update_job(
        &self,
        id: JobId,
        run: &Run,
        server: ServerId,
        audit: AuditId,
        detail: &AuditDetail,
    ) -> Result<()> {
        self.with(|db| {
            db.prepare_cached("UPDATE jobs SET run = ? WHERE id = ?")?.execute(params![to_json(run)?, id])?;
            audit::update(db, audit, Some(server), detail)
        })
    }

    /// Records how a job ended, and completes its audit record. `bytes` is the size of its folder.
    pub fn finish_job(&self, id: JobId, run: &Run, bytes: u64, audit: AuditId, detail: &AuditDetail) -> Result<()> {
        self.with(|db| {
            let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let run = to_json(run)?;
            let values = params![Timestamp::now(), bytes as i64 + run.len() as i64, run, id];
            transaction
                .prepare_cached("UPDATE jobs SET server = NULL, ended = ?, bytes = ?, run = ? WHERE id = ?")?
                .execute(values)?;
            audit::update(&transaction, audit, None, detail)?;
            transaction.commit()
        })
    }

    /// Makes a job's view count towards the size limit, now that retention may remove it.
    pub fn count_view(&self, id: JobId, view: JobId) -> Result<()> {
        let bytes = super::disk_usage(&self.job_folder(id)) + super::disk_usage(&self.view_folder(view));
        self.with(|db| {
            db.execute("UPDATE jobs SET bytes = ? + length(run) WHERE id = ?", params![bytes as i64, id]).map(drop)
        })
    }

    /// The files go first: a crash in between leaves a record to find them by.
    pub fn remove_job(&self, id: JobId) -> Result<()> {
        let folder = self.job_folder(id);
        super::remove_tree(&folder).cannot(format_args!("remove {}", folder.display()))?;
        self.with(|db| db.prepare_cached("DELETE FROM jobs WHERE id = ?")?.execute([id]).map(drop))
    }

    pub fn job(&self, id: JobId) -> Result<Option<JobRecord>> {
        let fetch =
            || self.with(|db| db.prepare_cached("SELECT * FROM jobs WHERE id = ?")?.query_row([id], record).optional());
        match fetch()? {
            Some(job @ JobRecord { server: Some(server), .. }) if self.is_dead(server) => match self.settle(server) {
                Ok(()) => fetch(),
                // On a full disk that can't be stored, and the job's view may be what has to go.
                Err(_) => Ok(Some(job.interrupted())),
            },
            other => Ok(other),
        }
    }

    /// Newest first.
    pub fn jobs(&self, visible: &Visible<'_>, offset: usize, limit: usize) -> Result<Vec<JobRecord>> {
        let is_settled = self.settle_dead_servers().is_ok();
        let as_it_is = |job: JobRecord| match job.server {
            Some(server) if !is_settled && self.is_dead(server) => job.interrupted(),
            _ => job,
        };
        let sql = match visible.owner {
            Some(_) if visible.roots.is_empty() => "SELECT * FROM jobs WHERE owner = ?1 ORDER BY serial DESC",
            _ => "SELECT * FROM jobs WHERE ?1 IS ?1 ORDER BY serial DESC",
        };
        self.with(|db| {
            let mut query = db.prepare_cached(sql)?;
            let jobs = query.query_map([visible.owner], record)?;
            jobs.filter(|job| job.as_ref().map_or(true, |job| visible.includes(job)))
                .skip(offset)
                .take(limit)
                .map(|job| job.map(as_it_is))
                .collect()
        })
    }

    /// Marks as interrupted whatever a server that is gone had left unfinished.
    pub fn settle_dead_servers(&self) -> Result<()> {
        let sql =
            "SELECT server FROM jobs WHERE server IS NOT NULL UNION SELECT server FROM audit WHERE server IS NOT NULL";
        let busy: Vec<ServerId> = self.with(|db| db.prepare_cached(sql)?.query_map([], |row| row.get(0))?.collect())?;
        busy.into_iter().filter(|server| self.is_dead(*server)).try_for_each(|server| self.settle(server))
    }

    fn settle(&self, server: ServerId) -> Result<()> {
        self.with(|db| {
            let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let unfinished: Vec<JobId> = transaction
                .prepare("SELECT id FROM jobs WHERE server = ?")?
                .query_map([server], |row| row.get(0))?
                .collect::<Result<_, _>>()?;
            for id in unfinished {
                let sql = "UPDATE jobs SET server = NULL, ended = ?, bytes = ?, run = json_set(run, '$.state', 'interrupted') WHERE id = ?";
                transaction.execute(sql, params![Timestamp::now(), super::disk_usage(&self.job_folder(id)) as i64, id])?;
            }
            let sql = "UPDATE audit SET server = NULL, detail = json_set(detail, '$.outcome', 'interrupted') WHERE server = ?";
            transaction.execute(sql, [server])?;
            transaction.commit()
        })
    }
}

fn record(row: &Row<'_>) -> rusqlite::Result<JobRecord> {
    Ok(JobRecord {
        id: row.get("id")?,
        owner: row.get("owner")?,
        client: row.get("client")?,
        tool: row.get("tool")?,
        command: row.get("command")?,
        cwd: row.get::<_, String>("cwd")?.into(),
        view: row.get("view")?,
        server: row.get("server")?,
        started: row.get("started")?,
        run: json_column(row, "run")?,
    })
}
