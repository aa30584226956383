"""Drives `torpor mcp` with the official client. Takes the program; the environment names the home."""

import asyncio
import base64
import hashlib
import json
import os
import subprocess
import sys
from typing import Any

from jsonschema import Draft202012Validator
from mcp import Client, StdioServerParameters

TORPOR = sys.argv[1]
OPEN_STATES = {"preparing", "pending", "delayed", "running"}


def torpor(*args: str) -> Any:
    return json.loads(subprocess.run([TORPOR, "--json", *args], check=True, stdout=subprocess.PIPE).stdout)


def connect(mode: str, **env: str) -> Client:
    return Client(StdioServerParameters(command=TORPOR, args=["mcp"], env={**os.environ, **env}), mode=mode)


async def call(client: Client, tool: str, **arguments: Any) -> dict[str, Any]:
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, (tool, result.content)
    return result.structured_content


async def refusal(client: Client, tool: str, **arguments: Any) -> str:
    result = await client.call_tool(tool, arguments)
    assert result.is_error, (tool, result.content)
    return result.content[0].text


async def finish(client: Client, action: dict[str, Any]) -> dict[str, Any]:
    while action["state"] in OPEN_STATES:
        action = await call(client, "action_status", id=action["id"], wait_seconds=30)
    assert action["state"] == "succeeded", action
    return action


async def act(client: Client, tool: str, **arguments: Any) -> dict[str, Any]:
    action = await call(client, tool, vm="box", **arguments)
    assert action["risk"] in {"low", "medium"}, action
    return await finish(client, action)


async def read(client: Client, path: str, limit: int = 30_000) -> bytes:
    whole, offset = b"", 0
    while offset is not None:
        part = await call(client, "read_file", vm="box", path=path, offset=offset, limit=limit)
        whole += base64.b64decode(part["content"]) if part["encoding"] == "base64" else part["content"].encode()
        offset = part["next_offset"]
    return whole


async def files_stay_exact(client: Client) -> None:
    odd_path = "-a dir/it's $(touch x) `y` *\n.txt"
    odd_text = "\ufeffPASSWORD=hunter2\r\n'\"$(rm -rf /) `x` \\n %s \x81\x1b[2J 日本\n\n" + "({[ if case " * 40
    for path, text in [(odd_path, odd_text), ("quotes", "'" * 40_000), ("empty", "")]:
        await act(client, "write_file", path=path, content=text)
        assert await read(client, path) == text.encode(), path
    binary = bytes(range(256)) * 160
    for append in (False, True):
        content = base64.b64encode(binary).decode()
        await act(client, "write_file", path="/workspace/blob", content=content, encoding="base64", append=append)
    assert await read(client, "blob") == binary * 2
    assert (await act(client, "run", command="ls"))["stdout"].split("\n") == ["-a dir", "blob", "empty", "quotes", ""]
    assert "no such regular file" in await refusal(client, "read_file", vm="box", path="/dev/zero")
    assert "NUL" in await refusal(client, "read_file", vm="box", path="a\0b")


async def a_write_holds_64_mib_and_no_more(client: Client) -> None:
    content = "0123456789abcdef" * (4 << 20)
    assert "64 MiB" in await refusal(client, "write_file", vm="box", path="large", content=content + "x")
    await act(client, "write_file", path="large", content=content)
    printed = (await act(client, "run", command="md5sum large && rm large"))["stdout"]
    assert printed.startswith(hashlib.md5(content.encode()).hexdigest()), printed


async def edits_change_only_what_they_name(client: Client) -> None:
    await act(client, "write_file", path="edited", content="a = 1\nb = 1\n")
    assert "2 times" in await refusal(client, "edit_file", vm="box", path="edited", old_text="1", new_text="2")
    await act(client, "edit_file", path="edited", old_text="b = 1", new_text="b = '$2'")
    assert await read(client, "edited") == b"a = 1\nb = '$2'\n"


async def snapshots_undo_edits(client: Client) -> None:
    await act(client, "write_file", path="draft", content="first")
    assert (await call(client, "create_snapshot", vm="box"))["depth"] == "workspace"
    await act(client, "run", command="echo second > draft; touch extra")
    restored = await act(client, "restore_snapshot")
    assert await read(client, "draft") == b"first"
    await refusal(client, "read_file", vm="box", path="extra")
    await act(client, "restore_snapshot", snapshot=restored["snapshot"])
    assert await read(client, "draft") == b"second\n"
    assert restored["snapshot"] in [it["id"] for it in (await call(client, "list_snapshots", vm="box"))["snapshots"]]


async def risky_changes_wait_for_a_person(client: Client) -> None:
    action = await call(client, "write_file", vm="box", path="/etc/motd", content="hello")
    assert action["state"] in {"preparing", "pending"} and "torpor action" in action["next"], action
    while action["state"] == "preparing":
        action = await call(client, "action_status", id=action["id"], wait_seconds=1)
    await refusal(client, "read_file", vm="box", path="/etc/motd")
    torpor("approve", action["id"], "--yes")
    await finish(client, action)
    assert await read(client, "/etc/motd") == b"hello"

    assert "compensating" in await refusal(client, "run", vm="box", command="psql -c 'DROP TABLE orders'")
    await call(client, "create_snapshot", vm="box", depth="full")
    assert "role operator" in await refusal(client, "restore_snapshot", vm="box", depth="full")
    unwanted = await call(client, "run", vm="box", command="rm -r /workspace")
    assert (await call(client, "cancel_action", id=unwanted["id"]))["state"] == "cancelled"


async def main() -> None:
    async with connect("auto") as client:
        for tool in (await client.list_tools()).tools:
            Draft202012Validator.check_schema(tool.input_schema)
            assert tool.description, tool.name
        assert "unknown field" in await refusal(client, "create_vm", name="box", publish=["8080:80"])
        assert (await call(client, "create_vm", name="box", memory="128MiB"))["state"] == "running"
        await files_stay_exact(client)
        await a_write_holds_64_mib_and_no_more(client)
        await edits_change_only_what_they_name(client)
        await snapshots_undo_edits(client)
        await risky_changes_wait_for_a_person(client)
        await call(client, "fork_vm", vm="box", hibernated=True)
        assert [vm["name"] for vm in (await call(client, "list_vms"))["vms"]] == ["box", "box-1"]
        assert "role operator" in await refusal(client, "remove_fork", vm="box")
        await call(client, "remove_fork", vm="box-1")

    token = torpor("token", "create", "bot", "--role", "agent", "--namespace", "dev")["token"]
    async with connect("legacy", TORPOR_TOKEN=token) as client:
        assert await call(client, "list_vms") == {"vms": []}
        assert "no VM named dev/box" in await refusal(client, "run", vm="box", command="ls")
        assert "no VM named box" in await refusal(client, "run", vm="default/box", command="ls")
        torpor("token", "revoke", "bot")
        assert "revoked" in await refusal(client, "list_vms")


if __name__ == "__main__":
    asyncio.run(main())
