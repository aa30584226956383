"""Stands in for an agent: all that it remembers is in memory."""

import secrets
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count
from pathlib import Path

SESSION = secrets.token_hex(4)
VISITS = count(1)
TOKEN = Path("/run/torpor/credentials/token")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"visit {next(VISITS)}, session {SESSION}, token {TOKEN.read_text().strip()}\n".encode())


server = HTTPServer(("127.0.0.1", 8000), Handler)
while True:
    server.handle_request()
