//! Data or an error, as the console's script expects them.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde_json::{Value, json};

use crate::api::{Code, Error, Result};

pub struct Reply(pub Result<Value>);

impl Reply {
    /// For work that must not stop halfway because the browser has gone.
    pub async fn to_the_end(work: impl Future<Output = Result<Value>> + Send + 'static) -> Self {
        Self(
            tokio::spawn(work)
                .await
                .unwrap_or_else(|panic| Err(Code::Internal.because(panic))),
        )
    }
}

impl IntoResponse for Reply {
    fn into_response(self) -> Response {
        let error = match self.0 {
            Ok(value) => return Json(value).into_response(),
            Err(error) => error,
        };
        let status = match error.code {
            Code::AccessDenied | Code::NotAllowed => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::Busy | Code::Conflict => StatusCode::CONFLICT,
            Code::RateLimited => StatusCode::TOO_MANY_REQUESTS,
            Code::InvalidArgument | Code::TooLarge | Code::Declined => StatusCode::BAD_REQUEST,
            Code::Unavailable | Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        };
        refusal(status, &error)
    }
}

pub fn refusal(status: StatusCode, error: &Error) -> Response {
    (status, Json(json!({ "error": error }))).into_response()
}
