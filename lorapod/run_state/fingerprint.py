"""A job's fingerprint, which lists what the job learns from. Jobs share checkpoints only if their fingerprints match.

It has three parts, in the order in which a job comes to know them. Links, paths, `steps`, saving,
previews and the way in which the job is fitted to a GPU are not in it.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import BaseModel

from lorapod.config.checks import has_stock_weights
from lorapod.config.schema import ModelConfig, ProcessConfig
from lorapod.config.supported_keys import LOKR_KEYS
from lorapod.core.errors import JobError, join_problems
from lorapod.core.files import sha256
from lorapod.core.redact import Redactor, map_leaves
from lorapod.core.threads import THREADS
from lorapod.core.validation import format_value
from lorapod.data.items import Item, ScannedDataset
from lorapod.data.pack_note import as_originals
from lorapod.formats.checkpoint import Fingerprint
from lorapod.models import Model
from lorapod.weights.digest import weights_digest
from lorapod.weights.resolve import ADAPTER

DEFAULT_SEED = 42
STOCK = "stock"
_ADAPTER_KIND_KEYS = {"type", *LOKR_KEYS}  # of `network`
_CAPTION_KEYS = {"trigger_word", "keep_tokens"}  # of a dataset; format 1 has them in `other_keys`
# Keys that cannot change what is learned, or whose effect is in the digest of the pixels or the captions.
_LEFT_OUT = {
    "train": {
        "steps",
        "dtype",
        "gradient_checkpointing",
        "cache_text_embeddings",
        "unload_text_encoder",
        "skip_first_sample",
        "force_first_sample",
        "disable_sampling",
    },
    "network": {"linear", "rank", "linear_alpha", "alpha", "pretrained_lora_path", *_ADAPTER_KIND_KEYS},
    "datasets": {
        "folder_path",
        "subset",
        "control_path",
        "control_path_1",
        "control_path_2",
        "control_path_3",
        "mask_path",
        "manifest",
        "skip_bad_files",
        "cut_videos",
        "max_clips_per_video",
        "caption_ext",
        "default_caption",
    },
}
_PARAM_NAMES = {"train.lr": "learning_rate", "train.batch_size": "batch_size"}
# What to say about a value that is a digest, and would mean nothing if it were shown.
_DIGEST_MESSAGES = {
    "pixels": "The pictures, clips, controls or masks differ.",
    "captions": "The captions differ.",
    "subsets": "The settings in a dataset's .toml, or its regularisation images, differ.",
    "weights": "The base weights differ.",
    "adapter": "The training adapter (assistant_lora_path) differs.",
    "other_keys": "A key of train, network or datasets that only AI_TOOLKIT_DIR's trainer reads has changed.",
    "pretrained_lora": "The LoRA to start from (from_lora or pretrained_lora_path) differs.",
}


def seed_of(process: ProcessConfig) -> int:
    if process.training_seed is not None:
        return process.training_seed
    text = os.environ.get("SEED") or str(DEFAULT_SEED)
    if not (text.isdecimal() and int(text) < 2**32):
        raise JobError("invalid_request", f"SEED must be a whole number from 0 to 4294967295, not {text!r}.")
    return int(text)


def of_settings(model: Model, process: ProcessConfig, *, uses_builtin_trainer: bool = True) -> Fingerprint:
    """Return the first part: the settings. The keys are stored, and are also shown to users.

    `process` must have the request's own datasets, and not one for each of their subsets.
    """
    network = process.network
    values: Fingerprint = {
        "the trainer": "lorapod" if uses_builtin_trainer else "AI_TOOLKIT_DIR",
        "model": model.key,
        "seed": seed_of(process),
        "trigger_word": process.trigger_word,
        "lora_rank": network.lora_rank,
        "lora_alpha": network.lora_alpha,
        "the number of datasets": len(process.datasets),
        "validation.holdout": process.validation and (process.validation.holdout or "the default"),
        "train.unload_text_encoder": process.train.discards_captions,
    }
    if network.is_lokr:  # a LoRA's fingerprint has none of these keys
        values["network_type"] = network.type
        values |= {f"network.{key}": getattr(network, key) for key in LOKR_KEYS}
    values |= _section_values("train", process.train, _LEFT_OUT["train"])
    values |= _section_values("network", network, _LEFT_OUT["network"])
    values |= _section_values("model_kwargs", process.model.model_kwargs, set())
    for index, dataset in enumerate(process.datasets):
        values |= _section_values(f"datasets[{index}]", dataset, _LEFT_OUT["datasets"])
    if not uses_builtin_trainer:
        network_keys = (network.model_extra or {}) | network.model_dump(include=_ADAPTER_KIND_KEYS, exclude_unset=True)
        dataset_keys = [
            (dataset.model_extra or {}) | dataset.model_dump(include=_CAPTION_KEYS, exclude_unset=True)
            for dataset in process.datasets
        ]
        values["other_keys"] = digest([process.train.model_extra, network_keys, *dataset_keys])
    return Redactor().data(values)


def without_network(settings: Fingerprint) -> Fingerprint:
    """Leave out of the first part the values that a starting LoRA decides, for a job that has not read it yet."""
    open_keys = {"lora_rank", "lora_alpha", "network_type", *(f"network.{key}" for key in LOKR_KEYS)}
    return {key: value for key, value in settings.items() if key not in open_keys}


def of_data(
    process: ProcessConfig, datasets: list[ScannedDataset], digests: Mapping[Path, str], pretrained: Iterable[Path]
) -> Fingerprint:
    """Return the second part: the datasets, and the LoRA to start from.

    `digests` comes from `file_digests`. The order of the items counts, as it decides the batches.
    """

    def pixels(item: Item) -> list[object]:
        controls = [digests[control.path] for control in item.controls]
        return [digests[item.path], item.original_frames, controls, item.mask and digests[item.mask], item.repeats]

    captions = [[dataset.caption_as_written(item) for item in dataset.items] for dataset in datasets]
    all_pixels: list[object] = [[pixels(item) for item in dataset.items] for dataset in datasets]
    # The first part has the request's datasets. What their layouts set is known only once they are read.
    subsets = [(dataset.source, _layout_keys(dataset)) for dataset in datasets]
    layout: Fingerprint = {}
    if any(keys for _, keys in subsets):
        layout["subsets"] = digest(subsets)
        all_pixels.append(layout["subsets"])  # A key is compared only if both jobs have it.
    return layout | {
        "pixels": digest(all_pixels),
        "captions": digest(None if process.train.discards_captions else captions),
        "pretrained_lora": [sha256(path) for path in pretrained],
    }


def _layout_keys(dataset: ScannedDataset) -> dict[str, object]:
    return {key: value for key, value in dataset.origin.keys.items() if key not in _LEFT_OUT["datasets"]}


def of_weights(model: Model, base: ModelConfig, paths: Mapping[str, Path]) -> Fingerprint:
    """Return the third part: the weights. Stock ones count by name, as their copies differ in their dtype."""
    folders = [paths[name] for name in model.weight_components]
    return {
        "weights": STOCK if has_stock_weights(model, base) else weights_digest(folders),
        "adapter": weights_digest([paths[ADAPTER]]) if ADAPTER in paths else None,
    }


def weights_by_name(base: ModelConfig) -> str:
    """Hash the settings that say where the weights come from."""
    names = base.model_dump(include={"name_or_path", "assistant_lora_path", "extras_name_or_path", "model_paths"})
    return digest(names | base.model_dump(include={"low_noise_name_or_path"}, exclude_none=True))


def file_digests(datasets: list[ScannedDataset]) -> dict[Path, str]:
    """Hash every picture, clip, control and mask. A client's copy without metadata counts as its original."""
    unique = set()
    for dataset in datasets:
        for item in dataset.items:
            unique.add(item.path)
            unique.update(control.path for control in item.controls)
            if item.mask:
                unique.add(item.mask)
    paths = list(unique)
    with ThreadPoolExecutor(THREADS) as pool:
        digests = dict(zip(paths, pool.map(sha256, paths), strict=True))
    return as_originals(digests, datasets)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def differences(stored: Fingerprint, new: Fingerprint) -> list[str]:
    """Describe each difference in a sentence. Only shared keys count, so that a part can be compared with a whole."""
    stored = _with_network_type(stored)
    return [
        _DIGEST_MESSAGES.get(key) or f"{key} was {format_value(stored[key])} and is now {format_value(value)}."
        for key, value in _with_network_type(new).items()
        if key in stored and stored[key] != value
    ]


def require_same(stored: Fingerprint, new: Fingerprint, where: object) -> None:
    """Raise a conflict if what is stored at `where` belongs to another job."""
    sentences = differences(stored, new)
    if _DIGEST_MESSAGES["pixels"] in sentences and stored.get("datasets[0].num_frames", 1) != 1:
        sentences.append("If that job trained only the start of each video, set the dataset's cut_videos to false.")
    if sentences:
        raise JobError(
            "conflict",
            f"{where} belongs to another job of this name, and was left as it is. {join_problems(sentences)} Choose "
            "another name, or send the original request again to resume that job.",
        )


def _with_network_type(values: Fingerprint) -> Fingerprint:
    """Name the kind of adapter in the settings of a LoRA. With AI_TOOLKIT_DIR, `other_keys` may stand for any kind."""
    if "lora_rank" in values and "other_keys" not in values:
        return {"network_type": "lora"} | values
    return values


def _section_values(name: str, section: BaseModel, left_out: set[str]) -> Fingerprint:
    keys = type(section).model_fields.keys() - left_out
    values: Fingerprint = {}
    for key, value in section.model_dump(mode="json", include=keys).items():
        field = f"{name}.{key}"
        if key.endswith("_params"):
            value = map_leaves(value, _as_number)
        values[_PARAM_NAMES.get(field, field)] = value
    return values


def _as_number(leaf: object) -> object:
    """Convert an option that came as a string, such as "1e-4"."""
    if isinstance(leaf, str) and leaf[-1:].isdigit():
        with contextlib.suppress(ValueError):
            return float(leaf)
    return leaf
