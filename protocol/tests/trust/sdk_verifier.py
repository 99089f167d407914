"""Prints the official SDK's verdict on each signed request in the JSON argument."""

import json
import sys
import time
from typing import Any

from adcp.signing import (
    SignatureVerificationError,
    StaticJwksResolver,
    VerifierCapability,
    VerifyOptions,
    verify_request_signature,
)


def verdict(request: dict[str, Any]) -> str:
    options = VerifyOptions(
        now=time.time(),
        operation="buy_products",
        capability=VerifierCapability(
            covers_content_digest=request["digest"],
            required_for=frozenset({"buy_products"}),
        ),
        jwks_resolver=StaticJwksResolver({"keys": [request["jwk"]]}),
        signing_profile_version=request["version"],
    )
    try:
        verify_request_signature(
            method="POST",
            url=request["url"],
            headers=request["headers"],
            body=request["body"].encode(),
            options=options,
        )
    except SignatureVerificationError as error:
        return error.code
    return "accepted"


print(*map(verdict, json.loads(sys.argv[1])), sep="\n")
