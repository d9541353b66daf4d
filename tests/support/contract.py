"""Checking requests and replies against the published JSON Schema, with a validator that lorapod does not use."""

import functools
import json

import jsonschema

from lorapod.formats.contract.actions import action_of
from lorapod.formats.contract.json_schema import json_schema


@functools.cache
def published():
    return json.loads(json.dumps(json_schema()))


@functools.cache
def validator(action, part):
    schema = published()["properties"][action]["properties"][part]
    return jsonschema.Draft202012Validator(schema | {"$defs": published()["$defs"]})


def conforming(request, result, updates=()):
    """Return a worker's result as strict JSON, after checking it and the progress before it against the schema."""
    action = action_of(request)
    result = json.loads(json.dumps(result, allow_nan=False, ensure_ascii=False).encode())
    validator(action, "result" if result["status"] == "success" else "failure").validate(result)
    for update in {update["phase"]: update for update in updates}.values():
        validator(action, "progress").validate(json.loads(json.dumps(update)))
    fractions = [update["fraction"] for update in updates]
    assert fractions == sorted(fractions)
    return result
