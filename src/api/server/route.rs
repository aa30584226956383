//! What an entry of the route table holds. None can be made without a permission and a target.

use axum::handler::Handler;
use axum::http::Method;
use axum::routing::{MethodFilter, MethodRouter, on};
use schemars::{JsonSchema, SchemaGenerator};

use super::Services;
use super::signature::{Shape, Signature};
use crate::model::Permission;

/// Where the caller must hold the route's permission.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Target {
    /// In the namespace of the path's `{vm}`.
    Vm,
    /// In the namespace of the path's `{action}`.
    Action,
    /// In the body's `namespace`, or else in the default one.
    NamespaceInBody,
    /// In any namespace. The answer is an array, cut down to the objects whose `namespace` is among them.
    List,
    /// In any namespace. The answer holds nothing of any namespace, or the handler fits it to its `Caller`.
    Scoped,
    /// In every namespace.
    Host,
}

#[derive(Debug, Clone, Copy)]
pub struct Rule {
    pub permission: Permission,
    pub target: Target,
    /// The only fields of the body that a caller who is no operator may set.
    pub open_fields: Option<&'static [&'static str]>,
    /// Whether a caller who is no operator may use it only on the forks that they made.
    pub own_forks_only: bool,
    /// Whether a runner may use it too, to make a VM or on one that runners made.
    pub is_open_to_runners: bool,
    /// Whether a `List` handler itself leaves out what the caller does not see.
    pub filters_itself: bool,
    pub audit: Audit,
    pub before_repair: BeforeRepair,
}

/// How a request gets into the audit log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Audit {
    /// It changes nothing, and reads no guest's files.
    Never,
    /// The gate writes entries of its own.
    ByGate,
    /// The guard writes an entry with this verb.
    Verb(&'static str),
    /// The same, for a route whose body is too large to be read first. The entry has its query alone.
    Upload(&'static str),
}

/// What becomes of a request while the catalog is behind the store.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BeforeRepair {
    Refused,
    /// The route only looks, so it answers from the old records, with a warning.
    Answered,
    /// The orchestrator ends without running the handler, and leaves VMs as they are.
    EndsOrchestrator,
}

pub struct Route {
    pub method: Method,
    pub path: &'static str,
    pub summary: &'static str,
    pub rule: Rule,
    pub shape: Shape,
    pub handler: MethodRouter<Services>,
}

impl Route {
    /// A field that is added to the request later is for operators alone until it is listed.
    pub fn others_set_only(mut self, fields: &'static [&'static str]) -> Self {
        self.rule.open_fields = Some(fields);
        self
    }

    pub fn others_only_on_own_forks(mut self) -> Self {
        self.rule.own_forks_only = true;
        self
    }

    pub fn open_to_runners(mut self) -> Self {
        self.rule.is_open_to_runners = true;
        self
    }

    pub fn upload_audited_as(mut self, verb: &'static str) -> Self {
        self.rule.audit = Audit::Upload(verb);
        self
    }

    pub fn filters_itself(mut self) -> Self {
        self.rule.filters_itself = true;
        self
    }

    pub fn audited_as(mut self, verb: &'static str) -> Self {
        self.rule.audit = Audit::Verb(verb);
        self
    }

    pub fn audited_by_gate(mut self) -> Self {
        self.rule.audit = Audit::ByGate;
        self
    }

    pub fn before_repair(mut self, treatment: BeforeRepair) -> Self {
        self.rule.before_repair = treatment;
        self
    }

    /// Describes the answer of a handler that builds its own `Response`.
    pub fn answers<T: JsonSchema>(mut self, media_type: &'static str) -> Self {
        self.shape.answer = Some((media_type, SchemaGenerator::subschema_for::<T>));
        self
    }
}

macro_rules! methods {
    ($($function:ident $method:ident),+) => {$(
        pub fn $function<H, T: 'static, Arguments>(
            path: &'static str,
            permission: Permission,
            target: Target,
            handler: H,
            summary: &'static str,
        ) -> Route
        where
            H: Handler<T, Services> + Signature<Arguments>,
        {
            let only_looks =
                Method::$method == Method::GET && matches!(permission, Permission::Connect | Permission::View);
            let before_repair = if only_looks { BeforeRepair::Answered } else { BeforeRepair::Refused };
            Route {
                method: Method::$method,
                path,
                summary,
                rule: Rule {
                    permission,
                    target,
                    open_fields: None,
                    own_forks_only: false,
                    is_open_to_runners: false,
                    filters_itself: false,
                    audit: Audit::Never,
                    before_repair,
                },
                shape: H::shape(),
                handler: on(MethodFilter::$method, handler),
            }
        }
    )+};
}
methods!(get GET, post POST, delete DELETE);
