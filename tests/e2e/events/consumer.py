"""Verifies and parses an HTTP sink's requests with the official packages, and prints types and subjects."""

import json
import sys
from urllib.parse import unquote

from cloudevents.core.bindings.http import HTTPMessage, from_http_event
from standardwebhooks import Webhook, WebhookVerificationError


def is_signed(secret: str, body: bytes, headers: dict[str, str]) -> bool:
    try:
        Webhook(secret).verify(body, headers)
    except WebhookVerificationError:
        return False
    return True


def consume(secrets: list[str], body: bytes, headers: dict[str, str]) -> tuple[str, str | None]:
    assert all(is_signed(secret, body, headers) for secret in secrets)
    assert not is_signed(secrets[0], body + b" ", headers)
    event = from_http_event(HTTPMessage(headers, body))
    assert event.get_id() == unquote(headers["webhook-id"])
    assert event.get_data() == json.loads(body)["data"]
    return event.get_type(), event.get_subject()


given = json.loads(sys.argv[1])
print(json.dumps([consume(given["secrets"], it["body"].encode(), it["headers"]) for it in given["requests"]]))
