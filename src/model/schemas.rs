//! The JSON schemas of the types that read and write themselves.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use super::Timestamp;
use super::units::{Limit, Size, Span};

macro_rules! schemas {
    ($($name:ident: $schema:tt)+) => {$(
        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )+};
}

schemas! {
    Timestamp: { "type": "string", "format": "date-time" }
    Size: { "type": ["integer", "string"], "description": "Bytes, or text such as `256MiB`." }
    Span: { "type": ["string", "integer"], "description": "Text such as `5m`, or seconds." }
    Limit: { "type": ["string", "integer"], "description": "Text such as `30d` or `forever`, or seconds." }
}
