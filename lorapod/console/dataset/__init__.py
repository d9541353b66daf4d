"""The dataset that the user puts together in the console. It is a copy, so edits never touch the user's own files."""

from lorapod.console.dataset.console_dataset import ConsoleDataset

__all__ = ["ConsoleDataset"]
