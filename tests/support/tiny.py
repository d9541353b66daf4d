"""Tiny models of the real architectures, saved by the stock pipelines."""

import shutil

import torch
import transformers

from lorapod.models import MODELS
from tests.support.families import reference_for
from tests.support.tiny_parts import qwen3_vl_config, qwen_tokenizer


def build_model(key, folder, blocks=2):
    """Save a tiny model in `folder`, with `blocks` blocks of each kind."""
    reference_for(MODELS[key]).build(folder, blocks)
    return folder


def copy_with_short_prompts(key, source, folder):
    """Copy a tiny model, and make its prompts short where its files allow that. The weights stay the same.

    Attention over FLUX's 512 text tokens, or over an edit model's image tokens, is most of a tiny model's step.
    """
    shutil.copytree(source, folder)
    reference_for(MODELS[key]).shorten_prompts(folder)


def build_captioner(folder):
    """The default caption model's architecture, with random weights."""
    tokenizer = qwen_tokenizer()
    config = qwen3_vl_config(tokenizer, layers=2)
    config.text_config.initializer_range = 0.02
    torch.manual_seed(0)
    transformers.Qwen3VLForConditionalGeneration(config).to(torch.bfloat16).save_pretrained(folder)
    template = "<|im_start|><|vision_start|><|image_pad|><|vision_end|>{{ messages[0].content[1].text }}<|im_end|>"
    images, videos = transformers.Qwen2VLImageProcessor(patch_size=16), transformers.Qwen3VLVideoProcessor()
    transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=template).save_pretrained(folder)
    return folder
