//! Gives a run its projects' packages, and those that it asks for with `cordon-pkg`.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bstr::ByteSlice;
use cordon_policy::host;
use cordon_policy::planner::{PlanContext, Purpose, plan};
use cordon_sandbox::Interior;
use cordon_sandbox::plan::{Access, Source};
use futures_util::FutureExt;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use parking_lot::Mutex;
use serde_json::json;

use super::build::{Change, Installer};
use super::manager::host_stamp;
use super::shelf::{Layer, PackageName, Shelf};
use crate::api::text::name_of;
use crate::api::{AuditDetail, Code, Context, Result};
use crate::blocking::unblock;
use crate::net::{self, Body, JobIdentity, Reply};
use crate::run::{RunSpec, Runner};
use crate::store::Store;

const MAX_REQUEST_BYTES: usize = 4096;
/// A layer may have been refused only because the network was down.
const RETRY_AFTER: Duration = Duration::from_secs(600);

/// A run's layers, the latest first. They stay for as long as this does.
pub struct Provision {
    runner: Arc<Runner>,
    context: PlanContext,
    job: Option<JobIdentity>,
    layers: Mutex<Vec<Layer>>,
    /// It gets one change at a time.
    turn: tokio::sync::Mutex<()>,
}

/// Call it before the run is planned. A layer that the host has outdated is made anew, or left out.
pub async fn provide(runner: &Arc<Runner>, spec: &mut RunSpec) -> Result<Option<Arc<Provision>>> {
    let context = &spec.context;
    if context.purpose != Purpose::Program {
        return Ok(None);
    }
    let shelf = Shelf::of(context.account());
    let projects = context.workspaces().map(|it| it.main_folder());
    let projects = Vec::from_iter(
        projects
            .filter(|it| shelf.has_layer(it))
            .map(Path::to_owned),
    );
    if projects.is_empty() && !context.adds_packages() {
        return Ok(None);
    }
    let this = Arc::new(Provision {
        runner: Arc::clone(runner),
        context: context.clone(),
        job: spec.job.clone(),
        layers: Mutex::default(),
        turn: tokio::sync::Mutex::default(),
    });
    for project in projects {
        match Box::pin(this.fitting_layer(&shelf, &project)).await {
            Ok(layer) => this.layers.lock().extend(layer),
            Err(error) => {
                let note = format!(
                    "this run lacks the packages of {}, which no longer fit the host: {}; the operator \
                     can try again with `cordon pkg add`",
                    project.display(),
                    error.summary()
                );
                // A run that fails to start has no notes.
                let program = Path::new("usr/bin").join(spec.name());
                let is_its = |layer: Layer| {
                    program.is_relative() && layer.root().join(&program).symlink_metadata().is_ok()
                };
                if shelf.layer_of(&project).ok().flatten().is_some_and(is_its)
                    && !Path::new("/").join(&program).exists()
                {
                    return Err(Code::Unavailable.because(note));
                }
                spec.notes.push(note);
            }
        }
    }
    spec.context.packages = this.layers.lock().iter().map(Layer::root).collect();
    if spec.context.adds_packages() {
        let this = Arc::clone(&this);
        spec.packages = Some(Arc::new(move |request, interior| {
            Arc::clone(&this).answer(request, interior).boxed()
        }));
    }
    Ok(Some(this))
}

impl Provision {
    async fn fitting_layer(&self, shelf: &Shelf, project: &Path) -> Result<Option<Layer>> {
        let Some(layer) = shelf.layer_of(project)? else {
            return Ok(None);
        };
        let (contents, host) = (layer.contents()?, host_stamp());
        match contents.refused {
            _ if contents.host == host => return Ok(Some(layer)),
            Some(last)
                if last.host == host && last.time.elapsed().is_ok_and(|it| it < RETRY_AFTER) =>
            {
                return Err(Code::Conflict.because(last.cause));
            }
            _ => drop(layer),
        }
        self.installer(&self.runner.for_many()?, project)
            .apply(Change::FollowHost)
            .await?;
        shelf.layer_of(project)
    }

    fn installer(&self, runner: &Arc<Runner>, project: &Path) -> Installer {
        Installer {
            runner: Arc::clone(runner),
            settings: Arc::clone(&self.context.settings),
            project: project.to_owned(),
        }
    }

    async fn answer(self: Arc<Self>, request: Request<Body>, interior: Weak<Interior>) -> Reply {
        let Ok(words) = Limited::new(request.into_body(), MAX_REQUEST_BYTES)
            .collect()
            .await
        else {
            return net::plain(
                StatusCode::PAYLOAD_TOO_LARGE,
                "ask for fewer packages at a time",
            );
        };
        let _turn = self.turn.lock().await;
        match Arc::clone(&self)
            .add(&words.to_bytes().to_str_lossy(), interior)
            .await
        {
            Ok(listing) => Response::new(net::body(listing)),
            Err(error) => net::plain(StatusCode::CONFLICT, error.message),
        }
    }

    async fn add(self: Arc<Self>, words: &str, interior: Weak<Interior>) -> Result<String> {
        let names: Vec<_> = words
            .split_whitespace()
            .map(PackageName::parse)
            .collect::<Result<_>>()?;
        self.record(&names, "running").await?;
        let runner = self.runner.for_many()?;
        let installer = self.installer(&runner, self.context.workspace.main_folder());
        let installed = installer.apply(Change::Add(names.clone())).await;
        let outcome = installed
            .as_ref()
            .map_or_else(|it| name_of(it.code), |_| "ok".into());
        self.record(&names, &outcome).await?;
        let listing = installed?.listing();
        unblock(move || self.graft(&runner, &interior))
            .await
            .map_err(|error| {
                Code::Unavailable.because(format_args!(
                    "the project has them now, but only from its next run on: {error}"
                ))
            })?;
        Ok(listing)
    }

    async fn record(&self, names: &[PackageName], outcome: &str) -> Result<()> {
        let (mut record, detail) = net::record_of(self.job.as_ref(), &self.context, "pkg add");
        record.arguments = json!({ "packages": names });
        let detail = AuditDetail {
            outcome: outcome.into(),
            ..detail
        };
        let state = self.context.account().state_folder.clone();
        unblock(move || Store::open(&state)?.add_audit(&record, &detail)).await
    }

    /// Gives the run its project's latest layer, as far as that lies in the folders of `/usr`. It blocks.
    fn graft(&self, runner: &Runner, interior: &Weak<Interior>) -> Result<()> {
        let (usr, context) = (Path::new("/usr"), &self.context);
        let plan = &plan(context)?.plan;
        if plan.access(usr) != Some(Access::Read) {
            return Err(Code::NotAllowed.because("this one does not see the host's /usr"));
        }
        let latest = Shelf::of(context.account()).layer_of(context.workspace.main_folder())?;
        let Some((latest, interior)) = latest.zip(interior.upgrade()) else {
            return Ok(());
        };
        let hidden = context
            .profile
            .files
            .hide
            .iter()
            .flat_map(|it| context.expand(&it.start));
        let mounts = plan
            .mounts
            .iter()
            .map(|it| it.path.clone())
            .filter(|it| it != usr);
        let folders = free_folders(&latest.root(), usr, &Vec::from_iter(mounts.chain(hidden)));
        let names = Vec::from_iter(
            folders
                .iter()
                .flat_map(|it| it.strip_prefix(usr))
                .map(PathBuf::from),
        );

        let mut layers = self.layers.lock();
        layers.insert(0, latest);
        let lower = layers.iter().map(|it| it.root().join("usr"));
        let lower = [usr.to_owned()].into_iter().chain(lower).map(Source::at);
        let tree = runner.lay(lower.collect::<Result<_, _>>()?)?;
        interior.graft(&tree, usr, &names).cannot("mount them")
    }
}

/// The outermost folders beneath `place` that the host and the layer at `root` both have, and that
/// hold none of `taken`. A mount on any other would undo a guard.
fn free_folders(root: &Path, place: &Path, taken: &[PathBuf]) -> Vec<PathBuf> {
    if taken.iter().any(|it| place.starts_with(it)) {
        return Vec::new();
    }
    let own = host::subfolders(&root.join(place.strip_prefix("/").unwrap_or(place)));
    let places = own
        .iter()
        .filter_map(|it| Some(place.join(it.file_name()?)));
    let shared = places.filter(|it| host::entry(it).is_ok_and(|found| found.is_dir()));
    let free = |place: PathBuf| match taken.iter().any(|it| it.starts_with(&place)) {
        true => free_folders(root, &place, taken),
        false => vec![place],
    };
    shared.flat_map(free).collect()
}
