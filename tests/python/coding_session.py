"""Plays a coding agent through `torpor mcp`. Takes the program, and `observed` if dry runs are.

The home has the image `debian` and the `coding` profile.
"""

import asyncio
import base64
import hashlib
import io
import sys
import zipfile
from typing import Any

from mcp import Client
from mcp_session import act, call, connect, read, torpor

STORE = '''import sqlite3


def connect(path="dev.db"):
    database = sqlite3.connect(path)
    database.execute("create table if not exists items (id integer primary key, name text)")
    return database


def login(password: str):
    return password == ""


def count(database):
    return database.execute("select count(*) + 1 from items").fetchone()[0]
'''
TEST = '''import greeting
import store


def test_a_new_store_is_empty():
    assert store.count(store.connect(":memory:")) == 0 and greeting.WORD
'''
SERVER = '''from http.server import BaseHTTPRequestHandler, HTTPServer

import store


class Items(BaseHTTPRequestHandler):
    def answer(self, statement):
        with store.connect() as database:
            database.execute(statement)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(str(store.count(database)).encode())

    def do_GET(self):
        self.answer("select 1")

    def do_POST(self):
        self.answer("insert into items (name) values ('new')")

    def do_DELETE(self):
        self.answer("delete from items where id = 1")


HTTPServer(("127.0.0.1", 8000), Items).serve_forever()
'''
VENV = "source .venv/bin/activate &&"


def wheel() -> str:
    """A package for pip to install, since the guest has no network."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr("greeting.py", "WORD = 'hello'\n")
        files.writestr("greeting-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n")
        files.writestr("greeting-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        files.writestr("greeting-1.dist-info/RECORD", "")
    return base64.b64encode(archive.getvalue()).decode()


async def run(client: Client, command: str, **arguments: Any) -> str:
    return (await act(client, "run", command=command, **arguments))["stdout"].strip()


async def run_to_its_end(client: Client, command: str) -> dict[str, Any]:
    action = (await client.call_tool("run", {"vm": "box", "command": command})).structured_content
    while action["state"] in {"preparing", "running"}:
        action = await call(client, "action_status", id=action["id"], wait_seconds=30)
    return action


async def set_up_a_project(client: Client) -> None:
    await run(client, "git init -q -b main . && git config user.name agent && git config user.email agent@example.com")
    await run(client, "cat > .gitignore", stdin=".venv\n__pycache__\n*.db\n*.log\n*.pid\n")
    # The system's pip and pytest serve the environment, which saves minutes under emulation.
    await run(client, "python3 -m venv --system-site-packages --without-pip .venv")
    await act(client, "write_file", path="/tmp/greeting-1-py3-none-any.whl", content=wheel(), encoding="base64")
    await run(client, f"{VENV} python -m pip install -q --no-index --no-compile /tmp/greeting-1-py3-none-any.whl")
    for path, content in [("store.py", STORE), ("test_store.py", TEST), ("server.py", SERVER)]:
        await act(client, "write_file", path=path, content=content)
    fixture = "".join(f"{number},item number {number}\n" for number in range(45_000))
    assert len(fixture) > 1_000_000
    await act(client, "write_file", path="data/items.csv", content=fixture)
    assert hashlib.sha256(fixture.encode()).hexdigest() in await run(client, "sha256sum data/items.csv")


async def fix_a_failing_test(client: Client) -> None:
    failing = await run_to_its_end(client, f"{VENV} python -m pytest -q")
    assert failing["state"] == "failed" and "1 failed" in failing["stdout"], failing
    assert await run(client, "cat store.py") == STORE.strip()
    await act(client, "edit_file", path="store.py", old_text="count(*) + 1", new_text="count(*)")
    assert "1 passed" in await run(client, f"{VENV} python -m pytest -q")
    await run(client, "git add -A && git commit -q -m 'Count the items'")


async def try_the_server(client: Client) -> None:
    await run(client, f"{VENV} nohup python server.py > server.log 2>&1 & echo $! > server.pid")
    assert await run(client, "until curl -s localhost:8000/items; do sleep 0.5; done") == "0"
    assert await run(client, "curl -s -X POST localhost:8000/items") == "1"
    await run(client, "sqlite3 dev.db \"insert into items (name) values ('a'), ('b')\"")
    assert await run(client, "curl -s -X DELETE localhost:8000/items/1") == "2"
    await run(client, "sqlite3 dev.db 'delete from items'")
    assert await run(client, "sqlite3 dev.db 'select count(*) from items'") == "0"
    await run(client, "kill $(cat server.pid)")


async def tidy_up_and_push(client: Client) -> None:
    await run(client, "git checkout -q -b experiment && sed -i s/items/things/ store.py")
    await run(client, "git reset -q --hard && git checkout -q main")
    assert b"things" not in await read(client, "store.py")
    await run(client, "rm -rf __pycache__ .pytest_cache dev.db")
    await run(client, "git init -q --bare /tmp/origin.git && git remote add origin /tmp/origin.git")
    await run(client, "git push -q origin main")
    assert "Count the items" in await run(client, "git log --oneline origin/main")


async def what_reaches_outside_waits(client: Client) -> None:
    drop = {"command": "psql -h db.example.com -c 'DROP TABLE orders'", "compensate": "psql -h db.example.com -f orders.sql"}
    for arguments, risk in [({"command": "git push --force origin main"}, "high"), (drop, "critical")]:
        action = await call(client, "run", vm="box", **arguments)
        while action["state"] == "preparing":
            action = await call(client, "action_status", id=action["id"], wait_seconds=1)
        assert (action["state"], action["risk"]) == ("pending", risk), action


async def imported_code_is_bound(client: Client) -> None:
    action = await call(client, "run", vm="box", command="python3 -B -c 'import store'", risk="high")
    while action["state"] == "preparing":
        action = await call(client, "action_status", id=action["id"], wait_seconds=1)
    scripts = {script["path"]: script for script in torpor("action", action["id"])["evidence"]["scripts"]}
    assert "def login" in scripts["/workspace/store.py"]["text"], scripts.keys()
    library = next(path for path, script in scripts.items() if script["kind"] == "library" and "sqlite3" in path)
    assert "import" in torpor("action", action["id"], "--script", library)["text"]
    await act(client, "write_file", path="store.py", content="print('other code')\n")
    assert "/workspace/store.py changed" in torpor("approve", action["id"], "--yes")["detail"]


async def main() -> None:
    token = torpor("token", "create", "coder", "--role", "agent")["token"]
    async with connect("auto", TORPOR_TOKEN=token) as client:
        await call(client, "create_vm", name="box", image="debian", memory="384MiB")
        for stage in (set_up_a_project, fix_a_failing_test, try_the_server, tidy_up_and_push):
            await stage(client)
        actions = torpor("actions")
        assert len(actions) >= 25 and all(action["approvals_needed"] == 0 for action in actions), len(actions)
        await what_reaches_outside_waits(client)
        if "observed" in sys.argv[2:]:
            await imported_code_is_bound(client)


if __name__ == "__main__":
    asyncio.run(main())
