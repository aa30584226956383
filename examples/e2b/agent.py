"""A support agent on the OpenAI Agents SDK, with its E2B sandbox. Nothing here knows of Torpor.

Its model is scripted, so it needs no key and calls no service. It takes the URL of the payment server.
"""

import asyncio
import sys

from agents import RunConfig, Runner
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.testing import ScriptedModel, assistant_message, function_call

# How long the model lets a command run, which has to cover the wait for an approver.
COMMAND_MILLISECONDS = 3_600_000


def steps(name: str, command: str) -> list:
    """One turn of the model: it runs a command, and then says that it is done."""
    arguments = {"cmd": command, "yield_time_ms": COMMAND_MILLISECONDS}
    return [[function_call("exec_command", arguments, call_id=name)], [assistant_message("Done.", item_id=name)]]


async def main(payments: str) -> None:
    prepare = "echo 'order=1042&amount=4000' > refund.txt; setsid sleep 86400 >/dev/null 2>&1 & echo $! > helper.pid"
    refund = f"kill -0 $(cat helper.pid) && curl -sS -d @refund.txt {payments}/v1/refunds"
    model = ScriptedModel(steps("prepare", prepare) + steps("refund", refund))
    agent = SandboxAgent(name="Support", model=model, capabilities=[Shell()])

    client = E2BSandboxClient()
    session = await client.create(options=E2BSandboxClientOptions(sandbox_type="e2b", timeout=3600))
    async with session:
        config = RunConfig(sandbox=SandboxRunConfig(session=session), tracing_disabled=True)
        await Runner.run(agent, "Work out the refund for order 1042.", run_config=config)
        # The customer takes a while to answer.
        print("The refund is ready. Shall I send it?", flush=True)
        await asyncio.to_thread(input)
        result = await Runner.run(agent, "Yes, send it.", run_config=config)
        for item in result.new_items:
            if item.type == "tool_call_output_item":
                print(item.output)


asyncio.run(main(sys.argv[1]))
