"""The JSON Schema of every action, generated from the types with which the worker checks requests and replies."""

from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

import lorapod
from lorapod.core.validation import as_list
from lorapod.formats.contract.actions import CONTRACT, DEFAULT_ACTION

_REPLY_PARTS = ("progress", "result", "failure")
_NULL = {"type": "null"}
_NUMBER_AS_TEXT = {"type": "string", "pattern": r"^\s*[-+]?[0-9_.]+([eE][-+]?[0-9]+)?\s*$"}
# pydantic keeps its own name for a bound that is added to a type which has validators.
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}


class _Generator(GenerateJsonSchema):
    """A generator that also describes the short forms which a request's validators accept."""

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        parsed = super().function_before_schema(schema)
        if schema["function"]["function"] is as_list:
            return self.get_union_of_schemas([parsed["items"], parsed])
        if parsed.get("type") in ("integer", "number"):
            return self.get_union_of_schemas([parsed, _NUMBER_AS_TEXT])
        if "$ref" in parsed:  # A prompt, a LoRA or a dataset may be given as its main text alone.
            return self.get_union_of_schemas([{"type": "string"}, parsed])
        if schema["schema"]["type"] == "model-fields":  # `NullIsUnset`
            for name, field in parsed["properties"].items():
                if name not in parsed.get("required", ()) and "null" not in field.get("type", ()):
                    parsed["properties"][name] = self._or_null(field)
            return parsed
        raise TypeError(f"The schema does not describe what {schema['function']['function']} accepts.")

    def _or_null(self, field: JsonSchemaValue) -> JsonSchemaValue:
        return field if _NULL in field.get("anyOf", ()) else self.get_union_of_schemas([field, _NULL])

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        """Leave the default out. Most are null, and tools copy a type whose reference has a default beside it."""
        return self.generate_inner(schema["schema"])

    def any_schema(self, schema: Any) -> JsonSchemaValue:
        """List the types, because tools take a field that has only a description for an object."""
        return {"type": ["object", "array", "string", "number", "boolean", "null"]}

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        return super().model_schema(schema) | {"additionalProperties": False}

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        """Use only the standard's own keywords, since strict validators refuse any other."""
        result = super().generate_inner(schema)
        for name in _BOUNDS.keys() & result.keys():
            result[_BOUNDS[name]] = result.pop(name)
        if "must_be" in result:
            result["description"] += f" It must be {result.pop('must_be')}."
        return result

    def tuple_schema(self, schema: Any) -> JsonSchemaValue:
        """Describe a tuple as a list, which every tool reads. All items of a tuple here have one type."""
        result = super().tuple_schema(schema)
        if "prefixItems" in result:
            result["items"] = result.pop("prefixItems")[0]
        return result

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # Tools would make a named type of each field.


def json_schema() -> dict[str, Any]:
    """Return one document, whose `properties` are the actions. Each has its request, progress, result and failure."""
    request_models = dict.fromkeys(model for action in CONTRACT.values() for model in action.requests)
    types = [*request_models, *(getattr(action, part) for action in CONTRACT.values() for part in _REPLY_PARTS)]
    schemas, document = TypeAdapter.json_schemas(
        [(each, "validation", TypeAdapter(each)) for each in dict.fromkeys(types) if each], schema_generator=_Generator
    )
    definitions = document["$defs"]
    requests = {model: definitions.pop(model.__name__) for model in request_models}

    def define(name: str, choices: list[JsonSchemaValue]) -> JsonSchemaValue:
        definitions[name] = {"title": name} | (choices[0] if len(choices) == 1 else {"anyOf": choices})
        return {"$ref": f"#/$defs/{name}"}

    actions = {}
    for name, action in CONTRACT.items():
        title = name.title().replace("_", "")
        choices = [_request_for(name, requests[model], action.needs) for model in action.requests]
        parts = {"request": define(f"{title}Request", choices)}
        for part in _REPLY_PARTS:
            if getattr(action, part):
                schema = schemas[getattr(action, part), "validation"]
                parts[part] = schema if "$ref" in schema else define(title + part.title(), schema["anyOf"])
        actions[name] = _closed_object(parts)
    return {
        "$schema": GenerateJsonSchema.schema_dialect,
        "title": "Actions",
        "description": f"What the actions of a worker of lorapod {lorapod.__version__} take and return.",
        **_closed_object(actions),
        "$defs": dict(sorted(definitions.items())),
    }


def _request_for(action: str, request: JsonSchemaValue, needs: tuple[str, ...]) -> JsonSchemaValue:
    """Narrow the schema of a request that serves several actions to one of them."""
    properties = request["properties"] | {"action": {"const": action}}
    required = request.get("required", [])
    if action == DEFAULT_ACTION:
        properties["action"] = {"anyOf": [properties["action"], _NULL]}
    else:
        required = ["action", *required]
    if needs:
        needed = {"type": "object", "properties": {name: {"type": "string"} for name in needs}, "required": list(needs)}
        properties["params"] = {"allOf": [properties["params"], needed]}
        required = [*required, "params"]
    return _closed_object(properties) | {"required": required}


def _closed_object(properties: dict[str, Any]) -> JsonSchemaValue:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
