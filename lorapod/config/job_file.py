"""Reading job files in YAML or JSON, and writing them with strings escaped so that they read back unchanged."""

import contextlib
import itertools
import json
import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from yaml.reader import Reader, ReaderError

from lorapod.config.json_text import parse_json
from lorapod.config.schema import JobFile, ProcessConfig
from lorapod.config.supported_models import require_supported_job
from lorapod.core import validation
from lorapod.core.advice import key_or_label
from lorapod.core.errors import JobError
from lorapod.core.typed_values import Unquoted, repeated_key_error, with_types

SUFFIXES = (".yaml", ".yml", ".json", ".jsonc")
_VARIABLE = re.compile(r"\$\{([^}]{1,200})\}")
_MAX_ALIASED_VALUES = 100_000  # values that aliases may add; a long text counts as several
_MAX_NUMBER_LENGTH = 100
_TAG = "tag:yaml.org,2002:"
_UNQUOTED = "!unquoted"
# Common mistakes that a parser's own message does not name: a pattern -> what finishes "Line 3 has ...".
_PASTING_MISTAKES = {
    r"\A```": "a Markdown code fence, which must be removed",
    r"(^ *|:)\xa0": "a no-break space, which must be replaced with a normal space",
    r'"[A-Za-z]:\\[^\\]': "a Windows path in double quotes, where each \\ must be written as / or as \\\\",
    r'"\.{1,2}\\[^\\]': "a Windows path in double quotes, where each \\ must be written as /",
    r"(^|[:,{\[-])[ \t]*[\u201c\u201d\u201e]": 'curly quotes, which must be replaced with plain ones (")',
}
_YAML_MISTAKES = _PASTING_MISTAKES | {
    r"^ *\t": "a tab in its indentation, where YAML allows only spaces",
    r"(^ *-|^[ -]*\w+:) +\[(trigger|name)\] *[^\s#]": "text that starts with a bracket, which must be put in quotes",
}
_JSON_MISTAKES = _PASTING_MISTAKES | {r",\s*[]}]": "a comma after the last item, which JSON does not allow"}
_PLAIN_TEXT = re.compile(r"[A-Za-z_/][A-Za-z0-9_./-]*")


class _Loader(yaml.SafeLoader):
    """A loader that gives only what JSON can hold, and leaves the type of an unquoted value to `with_types`."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._sizes: dict[yaml.Node, int] = {}
        self._repeated = 0
        self._text = text

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0] and value != "<<":
            return _UNQUOTED
        return super().resolve(kind, value, implicit)

    def compose_mapping_node(self, anchor: Any) -> Any:
        """Refuse a key that is given twice. What `<<` merges is not in the node yet, so it may be overridden."""
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                if key.value in lines:
                    raise repeated_key_error(key.value, lines[key.value], key.start_mark.line + 1)
                lines[key.value] = key.start_mark.line + 1
        return node

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Count what aliases expand to before anything is built, as `<<` copies what it merges."""
        alias = self.peek_event() if self.check_event(yaml.AliasEvent) else None
        node: Any = super().compose_node(parent, index)
        if alias:
            self._repeated += self._sizes.get(node, _MAX_ALIASED_VALUES + 1)  # one that holds itself has no size yet
            if self._repeated > _MAX_ALIASED_VALUES:
                raise _yaml_error("its aliases make the file too large", alias.start_mark)
        elif isinstance(node, yaml.ScalarNode):
            self._sizes[node] = 1 + len(node.value) // 100
        else:
            children = itertools.chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
            self._sizes[node] = 1 + sum(self._sizes[child] for child in children)
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        end = node.end_mark.index
        if node.tag == _UNQUOTED:
            value = Unquoted(self.construct_scalar(node))
            value.comment = self._text[end : end + 3]
            return value
        if isinstance(node, yaml.SequenceNode) and self._text.startswith("[trigger]", node.start_mark.index):
            return "[trigger]"
        kind = node.tag.removeprefix(_TAG)
        if kind in ("binary", "set", "omap", "pairs"):
            raise _yaml_error(f"!!{kind} is not supported", node.start_mark)
        if kind == "timestamp" or (kind in ("int", "float") and len(node.value) > _MAX_NUMBER_LENGTH):
            return self.construct_scalar(node)
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError):
            raise _yaml_error(f"the value is not a valid {kind}", node.start_mark) from None


def _yaml_error(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Dumper(yaml.SafeDumper):
    """A dumper that double-quotes all but the plainest strings, since only that style has escapes."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar(f"{_TAG}str", text, None if _PLAIN_TEXT.fullmatch(text) else '"')

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_text)


def parse_yaml(text: str, key: str = "") -> Any:
    """Parse a document, or the value of `key`. Bad syntax is a YAMLError, and an unclear value a JobError."""
    try:
        return with_types(yaml.load(text, _Loader), key, key)
    except RecursionError:
        raise yaml.YAMLError("it is too deeply nested") from None
    except (ValueError, OverflowError):
        raise yaml.YAMLError("an escape or a directive has too large a number") from None


def dump_job(name: str, process: Mapping[str, Any], meta: Mapping[str, Any]) -> str:
    """Write a job file. Trainers replace ${VAR} and [name] in its raw text, so both are written as YAML escapes."""
    document = {"job": "extension", "config": {"name": name, "process": [process]}, "meta": meta}
    text = yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)
    return text.replace("$", r"\x24").replace("[name]", r"\x5Bname]")


def parse_process(data: Any, prefix: str = "") -> ProcessConfig:
    try:
        return ProcessConfig.model_validate(data)
    except ValidationError as error:
        raise validation.invalid_request_error(
            error, lambda field: key_or_label(prefix + field) or "The process"
        ) from None


def read_text(path: Path) -> str:
    """Read a job or request file in one of YAML's encodings: UTF-8, or UTF-16 with a byte-order mark.

    No other encoding is guessed, and the text is not normalised, as the paths in it must stay exactly as they are.
    """
    try:
        data = path.read_bytes()
        text = data.decode(str(Reader(data).encoding))
    except (ReaderError, ValueError):
        raise _file_error(path, "is not UTF-8 text: save it as UTF-8") from None
    except OSError as error:
        raise _file_error(path, f"cannot be read ({error.strerror}): check the path") from None
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def load_job(path: Path, name: str | None = None) -> JobFile:
    """Read a job file, with its ${VAR} and [name] replaced. `name` overrides the file's own."""
    raw_text = read_text(path)
    _require_supported_model(path, raw_text)
    text = _VARIABLE.sub(_variable_value, raw_text)
    name = name or _parse_job(path, text)["config"].get("name") or ""
    if not (isinstance(name, str) and _is_file_name(name)):
        raise _file_error(
            path, f"needs a config.name that can be a file name, such as my_lora, not {validation.format_value(name)}"
        )
    document = _parse_job(path, text.replace("[name]", name))
    processes = document["config"].get("process")
    meta = document.get("meta") or {}
    if document.get("job") != "extension":
        raise _file_error(
            path, f"has job {validation.format_value(document.get('job'))}: only 'job: extension' is supported"
        )
    if not isinstance(processes, list) or not processes:
        raise _file_error(path, "needs config.process, a list with one training process in it")
    if not isinstance(meta, dict):
        raise _file_error(path, "has a meta that is not a mapping: write meta as keys and values")
    name = unicodedata.normalize("NFC", name)  # An accent may be typed in two ways, and both name the same job.
    return JobFile(name=name, processes=[parse_process(process) for process in processes], meta=meta)


def _is_file_name(name: str) -> bool:
    """Tell whether a name is safe for a file. Accents and many scripts' vowels are marks, which \\w leaves out."""
    composed = unicodedata.normalize("NFC", name)
    rest = "".join("_" if unicodedata.category(character)[0] == "M" else character for character in composed[1:])
    return re.fullmatch(r"\w[\w .()+-]{0,127}", composed[:1] + rest) is not None


def _require_supported_model(path: Path, raw_text: str) -> None:
    """Raise if the file is for an unsupported model, even if it has other mistakes or unset variables."""
    text = _VARIABLE.sub(lambda match: os.environ.get(match[1], ""), raw_text)
    is_complete = all(name in os.environ for name in _VARIABLE.findall(raw_text))  # else the arch may be unset
    document = None
    with contextlib.suppress(JobError):
        document = parse_document(path, text)
    require_supported_job(document, needs_arch=is_complete)


def _variable_value(match: re.Match[str]) -> str:
    if match[1] not in os.environ:
        raise JobError(
            "invalid_request",
            f"The job file uses {match[0]}, which is not set. Set that variable, or remove it from the file.",
        )
    return os.environ[match[1]]


def _parse_job(path: Path, text: str) -> dict[str, Any]:
    document = parse_document(path, text)
    if not isinstance(document, dict) or not isinstance(document.get("config"), dict):
        raise _file_error(path, "is not a job file: it needs the keys job and config")
    return document


def parse_document(path: Path, text: str) -> Any:
    """Parse a file's text as JSON or as YAML, as its suffix says."""
    parse = parse_json if path.suffix.lower() in (".json", ".jsonc") else parse_yaml
    try:
        document = parse(text)
    except JobError as error:
        raise JobError(error.code, f"In {path}, {error}") from None
    except yaml.MarkedYAMLError as error:
        # Not str(error): it quotes the line, which may hold an expanded secret.
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        problem = f"is not valid YAML: fix line {line} ({str(error.problem)[:200]})"
        raise _file_error(path, problem + _syntax_hint(text, _YAML_MISTAKES)) from None
    except json.JSONDecodeError as error:
        problem = f"cannot be parsed as JSON: fix line {error.lineno}, column {error.colno} ({error.msg})"
        raise _file_error(path, problem + _syntax_hint(text, _JSON_MISTAKES)) from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise _file_error(path, f"cannot be parsed ({error})") from None
    if validation.is_oversized(document):
        raise _file_error(path, "is too large or too deeply nested: keep only what the job needs")
    validation.require_valid_unicode(document, lambda field: f"In {path}, {field or 'the text'}")
    return document


def _syntax_hint(text: str, mistakes: Mapping[str, str]) -> str:
    """Describe the first of `mistakes` that the text has, as a further sentence. Return "" if it has none."""
    for pattern, description in mistakes.items():
        match = re.search(pattern, text, re.MULTILINE)
        if match:
            line = text.count("\n", 0, match.start()) + 1
            return f". Line {line} has {description}"
    return ""


def _file_error(path: Path, problem: str) -> JobError:
    return JobError("invalid_request", f"{path} {problem}.")
