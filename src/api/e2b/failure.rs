//! Failures as E2B's clients read them: a status, and one message.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::guest::PathError;
use crate::guest::wire::PathFault;
use crate::model::{Error, ErrorKind};

pub type Answer<T> = Result<T, Failure>;

#[derive(Debug, Clone)]
pub struct Failure {
    pub status: StatusCode,
    pub message: String,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn malformed(error: impl ToString) -> Self {
        crate::api::server::malformed(error).into()
    }

    pub fn not_served(what: &str, instead: &str) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, format!("Torpor does not serve {what}; {instead}"))
    }

    /// The SDKs look for the words "was not found" to tell this from a broken network.
    pub fn not_running(why: &str) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, format!("a running sandbox was not found: {why}"))
    }

    pub fn to_json(&self) -> Value {
        json!({ "code": self.status.as_u16(), "message": self.message })
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.kind {
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            // The SDKs take 409 to mean that there was nothing to do.
            ErrorKind::Conflict => StatusCode::PRECONDITION_FAILED,
            ErrorKind::Unauthenticated => StatusCode::UNAUTHORIZED,
            ErrorKind::Forbidden => StatusCode::FORBIDDEN,
            ErrorKind::Throttled => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::Exhausted => StatusCode::INSUFFICIENT_STORAGE,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::Damaged | ErrorKind::Failed => StatusCode::INTERNAL_SERVER_ERROR,
        };
        match error.hint {
            Some(hint) => Self::new(status, format!("{} (try: {hint})", error.message)),
            None => Self::new(status, error.message),
        }
    }
}

impl From<PathError> for Failure {
    fn from(error: PathError) -> Self {
        match error {
            PathError::Lost(error) => error.into(),
            PathError::Refused(PathFault::NotFound, message) => Self::new(StatusCode::NOT_FOUND, message),
            PathError::Refused(PathFault::AlreadyExists, message) => Self::new(StatusCode::CONFLICT, message),
            PathError::Refused(PathFault::Invalid, message) => Self::invalid(message),
            PathError::Refused(PathFault::NoSpace, message) => {
                Self::new(StatusCode::INSUFFICIENT_STORAGE, message)
            }
            PathError::Refused(PathFault::Other, message) => {
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
            }
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        // The routes that speak Connect find it among the extensions, and word it in their own way.
        let body = Json(self.to_json());
        (self.status, axum::Extension(self), body).into_response()
    }
}

/// Reads a JSON body. An empty one reads as `{}`.
pub async fn read_json<T: DeserializeOwned>(body: axum::body::Body) -> Answer<T> {
    Ok(crate::api::server::read_json(body).await?)
}

pub fn read_query<T: DeserializeOwned>(uri: &axum::http::Uri) -> Answer<T> {
    axum::extract::Query::try_from_uri(uri).map(|query| query.0).map_err(Failure::malformed)
}
