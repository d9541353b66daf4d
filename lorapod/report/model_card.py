"""The model card: a README.md as the Hugging Face Hub reads it."""

import hashlib
import math
import re

import yaml

from lorapod.models.licences import terms_of
from lorapod.report.adapter_facts import description, pipeline_loads
from lorapod.report.rendering import render
from lorapod.report.snippets import comfy_snippet, diffusers_snippet
from lorapod.report.summary import TrainingSummary

CARD = "README.md"
_MAX_PICTURES = 12
_TASKS = {"image": "text-to-image", "video": "text-to-video", "edit": "image-to-image"}
# Cards in users' stores end in this exact line. With other words, they would all count as edited.
_CHECKSUM_LINE = b"\n<!-- Written by lorapod, which replaces this file until it is edited. %s -->\n"


class _Quoted(str):
    """A string that is always quoted. PyYAML would leave `1e3` bare, which YAML 1.2 reads as a number."""


class _CardDumper(yaml.SafeDumper):
    pass


_CardDumper.add_representer(_Quoted, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"'))


def model_card(trained: TrainingSummary, repo: str | None = None) -> bytes:
    """Write the model card for a Hub repo, or for the job's folder if `repo` is None."""
    model = trained.model
    gallery = trained.gallery[:_MAX_PICTURES]
    task = "image-to-video" if model.starts_from_picture else _TASKS[_kind_of(trained)]
    # For this library the Hub shows a snippet of its own, which calls `load_lora_weights`.
    library = "diffusers" if pipeline_loads(trained) else None
    tags = ["lora", library, model.family, task, "template:diffusion-lora", "lorapod"]
    if trained.process.network.is_lokr:
        tags.append("lokr")
    data = {
        "base_model": trained.base_repo,
        "base_model_relation": "adapter",
        **model.hub_licence,
        "library_name": library,
        "pipeline_tag": task,
        "tags": [tag for tag in tags if tag],
        "instance_prompt": _Quoted(trained.trigger),
        "widget": [
            {"text": _Quoted(trained.text(preview.prompt) or "-"), "output": {"url": preview.file}}
            for preview in gallery
        ],
    }
    given = {key: value for key, value in data.items() if value}
    text = render(
        "card.md",
        front_matter=yaml.dump(given, Dumper=_CardDumper, sort_keys=False, allow_unicode=True, width=math.inf),
        trained=trained,
        gallery=gallery,
        terms=terms_of(model).summary,
        adapter=description(trained.process.network),
        diffusers=diffusers_snippet(trained, repo),
        comfy=comfy_snippet(trained),
        code=_markdown_code,
        plain=_markdown_text,
    )
    return _with_checksum(text.encode())


def may_replace(card: bytes | None) -> bool:
    """Return whether a card may be replaced: there is none, or nobody has edited it since `model_card` made it."""
    if card is None:
        return True
    checksum_length = len(_with_checksum(b""))
    return card == _with_checksum(card[:-checksum_length])


def _kind_of(trained: TrainingSummary) -> str:
    """Return what the LoRA has learned. For a model that both generates and edits, its dataset decides."""
    has_pairs = trained.has_pairs or any(dataset.control_folders for dataset in trained.process.datasets)
    return "edit" if has_pairs and "edit" in trained.model.kinds else trained.model.kind


def _with_checksum(text: bytes) -> bytes:
    """Append a comment that holds the text's hash."""
    return text + _CHECKSUM_LINE % hashlib.sha256(text).hexdigest()[:16].encode()


def _markdown_code(text: str) -> str:
    """Make a code span, with more backticks than the text has in a row."""
    text = " ".join(text.split())
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    if len(ticks) > 1:
        return f"{ticks} {text} {ticks}"
    return f"`{text}`"


def _markdown_text(text: str) -> str:
    """Escape Markdown's special characters. An underscore inside a word is not one of them."""
    return re.sub(r"[!#$&*<>\[\\\]`|~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
