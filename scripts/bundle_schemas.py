"""Generates protocol/schemas/*.json.gz from the schemas in the official `adcp` package.

A bundle holds the constraints of every write tool of one AdCP release, and none of the prose.

    pip install adcp==9.3.0 && python scripts/bundle_schemas.py
"""

import gzip
import json
import posixpath
import re
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

SOURCE = Path(str(distribution("adcp").locate_file("adcp/_schemas")))
TARGET = Path(__file__).parent.parent / "protocol" / "schemas"
RELEASES = {"3.0": "3.0", "3.1": "3.1.15", "3.2": "3.2"}

ONE_SCHEMA = {"additionalProperties", "contains", "else", "if", "items", "not", "propertyNames", "then"}
SCHEMA_LIST = {"allOf", "anyOf", "oneOf"}
SCHEMA_MAP = {"dependencies", "patternProperties", "properties"}
PLAIN = {
    "const", "enum", "exclusiveMaximum", "exclusiveMinimum", "format", "maxItems", "maxLength",
    "maxProperties", "maximum", "minItems", "minLength", "minProperties", "minimum", "multipleOf",
    "pattern", "required", "type", "uniqueItems",
}  # fmt: skip
ABSOLUTE = re.compile(r"^(https://adcontextprotocol\.org)?/schemas/[^/]+/")


class Bundle:
    """The schemas reachable from some roots, each under a flat name."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.schemas: dict[str, Any] = {}

    def load(self, path: str) -> Any:
        return json.loads((self.folder / path).read_text())

    def add(self, path: str, pointer: str = "") -> str:
        name = re.sub(r"[^\w-]+", ".", path.removesuffix(".json") + pointer)
        if name not in self.schemas:
            self.schemas[name] = True
            schema = self.load(path)
            for step in pointer.split("/")[1:]:
                schema = schema[int(step) if isinstance(schema, list) else step]
            self.schemas[name] = self.constraints(schema, path)
        return name

    def reference(self, ref: str, base: str) -> Any:
        path, _, pointer = ref.partition("#")
        if ABSOLUTE.match(path):
            path = ABSOLUTE.sub("", path)
        elif path:
            path = posixpath.normpath(posixpath.join(posixpath.dirname(base), path))
        if path == "core/protocol-envelope.json":
            return True  # Envelope fields are set aside before a result is validated.
        return {"$ref": "#/definitions/" + self.add(path or base, pointer)}

    def constraints(self, schema: Any, base: str) -> Any:
        if not isinstance(schema, dict):
            return schema
        if "$ref" in schema:
            return self.reference(schema["$ref"], base)  # Draft 7 ignores its siblings.
        kept: dict[str, Any] = {}
        for keyword, value in schema.items():
            if keyword in PLAIN:
                kept[keyword] = value
            elif keyword in ONE_SCHEMA:
                kept[keyword] = self.constraints(value, base)
            elif keyword in SCHEMA_LIST:
                kept[keyword] = [self.constraints(item, base) for item in value]
            elif keyword in SCHEMA_MAP:
                kept[keyword] = {key: self.constraints(item, base) for key, item in value.items()}
        if kept.get("additionalProperties") is True:
            del kept["additionalProperties"]
        return kept

    def members(self, schema: Any) -> set[str]:
        """The top-level members that a schema declares."""
        if not isinstance(schema, dict):
            return set()
        if "$ref" in schema:
            return self.members(self.schemas[schema["$ref"].rpartition("/")[2]])
        arms = [arm for keyword in SCHEMA_LIST for arm in schema.get(keyword, [])]
        return set(schema.get("properties", {})).union(*map(self.members, arms))


def write(release: str, folder: Path) -> None:
    bundle = Bundle(folder)
    manifest = bundle.load("manifest.json")
    tools: dict[str, dict[str, object]] = {}
    for name, tool in manifest["tools"].items():
        if tool.get("mutating") and "idempotency_key" in bundle.load(tool["request_schema"]).get("required", []):
            request, response = bundle.add(tool["request_schema"]), bundle.add(tool["response_schema"])
            tools[name] = {
                "request": request,
                "response": response,
                "request_members": sorted(bundle.members(bundle.schemas[request])),
                "response_members": sorted(bundle.members(bundle.schemas[response])),
            }
            if "x-governed-commitment" in bundle.load(tool["request_schema"]):
                tools[name]["governed"] = True
    errors = {code: entry["recovery"] for code, entry in manifest["error_codes"].items()}
    for part, content in (("manifest", {"tools": tools, "errors": errors}), ("schemas", bundle.schemas)):
        text = json.dumps(content, sort_keys=True, separators=(",", ":"))
        (TARGET / f"{release}-{part}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
    print(f"AdCP {manifest['adcp_version']}: {len(tools)} tools, {len(bundle.schemas)} schemas")


if __name__ == "__main__":
    for release, folder in RELEASES.items():
        write(release, SOURCE / folder)
