"""What became of each file of an upload."""

import enum
from dataclasses import dataclass, field


class FileFate(enum.StrEnum):
    ADDED = "added"
    ALREADY_THERE = "already there"
    REPLACED = "replaced"  # it took the place of a damaged file, a mask or an earlier caption
    CAPTION_TAKEN = "caption taken"
    PAIRED = "paired"  # a 'before' image or a mask that has found its picture
    WAITING = "waiting"
    DAMAGED = "damaged"  # it is listed, but not trained
    LEFT_OUT = "left out"


@dataclass(frozen=True)
class ReportLine:
    name: str
    fate: FileFate
    detail: str = ""  # whole sentences


@dataclass
class UploadReport:
    lines: list[ReportLine] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # about the upload as a whole
    undo: str | None = None  # for `ConsoleDataset.undo`, if anything changed

    def say(self, name: str, fate: FileFate, detail: str = "") -> None:
        if detail:
            detail = f"{detail[0].upper()}{detail[1:].removesuffix('.')}."
        self.lines.append(ReportLine(name, fate, detail))

    def having(self, fate: FileFate) -> list[ReportLine]:
        return [line for line in self.lines if line.fate is fate]
