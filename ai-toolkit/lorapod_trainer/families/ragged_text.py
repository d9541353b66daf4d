"""Batches of text that has as many rows as its caption has tokens."""

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from lorapod.formats.plan import padded_length
from lorapod_trainer.batch import Conditioning, Tensors


class RaggedText:
    """The batching methods of a `Family` whose text has no fixed length.

    Shorter texts are filled up with zeros. The batch then has a `mask` that is 1 for the real rows.
    """

    def stack_text(self, items: list[Tensors]) -> Tensors:
        rows = [item["sequence"] for item in items]
        text = {"sequence": pad_sequence(rows, batch_first=True)}
        if len({len(sequence) for sequence in rows}) > 1:  # any mask rules out the flash kernel
            text["mask"] = pad_sequence(
                [torch.ones(len(sequence), dtype=torch.long) for sequence in rows], batch_first=True
            )
        return text

    def pad_text(self, conditioning: Conditioning, image_tokens: int, longest: int) -> Conditioning:
        sequence = conditioning.text["sequence"]
        mask = conditioning.text.get("mask")
        if mask is None:
            mask = sequence.new_ones(sequence.shape[:2], dtype=torch.long)
        length = sequence.shape[1]
        missing = padded_length(image_tokens, max(longest, length)) - length
        text = {"sequence": F.pad(sequence, (0, 0, 0, missing)), "mask": F.pad(mask, (0, missing))}
        return Conditioning(text, conditioning.controls)
