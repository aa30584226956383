"""Runs agent.py on a throwaway Torpor fleet. Its sandbox sleeps and wakes, and its refund waits for a person.

    examples/e2b/make-base.sh base.tar
    pip install -r examples/e2b/requirements.txt
    python examples/e2b/refund.py base.tar

With --approve, the refund is approved without asking.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import ClassVar

KEY = "sk-example-payments"
CONFIG = """
[e2b]
listen = 0
credentials = ["payments"]

[idle]
auto_sleep_after = "3s"

[network]
hosts = {{ "pay.test" = "127.0.0.1" }}

[egress]
default = ["pay.test:{port}"]

[credentials.payments]
file = "payments.key"
inject = {{ host = "pay.test", header = "Authorization", value = "Bearer {{}}" }}
"""
POLICY = """
[[request]]
host = "pay.test"
method = "POST"
path = "/v1/refunds*"
risk = "high"
reason = "moves money"
"""


class Payments(BaseHTTPRequestHandler):
    """Stands in for a payment provider, and keeps the Authorization header of each refund."""

    refunds: ClassVar[list[str]] = []

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.refunds.append(self.headers["Authorization"])
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"refunded\n")

    def log_message(self, *_: object) -> None:
        pass


def torpor(*arguments: str) -> dict | list:
    return json.loads(subprocess.check_output(["torpor", "--json", *arguments]))


def wait_for(agent: subprocess.Popen, find: Callable[[], list]) -> dict:
    while not (found := find()):
        if agent.poll() is not None:
            sys.exit("The agent ended too early.")
        time.sleep(0.5)
    return found[0]


def run_agent(payments: str) -> subprocess.Popen:
    """These three variables are all that the agent is told."""
    key = torpor("token", "create", "support", "--role", "runner")["token"]
    url = "http://" + torpor("status")["addresses"]["e2b"]["address"]
    environment = {"E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_API_KEY": key}
    command = [sys.executable, str(Path(__file__).with_name("agent.py")), payments]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def converse(agent: subprocess.Popen, approves_unasked: bool) -> None:
    print("Agent:", agent.stdout.readline().strip())
    vm = wait_for(agent, lambda: [vm for vm in torpor("ls") if vm["state"] == "hibernated"])
    print(f"While the customer thinks, {vm['name']} has fallen asleep.")

    print("Customer: Yes.")
    agent.stdin.write("yes\n")
    agent.stdin.flush()
    action = wait_for(agent, lambda: torpor("actions", "--state", "pending"))
    wake = torpor("show", vm["id"])["last_wake"]
    print(f"It woke in {wake['latency_ms']:.0f} ms, and {action['command']} is held. {len(Payments.refunds)} sent so far.")
    subprocess.run(["torpor", "approve", action["id"], *(["--yes"] if approves_unasked else [])], check=True)

    print("Agent:", agent.communicate()[0].strip())
    if agent.returncode != 0 or Payments.refunds != [f"Bearer {KEY}"]:
        sys.exit("The refund was not sent exactly once.")
    print("The payment server got 1 refund, with the real key.")


def main(rootfs: str, approves_unasked: bool) -> None:
    payments = HTTPServer(("127.0.0.1", 0), Payments)
    threading.Thread(target=payments.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory() as home:
        for name in ("TORPOR_SOCKET", "TORPOR_TOKEN", "TORPOR_CONTEXT"):
            os.environ.pop(name, None)
        os.environ["TORPOR_HOME"] = home
        Path(home, "config.toml").write_text(CONFIG.format(port=payments.server_port))
        Path(home, "policy.toml").write_text(POLICY)
        Path(home, "payments.key").write_text(KEY)
        torpor("image", "import", "base", os.path.abspath(rootfs))
        try:
            with run_agent(f"http://pay.test:{payments.server_port}") as agent:
                try:
                    converse(agent, approves_unasked)
                finally:
                    agent.kill()
        finally:
            torpor("stop")


if len(sys.argv) < 2:
    sys.exit(__doc__)
main(sys.argv[1], "--approve" in sys.argv[2:])
