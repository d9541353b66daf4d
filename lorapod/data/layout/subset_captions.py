"""Finding the caption of an item whose layout has more places for one than a file beside it."""

from collections.abc import Iterator
from dataclasses import replace

from lorapod.core.limits import DatasetLimits
from lorapod.data.captions.caption_files import CaptionReader, caption_suffixes
from lorapod.data.layout.matching import Matching
from lorapod.data.layout.subset import Subset

_UNREAD = {
    "mask": "captions beside a mask are not read: put them beside the images to train on",
    "control image": "a caption beside a control image is read only if its image has none, and no default_caption",
}


class SubsetCaptions:
    def __init__(self, subset: Subset, matching: Matching, limits: DatasetLimits) -> None:
        suffixes = caption_suffixes(subset.settings)
        self._subset = subset
        self._matching = matching
        self.files = CaptionReader(subset.listing, suffixes, limits)
        self.used = self.files.used  # picture -> the file that its caption came from
        self._beside_controls = [
            (folder, CaptionReader(replace(folder.listing, tables={}), suffixes, limits)) for folder in matching.folders
        ]

    def of(self, picture: str) -> str:
        """Return a picture's own caption, or "". Raises ValueError, whose text finishes "<picture> ..."."""
        caption = next(filter(None, self._captions_of(picture)), "")
        return self._subset.origin.with_affixes(caption) if self._subset.lacks_affixes else caption

    def orphans(self) -> Iterator[tuple[str, str]]:
        """Yield the captions that were not read, each with a reason."""
        yield from self.files.orphans()
        for folder, reader in self._beside_controls:
            for name in {*folder.listing.captions, *folder.listing.tables}.difference(reader.used.values()):
                yield folder.prefix + name, _UNREAD[folder.kind]

    def _captions_of(self, picture: str) -> Iterator[str]:
        """Yield what each place holds, best first."""
        if picture in self._subset.rows:
            yield self._subset.rows[picture].caption
        yield self.files.of(picture)
        aliases = self._matching.caption_aliases.get(picture, [])
        for alias in aliases:
            yield self._under(alias, picture)
        # A caption beside a control may describe that image. So an instruction for all pairs comes first.
        if self._subset.settings.default_caption:
            return
        for control in self._matching.controls[picture] if aliases else []:
            yield self._under(control.name, picture)
        for folder, reader in self._beside_controls:
            if folder.kind == "control image":
                yield from map(reader.of, folder.matches.get(picture, []))

    def _under(self, alias: str, picture: str) -> str:
        caption = self.files.of(alias)
        if alias in self.used:
            self.used[picture] = self.used[alias]
        return caption
