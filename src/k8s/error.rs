//! How a call to an API server fails. No variant holds any part of an object that may be secret.

use std::time::Duration;

use tower::BoxError;

/// A failure, and the call that met it.
#[derive(Clone, Debug)]
pub struct Error {
    /// The verb, the kind and the object.
    call: Option<Box<str>>,
    pub failure: Failure,
}

impl std::fmt::Display for Error {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if let Some(call) = &self.call {
            write!(formatter, "cannot {call}: ")?;
        }
        write!(formatter, "{}", self.failure)
    }
}

impl std::error::Error for Error {}

impl<F: Into<Failure>> From<F> for Error {
    fn from(failure: F) -> Self {
        Self { call: None, failure: failure.into() }
    }
}

impl std::ops::Deref for Error {
    type Target = Failure;

    fn deref(&self) -> &Failure {
        &self.failure
    }
}

/// What went wrong with a call.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    /// The server answered, and not with a success.
    #[error("{message}")]
    Status { code: u16, reason: String, message: String, retry_after: Option<Duration> },
    #[error("the server's certificate is not trusted: {0}")]
    Untrusted(String),
    #[error("the server turned down our certificate: {0}")]
    CertificateRefused(String),
    #[error("the credential could not be obtained; check that kubectl works with it")]
    Credential,
    #[error("{0}")]
    Unreachable(String),
    #[error("no answer within {} s", .0.as_secs())]
    Timeout(Duration),
    #[error("the answer was not a valid {0}")]
    Malformed(std::borrow::Cow<'static, str>),
    #[error("the answer was past the limit of 32 MiB and 500,000 values")]
    TooLarge,
    /// The object exists, but this release of Spillway cannot parse it.
    #[error("{0}")]
    Unreadable(String),
    /// The write was not sent, since the leader's Lease has run out or the peer's session has ended.
    #[error("this replica is no longer the leader, or has stopped serving the peer")]
    Fenced,
    /// A fault of this process, and not of a server.
    #[error("{0}")]
    Local(&'static str),
}

impl Failure {
    /// Names the call that met this failure.
    pub(super) fn of(self, call: String) -> Error {
        Error { call: Some(call.into()), failure: self }
    }

    /// Adds this failure to the metric of errors.
    pub fn count(&self, peer: &str) {
        super::metrics::ERRORS.with_label_values(&[peer, self.reason()]).inc();
    }

    /// The HTTP status, if the server answered.
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Status { code, .. } => Some(*code),
            _ => None,
        }
    }

    /// Whether the API server itself said `NotFound`. A 404 from a proxy in between does not prove an absence.
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Status { code: 404, reason, .. } if reason == "NotFound")
    }

    pub fn is_conflict(&self) -> bool {
        self.code() == Some(409)
    }

    /// The server understood the request and said no, so that a person must act.
    pub fn is_refusal(&self) -> bool {
        match self {
            // A failing webhook gives a 500, and so does a cluster that has run out of Service addresses or node ports.
            Self::Status { code: 500, message, .. } => {
                message.contains("webhook") || message.contains("failed to allocate")
            }
            Self::Status { code, .. } => matches!(code, 400 | 403 | 413 | 422),
            _ => false,
        }
    }

    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Status { retry_after, .. } => *retry_after,
            _ => None,
        }
    }

    /// A name from a closed set, for metrics.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Status { code: 401, .. } | Self::CertificateRefused(_) | Self::Credential => "Unauthorized",
            Self::Status { code: 403, .. } => "Forbidden",
            Self::Status { code: 404, .. } => "NotFound",
            Self::Status { code: 409, .. } => "Conflict",
            Self::Status { code: 410, .. } => "Gone",
            Self::Status { code: 429, .. } => "Throttled",
            Self::Status { code: 500.., .. } => "ServerError",
            Self::Status { .. } => "Invalid",
            Self::Untrusted(_) => "Untrusted",
            Self::Unreachable(_) | Self::Fenced => "Unreachable",
            Self::Timeout(_) => "Timeout",
            Self::Malformed(_) | Self::TooLarge | Self::Unreadable(_) | Self::Local(_) => "Malformed",
        }
    }

    /// Follows an error's chain of causes to the first one that we know, or else to its root.
    pub(super) fn from_transport(error: &(dyn std::error::Error + 'static)) -> Self {
        let mut cause = error;
        loop {
            if let Some(ours) = cause.downcast_ref::<Self>() {
                return ours.clone();
            }
            if cause.is::<kube::client::AuthError>() {
                // This error's text may hold a credential plugin's output.
                return Self::Credential;
            }
            match cause.downcast_ref::<rustls::Error>() {
                Some(rustls::Error::InvalidCertificate(why)) => return Self::Untrusted(why.to_string()),
                Some(alert @ rustls::Error::AlertReceived(_)) => return Self::CertificateRefused(alert.to_string()),
                _ => {}
            }
            match next_cause(cause) {
                Some(next) => cause = next,
                None => return Self::Unreachable(cause.to_string()),
            }
        }
    }
}

/// Like `source`, which for an io::Error would skip the error that it wraps.
fn next_cause<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a (dyn std::error::Error + 'static)> {
    match error.downcast_ref::<std::io::Error>().and_then(std::io::Error::get_ref) {
        Some(wrapped) => Some(wrapped),
        None => error.source(),
    }
}

impl From<BoxError> for Failure {
    fn from(error: BoxError) -> Self {
        Self::from_transport(&*error)
    }
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => (*status).into(),
            // kube refuses to send a request for an invalid name. No object can have that name, so it is not found.
            kube::Error::BuildRequest(kube::core::request::Error::Validation(message)) => {
                Self::Status { code: 404, reason: "NotFound".to_owned(), message, retry_after: None }
            }
            kube::Error::Auth(_) => Self::Credential,
            kube::Error::SerdeError(_) | kube::Error::FromUtf8(_) => Self::Malformed("object".into()),
            other => Self::from_transport(&other),
        }
    }
}

impl From<kube::core::Status> for Failure {
    fn from(status: kube::core::Status) -> Self {
        let seconds = status.details.map(|details| details.retry_after_seconds).filter(|seconds| *seconds > 0);
        Self::Status {
            code: status.code,
            reason: status.reason,
            message: super::names::shorten(status.message),
            retry_after: seconds.map(|seconds| Duration::from_secs(seconds.into())),
        }
    }
}

/// Tells a missing object from a failed call.
pub trait NotFoundExt<T> {
    /// Turns the API server's "not found", and nothing else, into `None`.
    fn found(self) -> Result<Option<T>, Error>;
}

impl<T> NotFoundExt<T> for Result<T, Error> {
    fn found(self) -> Result<Option<T>, Error> {
        match self {
            Err(error) if error.is_not_found() => Ok(None),
            other => other.map(Some),
        }
    }
}
