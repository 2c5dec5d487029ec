//! Job records.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rusqlite::{OptionalExtension, Row, TransactionBehavior, params};

use super::search;
use super::{audit, checkpoints};
use crate::api::{AuditDetail, Code, Context, JobId, Name, Result, Run, State, Timestamp};
use crate::store::ipc::control::ServerId;
use crate::store::{AuditId, CallRecord, CheckpointRecord, Store, json_column, to_json};

#[derive(Debug)]
pub struct JobRecord {
    pub id: JobId,
    pub owner: String,
    pub client: String,
    pub tool: String,
    /// Its start and its end, as lists show it.
    pub command: String,
    pub whole_command: String,
    pub cwd: PathBuf,
    /// For a review run, the job that made its view.
    pub view: Option<JobId>,
    /// The process that runs it, for as long as it runs.
    pub server: Option<ServerId>,
    pub started: Timestamp,
    pub run: Run,
}

impl JobRecord {
    pub fn summary_of(command: &str) -> String {
        crate::api::text::abridged(command, 200).into_owned()
    }

    pub fn also(&self) -> impl Iterator<Item = PathBuf> {
        self.run.also.iter().map(|name| Name::from(name.clone()).0)
    }

    pub fn require_view(&self) -> Result<JobId> {
        self.view.ok_or_else(|| {
            Code::InvalidArgument
                .because(format_args!(
                    "{} was no review run, so it has no view",
                    self.id
                ))
                .fix("start one with `review`")
        })
    }
}

/// Whose jobs someone may read.
#[derive(Clone, Default)]
pub struct Visible {
    /// `None` is the operator, who sees all.
    pub owner: Option<String>,
    /// Other owners' jobs are visible if they work beneath one of these.
    pub roots: Vec<PathBuf>,
}

/// Which jobs a list is to have.
#[derive(Default)]
pub struct JobFilter {
    pub state: Option<State>,
    /// Only those that work in or beneath it.
    pub folder: Option<PathBuf>,
    pub profile: Option<String>,
    /// Only those that have its words in their id, client, tool, folder, command, state or review.
    pub text: Option<String>,
    /// Only those that were started before this one.
    pub before: Option<JobId>,
    pub view: Option<JobId>,
}

impl JobFilter {
    fn includes(&self, job: &JobRecord) -> bool {
        // A record has U+FFFD for what is not UTF-8.
        let is_within = |folder: &PathBuf| job.cwd.starts_with(&*folder.to_string_lossy());
        self.state.is_none_or(|state| state == job.run.state)
            && self
                .profile
                .as_ref()
                .is_none_or(|it| *it == job.run.sandbox.profile)
            && self.folder.as_ref().is_none_or(is_within)
    }
}

impl Visible {
    pub fn owns(&self, owner: &str) -> bool {
        self.owner.as_ref().is_none_or(|own| own == owner)
    }

    pub fn includes(&self, job: &JobRecord) -> bool {
        let is_offered = |path: &PathBuf| self.roots.iter().any(|root| path.starts_with(root));
        self.owns(&job.owner) || (is_offered(&job.cwd) && job.also().all(|it| is_offered(&it)))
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

    pub(in crate::store) fn has_job(&self, id: JobId) -> Result<bool> {
        self.read(|db| {
            db.prepare_cached("SELECT 1 FROM jobs WHERE id = ?")?
                .exists([id])
        })
    }

    /// Records a job that is about to start, and ties its call's audit record to it.
    pub fn add_job(
        &self,
        job: &JobRecord,
        audit: &CallRecord,
        detail: &AuditDetail,
        checkpoint: Option<&CheckpointRecord>,
    ) -> Result<AuditId> {
        if let Some(view) = job.view {
            self.save_origin(job, view)?;
        }
        self.with(|db| {
            let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let cwd = job.cwd.to_string_lossy();
            let run = to_json(&job.run)?;
            let values = params![
                job.id,
                job.owner,
                job.client,
                job.tool,
                job.whole_command,
                cwd,
                job.view,
                job.server,
                job.started,
                run
            ];
            let sql = "INSERT INTO jobs (id, owner, client, tool, command, cwd, view, server, \
                       started, run)
                VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
            transaction.prepare_cached(sql)?.execute(values)?;
            if let Some(checkpoint) = checkpoint {
                checkpoints::insert(&transaction, checkpoint)?;
            }
            let audit = self.write_audit(&transaction, audit, job.server, detail)?;
            transaction.commit().map(|()| audit)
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
            let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            transaction
                .prepare_cached("UPDATE jobs SET run = ? WHERE id = ?")?
                .execute(params![to_json(run)?, id])?;
            audit::update(&transaction, audit, Some(server), detail)?;
            transaction.commit()
        })
    }

    /// Records how a job ended, and completes its audit record. `bytes` is the size of its folder.
    pub fn finish_job(
        &self,
        id: JobId,
        run: &Run,
        bytes: u64,
        audit: AuditId,
        detail: &AuditDetail,
    ) -> Result<()> {
        self.with(|db| {
            let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            checkpoints::end(&transaction, id, run.checkpoint.is_none())?;
            let run = to_json(run)?;
            let values = params![Timestamp::now(), bytes as i64 + run.len() as i64, run, id];
            transaction
                .prepare_cached(
                    "UPDATE jobs SET server = NULL, ended = ?, bytes = ?, run = ? WHERE id = ?",
                )?
                .execute(values)?;
            audit::update(&transaction, audit, None, detail)?;
            transaction.commit()
        })
    }

    /// Makes a job's view count towards the size limit, now that retention may remove it.
    pub fn count_view(&self, id: JobId, view: JobId) -> Result<()> {
        // The rest is links to the workspace's own files.
        let own = |folder: PathBuf| ["caches", "upper", "tree/upper"].map(|it| folder.join(it));
        let folders = self
            .part_folders(view)
            .flat_map(own)
            .chain([self.job_folder(id)]);
        let bytes: u64 = folders
            .map(|folder| crate::store::disk_usage(&folder))
            .sum();
        self.with(|db| {
            db.execute(
                "UPDATE jobs SET bytes = ? + length(run) WHERE id = ?",
                params![bytes as i64, id],
            )
            .map(drop)
        })
    }

    /// The files go first: a crash in between leaves a record to find them by.
    pub fn remove_job(&self, id: JobId) -> Result<()> {
        let folder = self.job_folder(id);
        crate::store::remove_tree(&folder).cannot(format_args!("remove {}", folder.display()))?;
        self.with(|db| {
            checkpoints::remove_unended(db, id, None)?;
            db.prepare_cached("DELETE FROM jobs WHERE id = ?")?
                .execute([id])
                .map(drop)
        })
    }

    pub fn job(&self, id: JobId) -> Result<Option<JobRecord>> {
        let job = self.read(|db| {
            db.prepare_cached("SELECT * FROM jobs WHERE id = ?")?
                .query_row([id], record)
                .optional()
        })?;
        Ok(job.map(|job| self.as_it_stands(job)))
    }

    /// `digits` are the first of an id's.
    pub fn jobs_starting_with(&self, digits: &str) -> Result<Vec<JobId>> {
        let [least, most] = ['0', 'f'].map(|fill| {
            let all: String = digits.chars().chain([fill; 8]).take(8).collect();
            u32::from_str_radix(&all, 16).unwrap_or_default()
        });
        self.read(|db| {
            let mut query =
                db.prepare_cached("SELECT id FROM jobs WHERE id BETWEEN ? AND ? LIMIT 100")?;
            query.query_map([least, most], |row| row.get(0))?.collect()
        })
    }

    /// Newest first.
    pub fn jobs(
        &self,
        visible: &Visible,
        filter: &JobFilter,
        offset: usize,
        limit: usize,
    ) -> Result<Vec<JobRecord>> {
        let (choice, order) = match visible.owner {
            _ if filter.state == Some(State::Running) => ("server IS NOT NULL", "+serial"),
            _ if filter.view.is_some() => ("view = ?5", "serial"),
            Some(_) if visible.roots.is_empty() => ("owner = ?1", "serial"),
            _ => ("true", "serial"),
        };
        let shown = "format('j-%08x %s %s %s %s %s %s %s', jobs.id, client, tool, cwd, command, \
                     replace(run ->> 'state', '_', ' '), coalesce(run ->> 'exit_code', run ->> 'signal'), \
                     ?6 ->> format('$.j-%08x', view))";
        let has_words = search::has_all(shown, "?3");
        // The state is only a first sieve, which spares most records from being parsed.
        let sql = format!(
            "SELECT * FROM jobs WHERE {choice} AND ?5 IS ?5
             AND serial < coalesce((SELECT serial FROM jobs WHERE id = ?2), 1 << 62)
             AND (?3 IS NULL OR {has_words})
             AND (?4 IS NULL OR server IS NOT NULL OR instr(substr(run, 1, 64), ?4))
             ORDER BY {order} DESC"
        );
        let state = filter.state.map(crate::api::text::name_of);
        let reviews = || {
            BTreeMap::from_iter(
                self.views()
                    .map(|view| (view.to_string(), self.review(view))),
            )
        };
        let values = params![
            visible.owner,
            filter.before,
            filter.text.as_deref().map(search::patterns),
            state,
            filter.view,
            filter
                .text
                .as_ref()
                .map(|_| serde_json::json!(reviews()).to_string())
        ];
        let is_wanted = |job: &JobRecord| visible.includes(job) && filter.includes(job);
        self.read(|db| {
            let mut query = db.prepare_cached(&sql)?;
            let jobs = query.query_map(values, |row| Ok(self.as_it_stands(record(row)?)))?;
            jobs.filter(|job| job.as_ref().map_or(true, is_wanted))
                .skip(offset)
                .take(limit)
                .collect()
        })
    }

    /// The oldest first.
    pub fn running_jobs(&self) -> Result<Vec<JobRecord>> {
        let jobs: Vec<_> = self.read(|db| {
            db.prepare_cached("SELECT * FROM jobs WHERE server IS NOT NULL ORDER BY started")?
                .query_map([], record)?
                .collect()
        })?;
        let jobs = jobs.into_iter().map(|job| self.as_it_stands(job));
        Ok(jobs.filter(|job| job.server.is_some()).collect())
    }

    /// A job whose server is gone is interrupted. Storing that is left to pruning, so that reading
    /// needs neither the lock nor free space.
    fn as_it_stands(&self, mut job: JobRecord) -> JobRecord {
        if job.server.take_if(|server| self.is_dead(*server)).is_some() {
            job.run.state = State::Interrupted;
        }
        job
    }

    /// Marks as interrupted whatever a server that is gone had left unfinished.
    pub fn settle_dead_servers(&self) -> Result<()> {
        let sql = "SELECT server FROM jobs WHERE server IS NOT NULL UNION SELECT server FROM \
                   audit WHERE server IS NOT NULL";
        let busy: Vec<ServerId> = self.read(|db| {
            db.prepare_cached(sql)?
                .query_map([], |row| row.get(0))?
                .collect()
        })?;
        busy.into_iter()
            .filter(|server| self.is_dead(*server))
            .try_for_each(|server| self.settle(server))
    }

    fn settle(&self, server: ServerId) -> Result<()> {
        self.with(|db| {
            let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let unfinished: Vec<JobId> = transaction
                .prepare("SELECT id FROM jobs WHERE server = ?")?
                .query_map([server], |row| row.get(0))?
                .collect::<Result<_, _>>()?;
            for id in unfinished {
                checkpoints::end(&transaction, id, false)?;
                let sql = "UPDATE jobs SET server = NULL, ended = ?, bytes = ?, run = \
                           json_set(run, '$.state', 'interrupted') WHERE id = ?";
                transaction.execute(
                    sql,
                    params![
                        Timestamp::now(),
                        crate::store::disk_usage(&self.job_folder(id)) as i64,
                        id
                    ],
                )?;
            }
            let sql = "UPDATE audit SET server = NULL, detail = json_set(detail, '$.outcome', \
                       'interrupted') WHERE server = ?";
            transaction.execute(sql, [server])?;
            transaction.commit()
        })
    }
}

fn record(row: &Row<'_>) -> rusqlite::Result<JobRecord> {
    let whole_command: String = row.get("command")?;
    Ok(JobRecord {
        id: row.get("id")?,
        owner: row.get("owner")?,
        client: row.get("client")?,
        tool: row.get("tool")?,
        command: JobRecord::summary_of(&whole_command),
        whole_command,
        cwd: row.get::<_, String>("cwd")?.into(),
        view: row.get("view")?,
        server: row.get("server")?,
        started: row.get("started")?,
        run: json_column(row, "run")?,
    })
}
