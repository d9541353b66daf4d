"""What a job learns from, as named values: two jobs may share checkpoints only if theirs are equal.

It comes in three parts, in the order in which a job comes to know them. Links, paths, `steps`, saving,
previews and the way in which the job is fitted to a card are not in it.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lorapod.config.checks import has_stock_weights
from lorapod.config.schema import ModelConfig, ProcessConfig
from lorapod.core.errors import JobError, listed
from lorapod.core.files import sha256
from lorapod.core.redact import Redactor, map_leaves
from lorapod.core.threads import THREADS
from lorapod.core.validation import shown
from lorapod.data.items import Item, ScannedDataset
from lorapod.formats.checkpoint import Fingerprint
from lorapod.models import Model
from lorapod.weights.digest import weights_digest
from lorapod.weights.resolve import ADAPTER

DEFAULT_SEED = 42
STOCK = "stock"
# Keys that cannot change what is learned, or whose effect is in the digest of the pixels or the captions.
_LEFT_OUT = {
    "train": {"steps", "dtype", "gradient_checkpointing", "cache_text_embeddings", "unload_text_encoder"}
    | {"skip_first_sample", "force_first_sample", "disable_sampling"},
    "network": {"linear", "rank", "linear_alpha", "alpha", "pretrained_lora_path"},
    "datasets": {"folder_path", "control_path", "control_path_1", "control_path_2", "control_path_3", "mask_path"}
    | {"manifest", "skip_bad_files", "caption_ext", "default_caption"},
}
_PARAM_NAMES = {"train.lr": "learning_rate", "train.batch_size": "batch_size"}
_DIGESTS = {
    "pixels": "The pictures, clips, controls or masks differ.",
    "captions": "The captions differ.",
    "weights": "The base weights differ.",
    "adapter": "The training adapter (assistant_lora_path) differs.",
    "other_keys": "The keys of train, network or datasets that only AI_TOOLKIT_DIR's trainer reads differ.",
    "pretrained_lora": "The LoRA to start from (pretrained_lora_path) differs.",
}


def seed_of(process: ProcessConfig) -> int:
    if process.training_seed is not None:
        return process.training_seed
    text = os.environ.get("SEED") or str(DEFAULT_SEED)
    if not (text.isdecimal() and int(text) < 2**32):
        raise JobError("invalid_request", f"SEED must be a whole number from 0 to 4294967295, not {text!r}.")
    return int(text)


def of_settings(model: Model, process: ProcessConfig, *, own_trainer: bool = True) -> Fingerprint:
    values: Fingerprint = {
        "the trainer": "lorapod" if own_trainer else "AI_TOOLKIT_DIR",
        "model": model.key,
        "seed": seed_of(process),
        "trigger_word": process.trigger_word,
        "lora_rank": process.network.lora_rank,
        "lora_alpha": process.network.lora_alpha,
        "the number of datasets": len(process.datasets),
        "validation.holdout": process.validation and (process.validation.holdout or "the default"),
        "train.unload_text_encoder": process.train.discards_captions,
    }
    sections = [("train", process.train), ("network", process.network), ("model_kwargs", process.model.model_kwargs)]
    for name, section in [*sections, *((f"datasets[{n}]", dataset) for n, dataset in enumerate(process.datasets))]:
        keys = type(section).model_fields.keys() - _LEFT_OUT.get(name.partition("[")[0], set())
        for key, value in section.model_dump(mode="json", include=keys).items():
            field = f"{name}.{key}"
            values[_PARAM_NAMES.get(field, field)] = map_leaves(value, _number) if key.endswith("_params") else value
    if not own_trainer:
        values["other_keys"] = digest([s.model_extra for s in (process.train, process.network, *process.datasets)])
    return Redactor().data(values)


def of_data(
    process: ProcessConfig, datasets: list[ScannedDataset], digests: Mapping[Path, str], pretrained: Iterable[Path]
) -> Fingerprint:
    """`digests` comes from `file_digests`. Items count in their order, which decides the batches."""

    def pixels(item: Item) -> list[object]:
        controls = [digests[control.path] for control in item.controls]
        return [digests[item.path], item.frames, controls, item.mask and digests[item.mask], item.repeats]

    captions = [[dataset.caption_of(item) for item in dataset.items] for dataset in datasets]
    return {
        "pixels": digest([[pixels(item) for item in dataset.items] for dataset in datasets]),
        "captions": digest(None if process.train.discards_captions else captions),
        "pretrained_lora": [sha256(path) for path in pretrained],
    }


def of_weights(model: Model, base: ModelConfig, paths: Mapping[str, Path]) -> Fingerprint:
    """The stock weights count by name, since their copies in bundles and mirrors differ in their dtype."""
    folders = [paths[name] for name in model.weight_components]
    return {
        "weights": STOCK if has_stock_weights(model, base) else weights_digest(folders),
        "adapter": weights_digest([paths[ADAPTER]]) if ADAPTER in paths else None,
    }


def weights_by_name(base: ModelConfig) -> str:
    return digest(
        base.model_dump(include={"name_or_path", "assistant_lora_path", "extras_name_or_path", "model_paths"})
    )


def file_digests(datasets: list[ScannedDataset]) -> dict[Path, str]:
    items = [item for dataset in datasets for item in dataset.items]
    paths = list({path for i in items for path in (i.path, i.mask, *(c.path for c in i.controls)) if path})
    with ThreadPoolExecutor(THREADS) as pool:
        return dict(zip(paths, pool.map(sha256, paths), strict=True))


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def differences(stored: Fingerprint, new: Fingerprint) -> list[str]:
    """As sentences. Only keys that both have count, so that a part can be compared with a whole."""
    return [
        _DIGESTS.get(key) or f"{key} was {shown(stored[key])} and is now {shown(value)}."
        for key, value in new.items()
        if key in stored and stored[key] != value
    ]


def require_same(stored: Fingerprint, new: Fingerprint, where: object) -> None:
    if found := differences(stored, new):
        raise JobError(
            "conflict",
            f"{where} belongs to another job of this name, and was left as it is. {listed(found)} Choose another "
            "name, or send that job unchanged to go on with it.",
        )


def _number(leaf: object) -> object:
    """Options may come as strings, such as "1e-4"."""
    with contextlib.suppress(ValueError):
        return float(leaf) if isinstance(leaf, str) and leaf[-1:].isdigit() else leaf
    return leaf
