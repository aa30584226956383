//! The JSON schemas of the types whose JSON form is not derived from their fields.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use super::units::{Idle, Limit, Size, Span};
use super::{EgressRule, Forward, PublishedPort, Timestamp};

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
    EgressRule: { "type": "string", "description": "`HOST:PORT`, such as `pypi.org:443` or `*.debian.org:*`." }
    Forward: { "type": "string", "description": "`GUESTPORT:HOST:PORT`." }
    PublishedPort: {
        "type": ["object", "string"],
        "description": "A request may also give text: `[ADDRESS:]HOSTPORT:GUESTPORT[/probe]`.",
        "properties": {
            "address": { "type": "string", "default": "127.0.0.1" },
            "host_port": { "type": "integer", "description": "In a request, 0 asks for any free one." },
            "guest_port": { "type": "integer" },
            "probe": { "type": "boolean", "description": "It neither wakes the VM nor keeps it awake." }
        },
        "required": ["host_port", "guest_port"]
    }
    Timestamp: { "type": "string", "format": "date-time" }
    Size: { "type": ["integer", "string"], "description": "Bytes, or text such as `256MiB`." }
    Span: { "type": ["string", "integer"], "description": "Text such as `5m`, or seconds." }
    Limit: { "type": ["string", "integer"], "description": "Text such as `30d` or `forever`, or seconds. An idle time may also be `auto`." }
}

/// The released document gives an idle time this schema, and generated clients have a type of that name.
impl JsonSchema for Idle {
    fn schema_name() -> Cow<'static, str> {
        Limit::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        Limit::json_schema(generator)
    }
}
