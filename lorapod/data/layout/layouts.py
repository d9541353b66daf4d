"""From one source to its subsets: a plain folder, kohya's folders, a dataset .toml, or a client's packed archive."""

import itertools
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from lorapod.core.advice import param_name
from lorapod.core.allowed_paths import OUTSIDE_ALLOWED_ROOTS, is_allowed
from lorapod.core.errors import JobError, join_problems
from lorapod.core.settings import absolute_path
from lorapod.core.urls import is_link
from lorapod.data import origin, pack_note
from lorapod.data.captions.caption_files import caption_suffixes
from lorapod.data.dataset_warnings import name_some
from lorapod.data.layout import dataset_toml
from lorapod.data.layout.subset import LAYOUT_KEYS, MOST_SUBSETS, DatasetSource, Subset
from lorapod.data.listing import Listing, list_folder
from lorapod.data.origin import SubsetOrigin
from lorapod.data.pairs import pair_folders
from lorapod.data.walk import caption_in, plain_name, repeats_of

_REG = re.compile(r"(?:reg|regs|regulari[sz]ation)(?:[ _-]?(?:images?|imgs?|data))?|class[ _-]images", re.IGNORECASE)
_REG_OF_KOHYA = re.compile(r"(?:regs?|regulari[sz]ation|class)(?:[ _-].*)?", re.IGNORECASE)  # above a numbered folder
_KOHYA_IMAGES = re.compile(r"imgs?|images?|train(?:[ _-](?:data|images))?", re.IGNORECASE)
_KOHYA_OUTPUT = re.compile(r"logs?|models?|outputs?|samples?", re.IGNORECASE)
_MAX_PACKED_LIST_BYTES = 2**23


def subsets_of(source: DatasetSource, unfetched: Mapping[str, str]) -> list[Subset]:
    """List a source's files, and divide them as its layout says. Raise JobError if it cannot be read at all.

    `unfetched` has the sources that could not be brought here, and why.
    """
    dataset = source.dataset
    if dataset.subset is None:
        return _all_subsets(source, unfetched)
    # This entry was written for one subset. Its is_reg and num_frames must not change how the source is divided.
    undivided = replace(
        source, dataset=dataset.model_copy(update={"is_reg": False}), given_keys={*source.given_keys} - {"num_frames"}
    )
    subsets = _all_subsets(undivided, unfetched)
    if dataset.subset >= len(subsets):
        raise JobError("dataset", f"{dataset.folder_path} has no subset {dataset.subset}. Remove the key subset.")
    subset = subsets[dataset.subset]
    is_reg = dataset.is_reg or subset.settings.is_reg
    return [replace(subset, settings=subset.settings.model_copy(update={"is_reg": is_reg}))]


def _all_subsets(source: DatasetSource, unfetched: Mapping[str, str]) -> list[Subset]:
    dataset = source.dataset
    problems: list[str] = []
    is_toml = dataset_toml.is_toml_file(dataset.folder_path)
    root = absolute_path(dataset.folder_path)
    exists = is_toml or _folder("dataset_path", dataset.folder_path, unfetched, problems)
    control_roots = [_folder("control_path", text, unfetched, problems) for text in dataset.control_folders]
    mask_root = _folder("mask_path", dataset.mask_path, unfetched, problems) if dataset.mask_path else None
    if not exists:
        raise JobError("dataset", join_problems(problems))
    if dataset.folder_path == dataset.mask_path:
        problems.append(
            f"{param_name('mask_path')} is the dataset itself. Give a separate folder of masks, or set alpha_mask."
        )
        mask_root = None
    whole = Subset(
        settings=dataset,
        root=root,
        listing=Listing(),
        control_roots=[path for path in control_roots if path],
        mask_root=mask_root,
        problems=problems,
    )
    if is_toml:
        return dataset_toml.subsets_of_file(source, whole)
    if os.path.lexists(root / origin.PACKED_NAME):
        return list(_packed_subsets(source, whole))

    listed = _listed(source, whole)
    if os.path.lexists(root / pack_note.NAME):  # The client has read the layout already.
        return [listed]
    return dataset_toml.subsets_in_folder(source, whole, listed.listing) or _folder_subsets(source, listed)


def _folder(param: str, text: str, unfetched: Mapping[str, str], problems: list[str]) -> Path | None:
    """Return the folder that a setting names, or add to `problems` why there is none."""
    field = param_name(param)
    folder = absolute_path(text)
    if text in unfetched:
        problems.append(unfetched[text])
    elif is_link(text):
        problems.append(f"{field} is a link, but run.py cannot download links. Give a folder instead.")
    elif not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        state = "is not a folder" if os.path.lexists(folder) else "does not exist"
        problems.append(f"{field} {folder} {state}. Give a folder or archive where the job runs, or a link.")
    else:
        return folder
    return None


def _listed(source: DatasetSource, subset: Subset) -> Subset:
    """Return the subset with its files, which leave out the folders of its controls and its masks."""
    if not subset.settings.control_folders:
        subset = _with_pair_folders(source, subset)
    listing = list_folder(source.settings, subset.root, caption_suffixes(subset.settings), subset.partner_roots)
    return replace(subset, listing=listing)


def _with_pair_folders(source: DatasetSource, subset: Subset) -> Subset:
    """Look for `target/` and the control folders beside it."""
    layout = pair_folders(subset.root)
    if layout is None:
        return subset
    target, controls = layout
    model = source.model
    problems = list(subset.problems)
    if not model.max_controls:
        problems.append(
            f"The dataset has {target.name}/ and {controls[0].name}/, but {model.key} takes no control images. "
            "Choose an edit model, or rename the folders."
        )
    elif len(controls) > model.max_controls:
        problems.append(
            f"The dataset has {len(controls)} control folders, but {model.key} takes at most {model.max_controls}."
        )
    for path in controls:
        if path.is_symlink() and not is_allowed(path, source.settings.allowed_roots):
            raise JobError("dataset", f"{path.name} {OUTSIDE_ALLOWED_ROOTS}. Replace the link with a copy.")
    prefix = f"{plain_name(target.relative_to(subset.root).as_posix())}/"
    return replace(subset, target_prefix=prefix, control_roots=controls, problems=problems)


def _packed_subsets(source: DatasetSource, whole: Subset) -> Iterator[Subset]:
    path = whole.root / origin.PACKED_NAME
    damaged = JobError("dataset", f"The dataset's file {path.name} is damaged. Send the original dataset again.")
    try:
        if path.is_symlink() or path.stat().st_size > _MAX_PACKED_LIST_BYTES:
            raise damaged
        origins = origin.ORIGINS.validate_json(path.read_bytes())
        keyed = [source.with_keys(each.keys) for each in origins if each.keys.keys() <= LAYOUT_KEYS]
    except (OSError, ValueError):
        raise damaged from None
    if not 0 < len(origins) == len(keyed) <= MOST_SUBSETS:
        raise damaged
    for number, (packed, (settings, keys)) in enumerate(zip(origins, keyed, strict=True)):
        root, masks = (whole.root / str(number) / key for key in ("folder_path", "mask_path"))
        if not root.is_dir() or any(folder.is_symlink() for folder in (root.parent, root, masks)):
            raise damaged
        subset = replace(
            whole,
            settings=settings,
            origin=packed.model_copy(update={"keys": keys}),
            root=root,
            mask_root=masks if masks.is_dir() else None,
        )
        yield _listed(source, subset.with_own_paths())


def _folder_subsets(source: DatasetSource, whole: Subset) -> list[Subset]:
    """Divide a folder without a .toml into its subject and its regularisation images, if it has any."""
    if whole.target_prefix:
        return [whole]
    root = whole.root
    listing = whole.listing
    _leave_out_kohyas_output(listing)
    folders = {posixpath.dirname(name) for name in listing.pictures}
    has_numbered_folders = any(repeats_of(folder) for folder in folders)
    repeats = repeats_of(root.name)
    keys: dict[str, object] = {}
    if repeats and repeats > 1 and len(source.process.datasets) > 1:  # Repeats only weigh one dataset against another.
        keys["num_repeats"] = repeats
    whole = replace(whole, pairs_by_name=True, origin=SubsetOrigin(subject=plain_name(caption_in(root.name))))

    reg_folders = sorted(set(filter(None, map(_reg_folder_in, folders))))
    reg_prefixes = tuple(reg_folders)
    has_subject = not all(f"{folder}/".startswith(reg_prefixes) for folder in folders)
    is_all_reg = (
        (repeats and _REG.fullmatch(root.parent.name))
        or (has_numbered_folders and _REG.fullmatch(root.name))
        or (not has_subject and any(repeats_of(posixpath.basename(folder)) for folder in folders))
    )
    if is_all_reg or source.dataset.is_reg:
        return [_with_keys(source, whole, keys | {"is_reg": True})]
    if not (reg_folders and has_subject):
        warnings = _unused_reg_warnings(source, root) if has_numbered_folders else []
        return [_with_keys(source, replace(whole, warnings=warnings), keys)]

    subject_listing, reg_listing = _divided(listing, reg_prefixes)
    subject = replace(whole, listing=subject_listing)
    reg = Subset(
        settings=whole.settings,
        root=root,
        listing=reg_listing,
        pairs_by_name=True,
        warnings=[f"The images in {name_some(reg_folders)} are for regularisation, and are not the subject."],
    )
    reg = _with_keys(source, reg, {"is_reg": True})
    return [_with_keys(source, subject, keys), reg.with_own_paths()]


def _divided(listing: Listing, reg_prefixes: tuple[str, ...]) -> tuple[Listing, Listing]:
    """Return the subject's files and those for regularisation. A table in a folder above both serves both."""
    subject = listing.only(lambda name: not name.startswith(reg_prefixes))
    reg = listing.only(lambda name: name.startswith(reg_prefixes))
    for name, path in subject.tables.items():
        folder = name.removesuffix(posixpath.basename(name))
        if any(prefix.startswith(folder) for prefix in reg_prefixes):
            reg.tables[name] = path
    subject.neighbours = set(reg.pictures)
    reg.neighbours = set(subject.pictures)
    return subject, reg


def _with_keys(source: DatasetSource, subset: Subset, keys: Mapping[str, object]) -> Subset:
    settings, applied = source.with_keys(keys)
    return replace(subset, settings=settings, origin=subset.origin.model_copy(update={"keys": applied}))


def _reg_folder_in(folder: str) -> str | None:
    """Return the start of a relative path up to its first folder of regularisation images, if it has one."""
    parts = folder.split("/")
    for depth, (part, inner) in enumerate(itertools.pairwise([*parts, ""]), 1):
        if _REG.fullmatch(part) or (repeats_of(inner) and _REG_OF_KOHYA.fullmatch(part)):
            return "/".join(parts[:depth]) + "/"
    return None


def _leave_out_kohyas_output(listing: Listing) -> None:
    """Leave out the files in `log/` and `model/` beside `img/10_name`. kohya writes its previews there."""
    projects = set()
    for folder in {posixpath.dirname(name) for name in listing.pictures}:
        images, numbered = posixpath.split(folder)
        if repeats_of(numbered) and _KOHYA_IMAGES.fullmatch(posixpath.basename(images)):
            projects.add(images.removesuffix(posixpath.basename(images)))
    for project in projects:
        for files in (listing.media, listing.captions, listing.tables):
            for name in list(files):
                folder, slash, _ = name.removeprefix(project).partition("/")
                if name.startswith(project) and slash and _KOHYA_OUTPUT.fullmatch(folder):
                    del files[name]
                    if name not in listing.unknown:
                        listing.skipped[name] = f"{project}{folder}/ holds the output of kohya's trainer"


def _unused_reg_warnings(source: DatasetSource, root: Path) -> list[str]:
    """Warn if the dataset is kohya's `img/`, and the `reg/` beside it is not part of the job."""
    reg = root.parent / "reg"
    is_used = any(dataset.is_reg or absolute_path(dataset.folder_path) == reg for dataset in source.process.datasets)
    if is_used or not (_KOHYA_IMAGES.fullmatch(root.name) and is_allowed(reg, source.settings.allowed_roots)):
        return []
    if not any(reg.glob("*/*")):
        return []
    return [
        f"reg/ beside {root.name}/ is not used. For regularisation, give the folder that holds both as the dataset."
    ]
