"""Encoding what the cache lacks, in batches. Each encoder is freed before the next model loads."""

import collections
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch.nn.attention import sdpa_kernel

from lorapod.core.threads import THREADS, prefetched
from lorapod.data.media.bookmarks import BOOKMARKS
from lorapod.data.views import Prompt, View
from lorapod.formats.plan import Plan
from lorapod.hardware.machine import Ranks
from lorapod_trainer.data.cache import EncoderCache
from lorapod_trainer.families import Family
from lorapod_trainer.layers.attention import WITHOUT_CUDNN
from lorapod_trainer.model.pixels import read_pixels, to_latents
from lorapod_trainer.runtime.devices import release_memory

log = logging.getLogger(__name__)
Key = TypeVar("Key")
# Rounding depends on what else is in a batch, and so on what the cache lacked. These devices encode one item at a time,
# so that resuming on them is bit-identical.
UNBATCHED = ("cpu",)


def fill_cache(
    family: Family, cache: EncoderCache, views: Iterable[View], prompts: Iterable[Prompt], plan: Plan, ranks: Ranks
) -> None:
    """Encode the views and prompts that are not in the cache. The processes of one machine share the work."""
    new_views = cache.missing(views, ranks)
    new_prompts = cache.missing(prompts, ranks)
    log.info("Encoding %d pictures or clips and %d prompts", len(new_views), len(new_prompts))
    masks = [view for view in new_views if view.is_mask]
    new_views = [view for view in new_views if not view.is_mask]
    for view, pixels in zip(masks, prefetched(read_pixels, masks, ahead=THREADS, threads=THREADS), strict=True):
        pooled = F.avg_pool2d(pixels / 255, family.model.spec.latent.spatial)  # one value for each latent's pixels
        cache.put(view, {"latents": pooled.unsqueeze(0)})
    # Pixels come first: a file that cannot be decoded should fail before a large text encoder loads.
    if new_views:
        with BOOKMARKS.kept():
            _encode_views(family, cache, new_views, plan)
        release_memory(family.device)
    if new_prompts:
        with sdpa_kernel(WITHOUT_CUDNN):
            _encode_prompts(family, cache, new_prompts, plan)
        release_memory(family.device)


@torch.no_grad()
def _encode_views(family: Family, cache: EncoderCache, views: list[View], plan: Plan) -> None:
    def batch_size(view: View) -> int:
        width, height = view.size
        return max(1, plan.encoding_pixels // (width * height * view.frame_count))

    batches = list(_in_batches(family, views, lambda view: (view.size, view.frame_count), batch_size))
    in_order = (view for batch in batches for view in batch)
    decoded = prefetched(read_pixels, in_order, ahead=THREADS, threads=THREADS)
    vae = family.load_vae()
    for batch in batches:
        encoded = to_latents(family, vae, [next(decoded) for _ in batch])
        for view, latents in zip(batch, encoded, strict=True):
            cache.put(view, {"latents": latents})


@torch.no_grad()
def _encode_prompts(family: Family, cache: EncoderCache, prompts: list[Prompt], plan: Plan) -> None:
    encode = family.load_text_encoder(plan.qtype_te)
    for batch in _in_batches(
        family, prompts, lambda prompt: len(prompt.pictures), lambda prompt: plan.encoding_prompts
    ):
        for prompt, tensors in zip(batch, encode(batch), strict=True):
            cache.put(prompt, tensors)


def _in_batches(
    family: Family, keys: Sequence[Key], shape_of: Callable[[Key], object], batch_size_of: Callable[[Key], int]
) -> Iterator[list[Key]]:
    """Split the keys into batches, each of which has only one shape."""
    groups = collections.defaultdict(list)
    for key in keys:
        groups[shape_of(key)].append(key)
    for group in groups.values():
        batch_size = 1 if family.device.type in UNBATCHED else batch_size_of(group[0])
        for start in range(0, len(group), batch_size):
            yield group[start : start + batch_size]
