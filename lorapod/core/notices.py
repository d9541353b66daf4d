"""Warnings that carry a kind, so that code can tell them apart without reading their text."""

import enum
from collections.abc import Iterable
from typing import Self


class NoticeKind(enum.Enum):
    IGNORED_KEY = enum.auto()
    LEFT_OUT_FILES = enum.auto()
    ABOVE_MAX_SECONDS = enum.auto()


class Notice(str):
    """A warning with a kind. In a result or a stored file it is plain text, like any other warning."""

    kind: NoticeKind

    def __new__(cls, kind: NoticeKind, text: str) -> Self:
        notice = super().__new__(cls, text)
        notice.kind = kind
        return notice

    def __reduce__(self) -> tuple[type[Self], tuple[NoticeKind, str]]:
        return type(self), (self.kind, str(self))


def is_of_kind(warning: str, kind: NoticeKind) -> bool:
    return isinstance(warning, Notice) and warning.kind is kind


def without_kind(warnings: Iterable[str], kind: NoticeKind) -> list[str]:
    return [warning for warning in warnings if not is_of_kind(warning, kind)]
