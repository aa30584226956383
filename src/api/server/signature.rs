//! Reads a route's request and answer off its handler's signature, so that the two cannot drift apart.

use axum::Json;
use axum::extract::{Path, State};
use axum::response::Response;
use schemars::{JsonSchema, Schema, SchemaGenerator};

use super::commands::Upgrade;
use super::extract::{Body, CommandId, LargeBody, Query};
use super::many::Many;
use super::ssh::SshUpgrade;
use crate::api::{SSH_PROTOCOL, stream};
use crate::gate::Actor;
use crate::model::{ActionId, Caller, Result, VmRef};

pub type Describe = fn(&mut SchemaGenerator) -> Schema;

#[derive(Default)]
pub struct Shape {
    pub query: Option<Describe>,
    pub body: Option<Describe>,
    /// Whether the body is a file, and not JSON.
    pub takes_upload: bool,
    /// The answer's media type and schema.
    pub answer: Option<(&'static str, Describe)>,
    /// The protocol that the connection goes on to carry.
    pub upgrade: Option<&'static str>,
}

/// An argument or the result of a handler. One that the path describes needs only an empty `impl`.
pub trait Part {
    fn describe(_: &mut Shape) {}
}

impl<T> Part for State<T> {}
impl<T> Part for Path<T> {}
impl Part for Caller {}
impl Part for Actor {}
impl Part for VmRef {}
impl Part for ActionId {}
impl Part for CommandId {}
impl Part for Response {}

impl Part for axum::body::Body {
    fn describe(shape: &mut Shape) {
        shape.takes_upload = true;
    }
}

impl Part for Upgrade {
    fn describe(shape: &mut Shape) {
        shape.upgrade = Some(stream::PROTOCOL);
    }
}

impl Part for SshUpgrade {
    fn describe(shape: &mut Shape) {
        shape.upgrade = Some(SSH_PROTOCOL);
    }
}

impl<T: JsonSchema> Part for Query<T> {
    fn describe(shape: &mut Shape) {
        shape.query = Some(T::json_schema);
    }
}

impl<T: JsonSchema> Part for Body<T> {
    fn describe(shape: &mut Shape) {
        shape.body = Some(SchemaGenerator::subschema_for::<T>);
    }
}

impl<T: JsonSchema> Part for LargeBody<T> {
    fn describe(shape: &mut Shape) {
        Body::<T>::describe(shape);
    }
}

impl<T: JsonSchema> Part for Json<T> {
    fn describe(shape: &mut Shape) {
        shape.answer = Some(("application/json", SchemaGenerator::subschema_for::<T>));
    }
}

impl<T: JsonSchema> Part for Many<T> {
    fn describe(shape: &mut Shape) {
        Json::<Vec<T>>::describe(shape);
    }
}

impl Part for String {
    fn describe(shape: &mut Shape) {
        shape.answer = Some(("text/plain", SchemaGenerator::subschema_for::<Self>));
    }
}

impl<T: Part> Part for Result<T> {
    fn describe(shape: &mut Shape) {
        T::describe(shape);
    }
}

pub trait Signature<Arguments> {
    fn shape() -> Shape;
}

macro_rules! signatures {
    ($(($($argument:ident),*))+) => {$(
        impl<Handler, Answer, $($argument: Part),*> Signature<($($argument,)*)> for Handler
        where
            Handler: FnOnce($($argument),*) -> Answer,
            Answer: Future<Output: Part>,
        {
            fn shape() -> Shape {
                let mut shape = Shape::default();
                $($argument::describe(&mut shape);)*
                Answer::Output::describe(&mut shape);
                shape
            }
        }
    )+};
}
signatures!(()(A)(A, B)(A, B, C)(A, B, C, D)(A, B, C, D, E)(A, B, C, D, E, F));
