"""Verifies recorded webhooks with the Standard Webhooks library. Takes the secret and a JSON file."""

import json
import sys
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import patch

from standardwebhooks import Webhook, WebhookVerificationError


def verify(secret: str, body: str, headers: dict[str, str], received_at: int) -> dict[str, object]:
    """As of its arrival, since the library refuses a message that is over five minutes old."""
    with patch("standardwebhooks.webhooks.datetime", wraps=datetime) as clock:
        clock.now.return_value = datetime.fromtimestamp(received_at, UTC)
        return Webhook(secret).verify(body, headers)


def main(secret: str, path: str) -> None:
    requests = json.loads(Path(path).read_text())
    assert requests
    for request in requests:
        body, headers, at = request["body"], request["headers"], request["at"]
        assert set(verify(secret, body, headers, at)) == {"type", "timestamp", "data"}
        try:
            verify(secret, body + " ", headers, at)
        except WebhookVerificationError:
            continue
        raise AssertionError("a changed body passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
