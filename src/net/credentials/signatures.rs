//! Signs a commit or a tag for a run, which has no key. Git asks through `sign.sh`.

use std::sync::Arc;

use bstr::ByteSlice;
use cordon_policy::planner::PlanContext;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use serde_json::json;

use crate::api::text::{abridged, name_of};
use crate::api::{AuditDetail, Code, Denial, DenialKind, Result};
use crate::blocking::unblock;
use crate::net::forward::{self, Body, Reply, plain};
use crate::net::rules::gate::Gate;
use crate::signing::{Object, SigningConfig};
use crate::store::{NewAudit, Store};

pub const ROUTE: &str = "/sign";
const MAX_BYTES: usize = 1 << 20;

pub struct Signatures {
    /// With the run's owner and client.
    record: NewAudit,
    detail: AuditDetail,
    /// A run gets one signing program at a time.
    turn: tokio::sync::Mutex<()>,
}

impl Signatures {
    pub fn new(record: NewAudit, detail: AuditDetail) -> Self {
        Self {
            record,
            detail,
            turn: tokio::sync::Mutex::default(),
        }
    }

    pub(in crate::net) async fn answer(
        self: Arc<Self>,
        request: Request<Body>,
        gate: &Gate,
    ) -> Reply {
        let context = Arc::clone(&gate.context);
        let _turn = self.turn.lock().await;
        let signed = match Limited::new(request.into_body(), MAX_BYTES).collect().await {
            Ok(text) if context.profile.signs() => {
                let this = Arc::clone(&self);
                unblock(move || this.sign_on_record(&context, &text.to_bytes())).await
            }
            Ok(_) => Err(Code::NotAllowed.because(format_args!(
                "a run has no signing key; the operator can set `sign = true` under [git] in the profile {}",
                context.profile.name
            ))),
            Err(_) => Err(Code::TooLarge.because("what is to be signed must be smaller than 1 MiB")),
        };
        match signed {
            Ok(signature) => Response::new(forward::body(signature)),
            Err(error) => {
                let hint =
                    Vec::from_iter([error.summary()].into_iter().chain(error.remedy())).join("; ");
                gate.note_refusal(Denial::new(DenialKind::Git, "signature", &hint));
                plain(StatusCode::FORBIDDEN, hint)
            }
        }
    }

    fn sign_on_record(&self, context: &PlanContext, text: &[u8]) -> Result<Vec<u8>> {
        let object = Object::parse(text);
        let neither = || Code::NotAllowed.because("only a commit or a tag is signed");
        let signed = object
            .as_ref()
            .ok_or_else(neither)
            .and_then(|it| sign(context, it));
        let show = |bytes: &[u8]| {
            abridged(&context.settings.redactor.text(&bytes.to_str_lossy()), 200).into_owned()
        };
        let describe = |it: Object<'_>| json!({ "kind": it.kind, "of": show(it.target), "by": show(it.signer), "subject": show(it.subject) });
        let record = NewAudit {
            arguments: object.map_or(json!({}), describe),
            ..self.record.clone()
        };
        let error = signed.as_ref().err();
        let detail = AuditDetail {
            outcome: error.map_or("ok".into(), |error| name_of(error.code)),
            message: error.map(|error| error.message.clone()),
            ..self.detail.clone()
        };
        // Without its record, the signature is withheld.
        Store::open(&context.account().state_folder)?.add_audit(&record, &detail)?;
        signed
    }
}

/// Each of the run's repositories may have an identity and a key of its own.
fn sign(context: &PlanContext, object: &Object<'_>) -> Result<Vec<u8>> {
    let mut known = None;
    for workspace in context.workspaces() {
        let config =
            SigningConfig::read(context, workspace.repository.as_ref().map(|it| &*it.own))?;
        match config.identity() {
            Some(identity) if object.is_by(&identity) => return config.sign(context, object),
            other => known = known.or(other),
        }
    }
    let error = format!(
        "the {} is by {}, but the user's own git config names {}",
        object.kind,
        abridged(&object.signer.to_str_lossy(), 200),
        known.as_deref().unwrap_or("nobody")
    );
    Err(Code::NotAllowed.because(error).fix("a repository's config or a run can't choose who signs; for another identity, the operator can add an `includeIf` to ~/.gitconfig"))
}
