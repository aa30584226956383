//! Puts the verbs that do not go through the gate in the audit log.
//!
//! The entry is written before the verb is carried out, because a verb goes on when its caller hangs up.

use axum::body::Body;
use axum::extract::{FromRequestParts, Query, RawPathParams, Request};
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::Response;
use serde_json::{Map, Value};

use super::{Services, extract};
use crate::api::LARGEST_BODY;
use crate::gate::{Actor, Operation};
use crate::host::terminal;
use crate::model::{AGENT_PATH, Error, FullName, Result, VmRef};

pub async fn run_audited(
    api: &Services,
    verb: &str,
    actor: &Actor,
    mut parts: Parts,
    body: Body,
    next: Next,
) -> Result<Response> {
    let body = extract::bytes(body, LARGEST_BODY).await?;
    // A body that is no JSON object is refused by the handler, or else it is not read at all.
    let mut fields: Map<String, Value> = extract::parse(&body).unwrap_or_default();
    // A terminal that is being resized would fill the log.
    if verb == "signal" && fields.keys().eq(["resize"]) {
        return Ok(next.run(Request::from_parts(parts, body.into())).await);
    }
    for (name, value) in fields_in_url(&mut parts).await {
        // A caller must not be able to cover a field with another of the same name, so both are kept.
        let name = if fields.contains_key(&name) { format!("url.{name}") } else { name };
        fields.entry(name).or_insert(value);
    }
    let mut operation = describe(verb, fields);
    if let Ok(vm) = extract::vm(&mut parts).await {
        aim_at(api, &mut operation, vm);
    }
    Ok(record_and_run(api, &operation, actor, Request::from_parts(parts, body.into()), next).await)
}

pub async fn run_upload(
    api: &Services,
    verb: &str,
    actor: &Actor,
    mut parts: Parts,
    body: Body,
    next: Next,
) -> Response {
    let operation = describe(verb, fields_in_url(&mut parts).await.into_iter().collect());
    record_and_run(api, &operation, actor, Request::from_parts(parts, body), next).await
}

async fn record_and_run(
    api: &Services,
    operation: &Operation,
    actor: &Actor,
    request: Request,
    next: Next,
) -> Response {
    api.gate.audit_operation(operation, Some(actor.name()), &actor.from);
    let response = next.run(request).await;
    if let Some(error) = response.extensions().get::<Error>() {
        api.gate.audit_failure(operation, actor, error);
    }
    response
}

/// The path's parameters other than the VM, and then the query.
async fn fields_in_url(parts: &mut Parts) -> Vec<(String, Value)> {
    let mut fields = Vec::new();
    if let Ok(parameters) = RawPathParams::from_request_parts(parts, &()).await {
        let others = parameters.iter().filter(|(name, _)| *name != "vm");
        // A token's name is no secret, but would be taken for one after that word.
        fields.extend(others.map(|(name, value)| (name.replace("token", "name"), value.to_owned())));
    }
    if let Ok(Query(query)) = Query::<Vec<(String, String)>>::try_from_uri(&parts.uri) {
        fields.extend(query);
    }
    fields.into_iter().map(|(name, value)| (name, value.into())).collect()
}

fn aim_at(api: &Services, operation: &mut Operation, vm: VmRef) {
    match (api.fleet.vm(&vm), vm) {
        (Ok(vm), _) => {
            operation.vm = Some(vm.full_name());
            operation.vm_id = Some(vm.id);
        }
        (Err(_), VmRef::Name(name)) => operation.vm = Some(name),
        (Err(_), VmRef::Id(id)) => operation.arguments.push(format!("vm={id}")),
    }
}

fn describe(verb: &str, mut fields: Map<String, Value>) -> Operation {
    let command: Vec<String> =
        fields.remove("argv").and_then(|argv| serde_json::from_value(argv).ok()).unwrap_or_default();
    let mut operation = Operation { verb: verb.into(), command, ..Operation::default() };
    fields.remove("pty");
    fields.remove("public_key");
    if verb == "create" {
        operation.vm = name_in(&fields);
    }
    // `cp` and `shell` are commands like any other to the API.
    match operation.command.as_slice() {
        [program, direction, path]
            if verb == "exec" && program == AGENT_PATH && direction.ends_with("pack") =>
        {
            let side = if direction == "pack" { "from" } else { "to" };
            operation.verb = "cp".into();
            operation.arguments.push(format!("{side}={path}"));
        }
        command if command == terminal::shell_spec().argv => {
            operation.command.clear();
            operation.verb = "shell".into();
        }
        _ => {}
    }
    for (name, value) in fields {
        add_argument(&mut operation.arguments, &name, value);
    }
    operation
}

fn name_in(fields: &Map<String, Value>) -> Option<FullName> {
    let name = |field: &str| fields.get(field)?.as_str()?.parse().ok();
    Some(FullName { namespace: name("namespace").unwrap_or_default(), name: name("name")? })
}

/// What is unset is left out. So are the values of variables, which are often secrets that no pattern knows.
fn add_argument(arguments: &mut Vec<String>, name: &str, value: Value) {
    match value {
        Value::Null | Value::Bool(false) => {}
        Value::String(text) if text == "false" => {}
        // The name of a credential is no secret, but would be taken for one after that word.
        Value::String(text) if name == "credentials" => arguments.push(format!("handed={text}")),
        Value::String(text) if name == "uncredentials" => arguments.push(format!("withdrawn={text}")),
        Value::String(text) => arguments.push(format!("{name}={text}")),
        Value::Array(items) => {
            for item in items {
                add_argument(arguments, name, item);
            }
        }
        Value::Object(variables) if name == "env" => {
            arguments.extend(variables.keys().map(|variable| format!("env={variable}")));
        }
        Value::Object(members) => {
            for (member, value) in members {
                add_argument(arguments, &format!("{name}.{member}"), value);
            }
        }
        other => arguments.push(format!("{name}={other}")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_variables_value_and_what_is_unset_are_left_out() {
        let body =
            json!({"argv": ["make"], "env": {"DSN": "hunter2"}, "cwd": "/a", "force": false, "pty": null});
        let operation = describe("exec", serde_json::from_value(body).unwrap());
        assert_eq!((operation.verb.as_str(), operation.command), ("exec", vec!["make".to_owned()]));
        assert_eq!(operation.arguments, ["cwd=/a", "env=DSN"]);
    }
}
