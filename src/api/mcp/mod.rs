//! `torpor mcp`: the Model Context Protocol on stdin and stdout. It is a client of the API like any other.

mod actions;
mod tools;
mod write;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool, ToolAnnotations,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Client;
use crate::model::{Caller, Error, FullName, LARGEST_INPUT, Name, Result, VmRef, text};

const INSTRUCTIONS: &str = "Torpor runs Linux microVMs that sleep when idle and wake on use. Work in /workspace. \
    Every command and write passes a risk gate: a risky one returns its action id at once and waits for a person, \
    so follow it with action_status and do not send it again. Call create_snapshot before a change that you may \
    want to undo, and restore_snapshot to undo it.";

/// Room for the largest write, whose text JSON's escapes can make six times as long.
const LONGEST_MESSAGE: usize = 7 * LARGEST_INPUT;

/// Finds the orchestrator, or starts it.
pub type Connect = Box<dyn Fn() -> BoxFuture<'static, Result<Client>> + Send + Sync>;

/// Runs until its client closes stdin.
pub async fn serve(connect: Connect) -> Result<()> {
    let server = Server { connect, offers: tools::offers() };
    let (stdin, stdout) = rmcp::transport::stdio();
    let transport = AsyncRwTransport::new_server(stdin, stdout).with_max_line_length(LONGEST_MESSAGE);
    match server.serve(transport).await {
        Ok(running) => running.waiting().await.map(drop).map_err(Error::from),
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(error) => {
            Err(Error::failed(text::shorten(&error.to_string(), 400)).hint("start it from an MCP client"))
        }
    }
}

struct Server {
    connect: Connect,
    offers: Vec<Offer>,
}

/// One tool: how it is described, and what a call does.
struct Offer {
    tool: Tool,
    call: fn(Session, Value) -> BoxFuture<'static, Result<CallToolResult>>,
}

/// The arguments of a tool. Their doc comments describe the tool to its model.
trait Call: DeserializeOwned + JsonSchema + Send {
    const NAME: &str;
    const EFFECT: Effect;

    fn call(self, session: Session) -> impl Future<Output = Result<CallToolResult>> + Send;

    fn offer() -> Offer {
        // Some clients follow no `$ref`.
        let generator = SchemaSettings::draft2020_12()
            .with(|settings| settings.inline_subschemas = true)
            .into_generator();
        let mut schema = std::mem::take(generator.into_root_schema_for::<Self>().ensure_object());
        schema.remove("title");
        let description = schema.remove("description").unwrap_or_default();
        let description = description.as_str().unwrap_or_default().replace('\n', " ");
        let hints = ToolAnnotations::new().read_only(Self::EFFECT == Effect::Reads);
        Offer {
            tool: Tool::new(Self::NAME, description, Arc::new(schema))
                .with_annotations(hints.destructive(Self::EFFECT == Effect::Changes)),
            call: |session, arguments| {
                Box::pin(async {
                    let arguments = serde_json::from_value::<Self>(arguments).map_err(|error| {
                        Error::invalid(format!(
                            "the arguments are malformed: {}",
                            text::shorten(&error.to_string(), 400)
                        ))
                    });
                    arguments?.call(session).await
                })
            },
        }
    }
}

#[derive(PartialEq)]
enum Effect {
    Reads,
    Adds,
    Changes,
}

struct Session {
    client: Client,
    /// Where a bare name is looked for: the caller's namespace if it has just one, or else the default.
    namespace: Name,
}

impl Session {
    /// Opened for each call, so that an orchestrator that has ended meanwhile is started again.
    async fn open(connect: &Connect) -> Result<Self> {
        let client = connect().await?.for_agent()?;
        let Caller { grants, .. } = client.caller().await?;
        let namespace = match grants.iter().map(|grant| grant.namespaces.as_deref()).collect::<Vec<_>>()[..] {
            [Some([only])] => only.clone(),
            _ => Name::default(),
        };
        Ok(Self { client, namespace })
    }

    fn vm(&self, vm: &str) -> Result<VmRef> {
        Ok(match vm.parse()? {
            VmRef::Name(FullName { name, .. }) if !vm.contains('/') => {
                VmRef::Name(FullName { namespace: self.namespace.clone(), name })
            }
            exact => exact,
        })
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("torpor", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(self.offers.iter().map(|offer| offer.tool.clone()).collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let offer = self.offers.iter().find(|offer| offer.tool.name == request.name);
        let unknown =
            || ErrorData::invalid_params(format!("there is no tool {}", text::quote(&request.name)), None);
        let offer = offer.ok_or_else(unknown)?;
        let arguments = request.arguments.unwrap_or_default();
        let result = async { (offer.call)(Session::open(&self.connect).await?, arguments.into()).await };
        Ok(result
            .await
            .unwrap_or_else(|error| CallToolResult::error(vec![ContentBlock::text(error.report())]))
            .into())
    }
}

/// The fields of `value` that a model has use for, without those that are empty.
fn digest(value: &impl serde::Serialize, fields: &[&str]) -> Result<Value> {
    let Value::Object(mut all) = serde_json::to_value(value)? else { return Ok(Value::Null) };
    all.retain(|name, value| {
        fields.contains(&name.as_str())
            && !value.is_null()
            && value.as_array().is_none_or(|items| !items.is_empty())
    });
    Ok(all.into())
}
