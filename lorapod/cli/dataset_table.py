"""How `inspect` prints a dataset's report."""

from collections.abc import Callable
from typing import Any

from lorapod.cli.terminal import Terminal
from lorapod.core.notices import NoticeKind, without_kind

_MAX_ROWS = 50
_MAX_CAPTION_LENGTH = 70
_Entry = dict[str, Any]


def print_dataset(terminal: Terminal, dataset: dict[str, Any]) -> None:
    items = _shown_items(dataset["items"])
    columns = _columns(items)
    terminal.answer_table(list(columns), [[cell(item) for cell in columns.values()] for item in items])
    count = f"{dataset['count']:,}"
    if dataset["count"] > len(items):
        count += f" ({len(items)} are shown, and --json lists more)"
    terminal.answer_rows({"Items": count, "Training sizes": ", ".join(map(_bucket, dataset["buckets"]))})

    for skipped in dataset["skipped"][:_MAX_ROWS]:
        terminal.answer(f"Skipped {skipped['file']}: {skipped['reason']}.")
    warnings = dataset["warnings"]
    if len(dataset["skipped"]) <= _MAX_ROWS:  # every skipped file has just been named
        warnings = without_kind(warnings, NoticeKind.LEFT_OUT_FILES)
    terminal.warn(*warnings)


def _shown_items(items: list[_Entry]) -> list[_Entry]:
    """Choose the table's rows. Each dataset gets a share of them, so that no concept is hidden behind another."""
    by_dataset: dict[int, list[_Entry]] = {}
    for item in items:
        by_dataset.setdefault(item["dataset"], []).append(item)
    if len(items) <= _MAX_ROWS:
        return items
    share = max(1, _MAX_ROWS // len(by_dataset))
    return [item for group in by_dataset.values() for item in group[:share]]


def _columns(items: list[_Entry]) -> dict[str, Callable[[_Entry], str]]:
    """Return the columns that have something to say about these items, each with the function that makes its cells."""
    has_several_datasets = len({item["dataset"] for item in items}) > 1
    optional: dict[str, Callable[[_Entry], str]] = {
        "Part": lambda item: "{:.1f}-{:.1f} s".format(*item["seconds"]) if item["seconds"] else "",
        "Before": lambda item: ", ".join(item["control_files"]),
        "Mask": lambda item: item["mask"] or "",
        "Repeats": lambda item: str(item["repeats"]) if item["repeats"] > 1 else "",
        "Concept": _concept if has_several_datasets else lambda _: "",
    }
    used = {heading: cell for heading, cell in optional.items() if any(map(cell, items))}
    return {"File": lambda item: item["file"], "Size": _size, **used, "Caption": _caption}


def _size(item: _Entry) -> str:
    size = f"{item['width']}x{item['height']}"
    if item["kind"] == "video":
        size += f", {item['frames']} frames"
    return size


def _concept(item: _Entry) -> str:
    return "(regularisation)" if item["is_reg"] else item["trigger_word"] or f"dataset {item['dataset'] + 1}"


def _caption(item: _Entry) -> str:
    caption = " ".join(item["caption"].split())
    if len(caption) > _MAX_CAPTION_LENGTH:
        return caption[: _MAX_CAPTION_LENGTH - 3] + "..."
    return caption


def _bucket(bucket: _Entry) -> str:
    frames = f", {bucket['frames']} frames" if bucket["frames"] > 1 else ""
    return f"{bucket['width']}x{bucket['height']}{frames} ({bucket['count']})"
