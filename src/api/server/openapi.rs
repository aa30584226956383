//! The OpenAPI document, made from the route table.

use axum::Json;
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use super::route::{Route, Target};
use super::routes;
use crate::model::{Error, Permission};

pub async fn serve() -> Json<Value> {
    Json(document())
}

fn document() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut schemas = settings.into_generator();
    let mut paths = json!({});
    for route in routes::table() {
        paths[route.path][route.method.as_str().to_lowercase()] = operation(&route, &mut schemas);
    }
    let failure = json!({ "type": "object", "required": ["error"], "properties": { "error": schemas.subschema_for::<Error>() } });
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Torpor",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "On the Unix socket, a caller with no token is known by its peer credentials. Over TCP, every request needs a token.",
        },
        "security": [{}, { "token": [] }],
        "paths": paths,
        "components": {
            "schemas": schemas.take_definitions(true),
            "responses": {
                "Failure": { "description": "What failed and why", "content": { "application/json": { "schema": failure } } },
            },
            "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
        },
    })
}

fn operation(route: &Route, schemas: &mut SchemaGenerator) -> Value {
    let Route { rule, shape, .. } = route;
    let mut operation = json!({
        "operationId": operation_id(route),
        "summary": route.summary,
        "parameters": parameters(route, schemas),
        "responses": { "default": { "$ref": "#/components/responses/Failure" } },
        "x-torpor-target": match rule.target {
            Target::Vm => "vm",
            Target::Action => "action",
            Target::NamespaceInBody => "namespace",
            Target::List => "list",
            Target::Scoped => "scoped",
            Target::Host => "host",
        },
    });
    if rule.permission != Permission::Connect {
        operation["x-torpor-roles"] = json!(Vec::from_iter(rule.permission.roles()));
    }
    if rule.is_open_to_runners {
        operation["x-torpor-open-to-runners"] = json!(true);
    }
    if let Some(fields) = rule.open_fields {
        operation["x-torpor-open-fields"] = json!(fields);
    }
    if let Some(body) = shape.body {
        operation["requestBody"] = json!({ "content": { "application/json": { "schema": body(schemas) } } });
    }
    if shape.takes_upload {
        operation["requestBody"] = json!({ "content": { "application/octet-stream": {} } });
    }
    let (status, response) = match (shape.upgrade, shape.answer) {
        (Some(protocol), _) => {
            ("101", json!({ "description": format!("The connection carries {protocol}") }))
        }
        (None, Some((media_type, answer))) => (
            "200",
            json!({ "description": "Done", "content": { media_type: { "schema": answer(schemas) } } }),
        ),
        (None, None) => ("200", json!({ "description": "Done" })),
    };
    operation["responses"][status] = response;
    operation
}

/// `post_vms_vm_fork`: as stable as the route itself.
fn operation_id(route: &Route) -> String {
    let words =
        route.path.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).skip(1);
    words.fold(route.method.as_str().to_lowercase(), |id, word| id + "_" + word)
}

fn parameters(route: &Route, schemas: &mut SchemaGenerator) -> Vec<Value> {
    let names = route.path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
    let in_path = names.map(|name| {
        let mut parameter =
            json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } });
        if name == "vm" {
            parameter["description"] = "An id, `NAME` or `NAMESPACE/NAME`, with the slash as `%2F`.".into();
        }
        parameter
    });
    let query = route.shape.query.map(|query| query(schemas).to_value()).unwrap_or_default();
    let in_query = query["properties"].as_object().into_iter().flatten().map(|(name, schema)| {
        let required = query["required"].as_array().is_some_and(|names| names.contains(&json!(name)));
        json!({ "name": name, "in": "query", "required": required, "schema": schema })
    });
    let upgrade = route.shape.upgrade.map(
        |protocol| json!({ "name": "Upgrade", "in": "header", "required": true, "schema": { "const": protocol } }),
    );
    in_path.chain(in_query).chain(upgrade).collect()
}
