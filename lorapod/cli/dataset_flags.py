"""The params that a command line's datasets stand for, with the flags that may be given once for each dataset."""

from typing import Any

from lorapod.cli.flags import RequestFlags
from lorapod.core.advice import FLAG_BY_PARAM
from lorapod.core.errors import JobError
from lorapod.core.settings import absolute_path
from lorapod.core.typed_values import has_curly_quotes
from lorapod.core.urls import is_link, label
from lorapod.core.validation import as_list

_WORDS = ("trigger_word", "default_caption")  # one value may hold for all datasets
_PARTNERS = ("control_path", "mask_path")  # each belongs to one dataset
DATASET_FLAGS = ("dataset_path", "reg", "reg_caption", *_WORDS, *_PARTNERS)


def dataset_params(flags: RequestFlags, arguments: list[str], request: dict[str, Any]) -> dict[str, Any]:
    """Return the params to lay over the request file's `request`. `arguments` are the DATASET arguments.

    The first dataset is described by the plain params, such as `dataset_path`, and the others go into `datasets`.
    """
    sources = [*arguments, *(flags.dataset_path or [])]
    _refuse_repeated([*sources, *(flags.reg or [])])
    _refuse_quoted(flags.trigger_word or [])
    subjects: list[dict[str, Any]] = [{"path": source} for source in sources] or [{}]
    for param in (*_WORDS, *_PARTNERS):
        values = getattr(flags, param) or []
        if param == "control_path" and values and len(subjects) == 1:
            subjects[0][param] = values
        elif len(set(values)) == 1 and (param in _WORDS or len(subjects) == 1):
            subjects[0][param] = values[0]
        elif values:
            _give_each(subjects, param, FLAG_BY_PARAM[param], values)
            if arguments and flags.dataset_path:
                raise _invalid(
                    f"It is unclear which dataset each {FLAG_BY_PARAM[param]} is for. Give all datasets as arguments, "
                    "or all with --dataset."
                )

    params, *others = subjects
    if sources:
        params |= {"dataset_path": params.pop("path"), "dataset_files": None}
    regularisation = _regularisation(flags)
    in_file = _entries_in_file(request)
    if regularisation or others or (sources and in_file):
        # Flags override the file: datasets replace its subjects, and --reg replaces its regularisation sets.
        kept = [entry for entry in in_file if not (regularisation if _is_reg(entry) else sources)]
        params["datasets"] = [*others, *kept, *regularisation] or None
    return params


def _regularisation(flags: RequestFlags) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = [{"path": source, "is_reg": True} for source in flags.reg or []]
    captions = flags.reg_caption or []
    if captions and not entries:
        raise _invalid("--reg-caption is the caption of --reg's images. Give them with --reg, or remove the flag.")
    if captions:
        _give_each(entries, "default_caption", "--reg-caption", captions if captions[1:] else captions * len(entries))
    return entries


def _give_each(entries: list[dict[str, Any]], key: str, flag: str, values: list[str]) -> None:
    if len(values) != len(entries):
        times = "once" if len(values) == 1 else f"{len(values)} times"
        if len(entries) == 1:
            raise _invalid(f"{flag} is given {times}, but there is one dataset for it. Keep only one.")
        raise _invalid(
            f"{flag} is given {times}, for {len(entries)} datasets. Give it once for each, in their order, or list "
            "the datasets under params.datasets in a request file."
        )
    for entry, value in zip(entries, values, strict=True):
        entry[key] = value


def _entries_in_file(request: dict[str, Any]) -> list[Any]:
    params = request.get("params")
    return list(as_list(params.get("datasets") or [])) if isinstance(params, dict) else []


def _is_reg(entry: Any) -> bool:
    return isinstance(entry, dict) and bool(entry.get("is_reg"))


def _refuse_repeated(sources: list[str]) -> None:
    places = [source if is_link(source) else absolute_path(source) for source in sources]
    for index, source in enumerate(sources):
        if places[index] in places[:index]:
            raise _invalid(f"The dataset {label(source)} is given twice. Remove one.")


def _refuse_quoted(words: list[str]) -> None:
    """Raise for quotes that the shell has left in: curly ones from a web page, or single ones in Windows' cmd."""
    for word in words:
        if has_curly_quotes(word) or (word[1:] and word[0] == word[-1] == "'"):
            raise _invalid(f"--trigger-word {word} has quotes that would be trained as part of it. Remove them.")


def _invalid(message: str) -> JobError:
    return JobError("invalid_request", message)
