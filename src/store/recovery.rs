//! Gives a record to each view and job folder that the database does not know, as after the loss of
//! a damaged one.
//!
//! With a record, a view can be applied, and retention removes a folder in its time.

use std::fs;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, params};
use serde::{Deserialize, Serialize};

use super::{JobRecord, Lock, Store, disk_usage, to_json};
use crate::api::{Confinement, Context, JobId, Result, Review, Run, State, Timestamp};

/// What is kept of a review job in `views/VIEW/jobs/JOB`, so that its client finds it again.
#[derive(Default, Serialize, Deserialize)]
struct JobOrigin {
    owner: String,
    client: String,
    tool: String,
    command: String,
    cwd: String,
    profile: String,
    #[serde(default)]
    also: Vec<String>,
}

/// The one field of a view's manifest that is of use here.
#[derive(Deserialize)]
struct Manifest {
    workspace: String,
}

impl Store {
    pub(super) fn save_origin(&self, job: &JobRecord, view: JobId) -> Result<()> {
        let origin = JobOrigin {
            owner: job.owner.clone(),
            client: job.client.clone(),
            tool: job.tool.clone(),
            command: job.command.clone(),
            cwd: job.cwd.to_string_lossy().into_owned(),
            profile: job.run.sandbox.profile.clone(),
            also: job.run.also.clone(),
        };
        let folder = self.origins(view);
        let save = || {
            fs::create_dir_all(&folder)?;
            fs::write(
                folder.join(job.id.to_string()),
                serde_json::to_vec(&origin)?,
            )
        };
        save().cannot(format_args!("write in {}", folder.display()))
    }

    /// The view that `job` worked on, found without the database.
    pub fn find_view(&self, job: JobId) -> Option<JobId> {
        self.views()
            .find(|view| *view == job || self.origins(*view).join(job.to_string()).exists())
    }

    /// For a database that has just been made: every view is adopted, since an applied one can
    /// still be undone.
    pub(super) fn adopt_all(&self, db: &Connection) -> rusqlite::Result<()> {
        self.views()
            .try_for_each(|view| self.adopt_view(db, view))?;
        ids_in(&self.folder.join("jobs"))
            .try_for_each(|job| self.adopt(db, job, None, &JobOrigin::default()))
    }

    /// For one that has been in use, and may have been put back from a backup.
    pub(super) fn adopt_strays(&self) -> Result<()> {
        for view in self
            .views()
            .filter(|view| self.review(*view) == Review::Pending)
        {
            // A new view is locked from before it has this name until its job is recorded.
            if !self.has_job_on(view)?
                && let Ok(Some(_lock)) = Lock::try_take(&self.view_folder(view))
            {
                self.with(|db| self.adopt_view(db, view))?;
            }
        }
        for job in ids_in(&self.folder.join("jobs")) {
            // A folder is made after its record and removed before it, so the second look rules out
            // a removal.
            if !self.has_job(job)? && self.job_folder(job).exists() {
                self.with(|db| self.adopt(db, job, None, &JobOrigin::default()))?;
            }
        }
        Ok(())
    }

    fn adopt_view(&self, db: &Connection, view: JobId) -> rusqlite::Result<()> {
        for job in ids_in(&self.origins(view)) {
            let origin = read_json(&self.origins(view).join(job.to_string())).unwrap_or_default();
            self.adopt(db, job, Some(view), &origin)?;
        }
        // A view from format 1 names no client, so it is the operator's.
        let manifest: Option<Manifest> = read_json(&self.view_folder(view).join("manifest.json"));
        let cwd = manifest
            .map(|manifest| manifest.workspace)
            .unwrap_or_default();
        self.adopt(
            db,
            view,
            Some(view),
            &JobOrigin {
                cwd,
                ..JobOrigin::default()
            },
        )
    }

    /// A job that has a record keeps it.
    fn adopt(
        &self,
        db: &Connection,
        id: JobId,
        view: Option<JobId>,
        origin: &JobOrigin,
    ) -> rusqlite::Result<()> {
        let run = Run {
            job_id: Some(id),
            state: State::Interrupted,
            sandbox: Confinement {
                profile: origin.profile.clone(),
                ..Confinement::default()
            },
            also: origin.also.clone(),
            notes: vec!["this job's record was lost, and has been made anew from its files".into()],
            ..Run::default()
        };
        let JobOrigin {
            owner,
            client,
            tool,
            command,
            cwd,
            ..
        } = origin;
        let now = Timestamp::now();
        let bytes = disk_usage(&self.job_folder(id)) as i64;
        let sql = "INSERT INTO jobs (id, owner, client, tool, command, cwd, view, started, ended, bytes, run)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING";
        let values = params![
            id,
            owner,
            client,
            tool,
            command,
            cwd,
            view,
            now,
            now,
            bytes,
            to_json(&run)?
        ];
        db.prepare_cached(sql)?.execute(values).map(drop)
    }

    fn origins(&self, view: JobId) -> PathBuf {
        self.view_folder(view).join("jobs")
    }
}

/// The entries of `folder` that are named for a job.
pub(super) fn ids_in(folder: &Path) -> impl Iterator<Item = JobId> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_reader(std::io::BufReader::new(fs::File::open(path).ok()?)).ok()
}
