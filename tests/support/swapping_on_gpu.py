"""Swapping LoRAs on a GPU, real or stub, with quantised and offloaded weights and a streamed text encoder."""

import gc

import torch

from lorapod.formats.generation_events import Generated
from lorapod.models import MODELS
from lorapod_trainer.inference.engine import Engine
from lorapod_trainer.runtime.reporter import Reporter
from tests.support.generation import base_of, picture_of, random_lora, task_of


def swap_loras(key, folder, **settings):
    """Generate with one LoRA, with another and a LoKr, and with the first again. Return the three pictures."""
    choices = {"qtype": "int8", "qtype_te": "int8", "offloaded_blocks": 3, "text_encoder": "host", "padded_text": True}
    if len(MODELS[key].experts) > 1:
        choices["idle_expert"] = "host"
    base = base_of(key, folder, device="cuda:0", dtype="bf16", **choices)
    small = random_lora(key, folder, "small", seed=1)
    large = random_lora(key, folder, "large", seed=2, rank=32, strength=0.5)
    lokr = random_lora(key, folder, "lokr", seed=3, is_lokr=True)
    pictures = [
        picture_of("first", small, **settings),
        picture_of("second", large, lokr, prompt="another prompt, which is longer", **settings),
        picture_of("third", small, **settings),
    ]
    with_loras = []
    after = []

    def note_memory(event):
        if isinstance(event, Generated):
            with_loras.append(torch.cuda.memory_allocated())

    engine = Engine(base, Reporter(note_memory))
    gc.collect()
    gc.disable()  # a task's memory must come back without it
    try:
        for picture in pictures:
            engine.run(task_of(base, picture))
            after.append(torch.cuda.memory_allocated())
    finally:
        gc.enable()

    assert after[0] == after[1] == after[2] < with_loras[0] == with_loras[2] < with_loras[1], (after, with_loras)
    return pictures
