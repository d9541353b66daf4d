"""A subset: the files of one source that train with the same settings. Most sources have just one."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lorapod.config.schema import DatasetConfig, ProcessConfig
from lorapod.core.settings import Settings
from lorapod.data.listing import Listing
from lorapod.data.origin import SubsetOrigin
from lorapod.models import Model

MOST_SUBSETS = 200  # of one source
# The keys of a dataset that a layout may set. None of them is a path.
LAYOUT_KEYS = frozenset(
    {"is_reg", "num_repeats", "resolution", "num_frames", "flip_x", "alpha_mask", "network_weight", "cut_videos"}
    | {"default_caption", "caption_ext", "caption_dropout_rate", "shuffle_tokens", "token_dropout_rate", "keep_tokens"}
)
OF_THE_SUBJECT = {"default_caption": "", "trigger_word": None}  # these never reach its regularisation images


@dataclass(frozen=True, kw_only=True)
class TableRow:
    """What a table that a dataset's .toml names says about one file."""

    caption: str
    controls: Mapping[str, Path]  # by name, in order


@dataclass(frozen=True, kw_only=True)
class Subset:
    settings: DatasetConfig
    origin: SubsetOrigin = field(default_factory=SubsetOrigin)
    root: Path  # what the names are relative to
    listing: Listing
    target_prefix: str = ""  # the folder of the files to train on, which the names of controls and masks lack
    control_roots: Sequence[Path] = ()
    mask_root: Path | None = None
    sharers: Mapping[Path, Sequence[str]] = field(default_factory=dict)  # other subsets' pictures, by partner folder
    pairs_by_name: bool = False  # whether to look for controls among the files themselves
    rows: Mapping[str, TableRow] = field(default_factory=dict)
    lacks_affixes: bool = False  # whether its captions still need its origin's. A client packs them with those
    problems: Sequence[str] = ()  # those that skipping a file cannot fix
    warnings: Sequence[str] = ()

    @property
    def partner_roots(self) -> list[Path]:
        """The folders of its controls and of its masks."""
        return [*self.control_roots, *filter(None, [self.mask_root])]

    def with_own_paths(self) -> "Subset":
        """Return the subset with its own folders in its settings, in place of its source's."""
        paths: dict[str, Any] = {f"control_path_{number}": None for number in (1, 2, 3)}
        paths["folder_path"] = str(self.root)
        paths["control_path"] = list(map(str, self.control_roots))
        paths["mask_path"] = self.mask_root and str(self.mask_root)
        return replace(self, settings=self.settings.model_copy(update=paths))


@dataclass(frozen=True, kw_only=True)
class DatasetSource:
    """One of a job's datasets, with all that decides how its layout is read."""

    settings: Settings
    model: Model
    process: ProcessConfig
    dataset: DatasetConfig
    given_keys: Collection[str]  # the dataset's keys that the request sets, which win over a layout's
    gives_batch_size: bool
    private_folders: Collection[Path]  # no path in a .toml may reach these

    def with_keys(self, keys: Mapping[str, Any]) -> tuple[DatasetConfig, dict[str, Any]]:
        """Return the dataset's settings with a layout's keys, and those of the keys that count.

        Raises ValidationError for a bad value.
        """
        checked = DatasetConfig.model_validate({"folder_path": "unused", **keys})
        becomes_reg = checked.is_reg and not self.dataset.is_reg
        cleared = OF_THE_SUBJECT if becomes_reg else {}
        applied = {key: getattr(checked, key) for key in keys if key in cleared or key not in self.given_keys}
        applied.pop("is_reg", None)
        if becomes_reg:
            applied["is_reg"] = True
        return self.dataset.model_copy(update=cleared | applied), applied
