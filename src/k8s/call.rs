//! The calls that can be made on one object: the request for each, and the answer that proves its success.

use kube::api::{DeleteParams, GetParams, Patch, PatchParams, PostParams};
use serde_json::Value;

use super::Failure;
use super::object::MetaExt;
use super::raw::Raw;

/// The name under which server-side apply records our fields.
const FIELD_MANAGER: &str = "spillway";

/// A call on one object. A `Vec<u8>` is the request's body, as JSON.
pub enum Call {
    Get,
    GetMetadata,
    Create(Vec<u8>, PostParams),
    /// Creates a subresource, such as an eviction.
    Post(Vec<u8>),
    Replace(Vec<u8>),
    Patch(Patch<Value>),
    Apply(Value),
    Delete(DeleteParams),
}

/// What a successful answer to a call looks like.
#[derive(Clone, Copy, PartialEq)]
pub enum Expected {
    /// The answer is the object that was named, with a resourceVersion.
    StoredObject,
    /// The answer is an object of the kind that was sent. The server may have chosen its name.
    NewObject,
    /// The answer is of any kind, since a subresource has a kind of its own.
    AnyKind,
    /// The answer is the object that was named. It has no resourceVersion if someone else's delete came first.
    DeletedObject,
}

impl Call {
    pub fn verb(&self) -> &'static str {
        match self {
            Self::Get | Self::GetMetadata => "get",
            Self::Create(..) | Self::Post(_) => "create",
            Self::Replace(_) => "update",
            Self::Patch(_) | Self::Apply(_) => "patch",
            Self::Delete(_) => "delete",
        }
    }

    pub fn expected(&self) -> Expected {
        match self {
            Self::Create(..) => Expected::NewObject,
            Self::Post(_) => Expected::AnyKind,
            Self::Delete(_) => Expected::DeletedObject,
            Self::Get | Self::GetMetadata | Self::Replace(_) | Self::Patch(_) | Self::Apply(_) => {
                Expected::StoredObject
            }
        }
    }

    pub fn into_request(
        self,
        builder: &kube::core::Request,
        name: &str,
        subresource: Option<&str>,
    ) -> Result<http::Request<Vec<u8>>, Failure> {
        let request = match (self, subresource) {
            (Self::Get, _) => builder.get(name, &GetParams::default()),
            (Self::GetMetadata, _) => builder.get_metadata(name, &GetParams::default()),
            (Self::Create(body, options), _) => builder.create(&options, body),
            (Self::Post(body), subresource) => {
                builder.create_subresource(subresource.unwrap_or_default(), name, &PostParams::default(), body)
            }
            (Self::Replace(body), None) => builder.replace(name, &PostParams::default(), body),
            (Self::Replace(body), Some(subresource)) => {
                builder.replace_subresource(subresource, name, &PostParams::default(), body)
            }
            (Self::Patch(patch), None) => builder.patch(name, &PatchParams::default(), &patch),
            (Self::Patch(patch), Some(subresource)) => {
                builder.patch_subresource(subresource, name, &PatchParams::default(), &patch)
            }
            (Self::Apply(object), _) => {
                builder.patch(name, &PatchParams::apply(FIELD_MANAGER).force(), &Patch::Apply(object))
            }
            (Self::Delete(options), _) => builder.delete(name, &options),
        };
        Ok(request.map_err(kube::Error::BuildRequest)?)
    }
}

impl Expected {
    /// Whether the answer is about this call. A 200 alone proves nothing, since any proxy on the way can send one.
    pub fn is_met_by(self, kind: &str, name: &str, answer: &Raw) -> bool {
        match self {
            Self::StoredObject => answer.metadata.name() == name && answer.metadata.resource_version.is_some(),
            Self::NewObject => answer.kind == kind,
            Self::AnyKind => !answer.kind.is_empty(),
            Self::DeletedObject => answer.metadata.name() == name,
        }
    }
}
