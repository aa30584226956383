"""Uses a sandbox as an agent does, through whichever version of E2B's Python SDK is installed.

Between its calls, the `torpor` command puts the sandbox's VM to sleep. The SDK must never notice.
"""

import asyncio
import io
import os
import subprocess
import urllib.request

from e2b import (
    AsyncSandbox,
    CommandExitException,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)

LONG = 3600


def put_to_sleep(sandbox):
    subprocess.run([os.environ["TORPOR"], "hibernate", sandbox.sandbox_id], check=True, capture_output=True)


def failure_of(kind, call):
    try:
        call()
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def commands(sandbox):
    def run(line, **options):
        return sandbox.commands.run(line, timeout=LONG, **options)

    assert run("echo $GREETING $OWN; pwd", envs={"OWN": "there"}, cwd="/tmp").stdout == "hello there\n/tmp\n"
    assert run("whoami", user="nobody").stdout == "nobody\n"
    failed = failure_of(CommandExitException, lambda: run("echo why >&2; exit 3"))
    assert (failed.exit_code, failed.stderr) == (3, "why\n")
    assert "nemo" in str(failure_of(Exception, lambda: run("true", user="nemo")))
    failure_of(TimeoutException, lambda: sandbox.commands.run("sleep 3600", timeout=1))
    assert len(run("head -c 3000000 /dev/zero | tr '\\0' x").stdout) == 3_000_000

    reader = run("echo ready; sleep 1; cat > /tmp/input; echo read", background=True, stdin=True)
    assert next(iter(reader))[0] == "ready\n"
    reader.disconnect()
    put_to_sleep(sandbox)
    assert reader.pid in [process.pid for process in sandbox.commands.list()]
    # More than a pipe holds, so that later pieces wait behind earlier ones.
    pieces = [str(digit) * 50_000 for digit in range(6)]
    for piece in pieces:
        sandbox.commands.send_stdin(reader.pid, piece)
    sandbox.commands.close_stdin(reader.pid)
    assert sandbox.commands.connect(reader.pid, timeout=LONG).wait().stdout == "read\n"
    assert sandbox.files.read("/tmp/input") == "".join(pieces)

    sleeper = run("sleep 3600", background=True)
    assert sleeper.kill()
    assert failure_of(CommandExitException, sleeper.wait).exit_code == 137
    assert not sleeper.kill()


def terminals(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=LONG)
    put_to_sleep(sandbox)
    sandbox.pty.resize(terminal.pid, PtySize(rows=31, cols=101))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    shown = []
    terminal.wait(on_pty=shown.append)
    assert b"31 101" in b"".join(shown)


def files(sandbox):
    home = sandbox.commands.run("echo -n $HOME").stdout
    odd = "dir/it's $(odd) é.txt"
    assert sandbox.files.write(odd, "text").path == f"{home}/{odd}"
    watcher = sandbox.files.watch_dir("dir", recursive=True)
    put_to_sleep(sandbox)
    content = os.urandom(3_000_000)
    sandbox.files.write("dir/deep/blob", io.BytesIO(content))
    assert sandbox.files.read("dir/deep/blob", format="bytes") == content
    assert "deep/blob" in [event.name for event in watcher.get_new_events()]
    watcher.stop()

    sandbox.files.write_files([{"path": "dir/a", "data": "1"}, {"path": "dir/deep/b", "data": "22"}])
    assert sandbox.files.rename("dir/a", "dir/moved").size == 1
    listed = [entry.name for entry in sandbox.files.list("dir", depth=2)]
    assert listed == ["deep", "b", "blob", "it's $(odd) é.txt", "moved"], listed
    assert sandbox.files.get_info(odd).owner == sandbox.commands.run("echo -n $USER").stdout
    with urllib.request.urlopen(sandbox.download_url(odd, use_signature_expiration=LONG)) as signed:
        assert signed.read() == b"text"
    assert not sandbox.files.exists("/etc/passwd/below")
    assert "directory" in str(failure_of(Exception, lambda: sandbox.files.write("new/", "x")))
    sandbox.files.remove("dir/deep")
    failure_of(NotFoundException, lambda: sandbox.files.read("dir/deep/b"))


def lifecycle(sandbox):
    def listed(state):
        pages = Sandbox.list(SandboxQuery(metadata={"job": "a=b & c"}, state=[state]), limit=1)
        found = []
        while pages.has_next:
            found += [info.sandbox_id for info in pages.next_items()]
        return found

    keeper = sandbox.commands.run("sleep 3600", background=True, timeout=LONG)
    keeper.disconnect()
    assert sandbox.get_metrics()[-1].mem_total == 512 << 20
    sandbox.pause()
    assert not sandbox.is_running() and listed(SandboxState.PAUSED) == [sandbox.sandbox_id]
    sandbox = Sandbox.connect(sandbox.sandbox_id, timeout=LONG)

    snapshot = sandbox.create_snapshot()
    others = sandbox.fork(timeout=LONG) if hasattr(sandbox, "fork") else []
    assert sandbox.kill() and not sandbox.is_running()
    others.append(Sandbox.create(snapshot.snapshot_id, timeout=LONG, metadata={"job": "a=b & c"}))
    assert listed(SandboxState.RUNNING) == [other.sandbox_id for other in reversed(others)]
    for other in others:
        assert other.commands.kill(keeper.pid) and other.kill()
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)


async def resumes_on_use_and_streams_changes():
    sandbox = await AsyncSandbox.create(timeout=LONG, lifecycle={"on_timeout": "pause", "auto_resume": True})
    await sandbox.set_timeout(0)
    while (await sandbox.get_info()).state != SandboxState.PAUSED:
        await asyncio.sleep(0.1)
    events = asyncio.Queue()
    watch = await sandbox.files.watch_dir("/tmp", on_event=events.put_nowait, timeout=LONG)
    await sandbox.commands.run("touch /tmp/new")
    assert (await events.get()).name == "new"
    await watch.stop()
    await sandbox.kill()


first = Sandbox.create(timeout=LONG, envs={"GREETING": "hello"}, metadata={"job": "a=b & c"})
for part in (commands, terminals, files, lifecycle):
    part(first)
asyncio.run(resumes_on_use_and_streams_changes())
print("all is well")
