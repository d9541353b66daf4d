"""Encoding what the cache lacks, in batches. Each encoder is gone before the next model loads."""

import collections
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from lorapod.core.threads import THREADS, prefetched
from lorapod.formats.plan import Plan
from lorapod.hardware.machine import Ranks
from lorapod_trainer.data.cache import EncoderCache
from lorapod_trainer.families import Family
from lorapod_trainer.runtime.devices import release_memory
from lorapod_trainer.views import Prompt, View

log = logging.getLogger(__name__)
Key = TypeVar("Key")
# Rounding depends on what else is in a batch, so on what the cache lacked. Resuming on the CPU is bit-identical.
UNBATCHED = ("cpu",)
# cuDNN would spend about a second on a plan for each new length of text, and use it once.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def fill_cache(
    family: Family, cache: EncoderCache, views: Iterable[View], prompts: Iterable[Prompt], plan: Plan, ranks: Ranks
) -> None:
    """The processes of a node share the work."""
    new_views, new_prompts = cache.missing(views, ranks), cache.missing(prompts, ranks)
    log.info("Encoding %d pictures or clips and %d prompts", len(new_views), len(new_prompts))
    masks, new_views = [view for view in new_views if view.is_mask], [view for view in new_views if not view.is_mask]
    for view, pixels in zip(masks, prefetched(_pixels, masks, ahead=THREADS, threads=THREADS), strict=True):
        cache.put(view, {"latents": F.avg_pool2d(pixels / 255, 8).unsqueeze(0)})  # one value for each latent's pixels
    # Pixels come first: a file that cannot be decoded should fail before a large text encoder loads.
    if new_views:
        _encode_views(family, cache, new_views, plan)
        release_memory(family.device)
    if new_prompts:
        with sdpa_kernel(_WITHOUT_CUDNN):
            _encode_prompts(family, cache, new_prompts, plan)
        release_memory(family.device)


@torch.no_grad()
def _encode_views(family: Family, cache: EncoderCache, views: list[View], plan: Plan) -> None:
    def batch_size(view: View) -> int:
        return max(1, plan.encoding_pixels // (view.size[0] * view.size[1] * max(1, len(view.frames))))

    batches = list(_batches(family, views, lambda view: (view.size, len(view.frames)), batch_size))
    in_order = (view for batch in batches for view in batch)
    decoded = prefetched(_pixels, in_order, ahead=THREADS, threads=THREADS)
    vae = family.load_vae()
    for batch in batches:
        pixels = torch.stack([next(decoded) for _ in batch]).to(family.device)
        pixels = pixels.permute(0, 4, 1, 2, 3).contiguous() / 127.5 - 1  # (batch, rgb, frames, height, width)
        for view, latents in zip(batch, family.encode_pixels(vae, pixels.to(family.dtype)), strict=True):
            cache.put(view, {"latents": latents})


@torch.no_grad()
def _encode_prompts(family: Family, cache: EncoderCache, prompts: list[Prompt], plan: Plan) -> None:
    encode = family.load_text_encoder(plan.qtype_te)
    for batch in _batches(family, prompts, lambda prompt: len(prompt.pictures), lambda prompt: plan.encoding_prompts):
        for prompt, tensors in zip(batch, encode(batch), strict=True):
            cache.put(prompt, tensors)


def _pixels(view: View) -> torch.Tensor:
    """(frames, height, width, rgb), uint8. A mask has no last axis."""
    return torch.from_numpy(np.stack([np.asarray(frame) for frame in view.read()]))


def _batches(
    family: Family, keys: Sequence[Key], shape: Callable[[Key], object], size: Callable[[Key], int]
) -> Iterator[list[Key]]:
    groups = collections.defaultdict(list)
    for key in keys:
        groups[shape(key)].append(key)
    for group in groups.values():
        step = 1 if family.device.type in UNBATCHED else size(group[0])
        yield from (group[start : start + step] for start in range(0, len(group), step))
