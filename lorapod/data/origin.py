"""What a dataset's layout says about one of its subsets. It travels with the subset when a client packs it."""

from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter

from lorapod.core.validation import Text
from lorapod.data.walk import caption_in

# In a packed archive, this file lists the origins. Subset N has the folders N/folder_path and N/mask_path.
PACKED_NAME = "lorapod-subsets"


class SubsetOrigin(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    keys: dict[str, Any] = {}  # the job file's dataset keys that the layout sets
    reads_folder_names: bool = True  # whether a folder such as `10_ohwx woman` gives repeats and a caption
    subject: Text = ""  # from the name of the dataset's own folder, or from a .toml's class_tokens
    caption_affixes: tuple[Text, Text] = ("", "")  # a .toml's words for before and after each caption

    def with_affixes(self, caption: str) -> str:
        prefix, suffix = self.caption_affixes
        return caption and " ".join(filter(None, (prefix, caption, suffix)))

    def subject_of(self, file: str) -> str:
        """Return what the layout calls a file's subject, such as "ohwx woman" in `10_ohwx woman/a.jpg`, or ""."""
        folders = file.split("/")[:-1] if self.reads_folder_names else []
        return next(filter(None, map(caption_in, reversed(folders))), self.subject)


ORIGINS = TypeAdapter(list[SubsetOrigin])
