"""Parts that the tiny models of several families share."""

import diffusers
import torch
import transformers

from tests.support.tiny_flux import WIDTH

CAUSAL_VAE = {"base_dim": 4, "num_res_blocks": 1}  # the defaults hold the real latent statistics
HEADS = {"num_attention_heads": 2, "attention_head_dim": WIDTH // 2}
# Like the real ones, it takes a message's content as text or as parts, and can add an empty thought.
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}{{ '\n' }}"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ part.text }}{% endfor %}{% endif %}"
    "<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}"
    "{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}{% endif %}"
)


def qwen_tokenizer():
    """Each word of the stock templates is one token, as with the real vocabulary: 34 and 64 before the caption."""
    templates = [
        diffusers.QwenImagePipeline(*[None] * 5).prompt_template_encode,
        diffusers.QwenImageEditPipeline(*[None] * 6).prompt_template_encode,
    ]
    special = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    return transformers.Qwen2Tokenizer().train_new_from_iterator(templates, 2000, new_special_tokens=special)


def qwen3_tokenizer():
    tokenizer = qwen_tokenizer()
    tokenizer.chat_template = _CHAT_TEMPLATE
    return tokenizer


def _qwen3_sizes(tokenizer, layers, width):
    """The weights are large enough for every layer and position to show in the output."""
    sizes = {"vocab_size": len(tokenizer), "hidden_size": width, "intermediate_size": width, "head_dim": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    return {"num_hidden_layers": layers, "initializer_range": 0.2, **sizes, **heads}


def qwen3_config(tokenizer, layers, width=WIDTH):
    return transformers.Qwen3Config(**_qwen3_sizes(tokenizer, layers, width))


def qwen3_vl_config(tokenizer, layers, width=WIDTH):
    token = tokenizer.convert_tokens_to_ids
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    vision = {"depth": 2, "num_heads": 2, "hidden_size": WIDTH, "intermediate_size": WIDTH, "out_hidden_size": width}
    return transformers.Qwen3VLConfig(
        text_config={"rope_parameters": rope, **_qwen3_sizes(tokenizer, layers, width)},
        vision_config={"deepstack_visual_indexes": [0], **vision},
        image_token_id=token("<|image_pad|>"),
        video_token_id=token("<|video_pad|>"),
        vision_start_token_id=token("<|vision_start|>"),
        vision_end_token_id=token("<|vision_end|>"),
    )


def flux2_vae():
    """A new VAE's statistics are 0 and 1, which would hide a missing normalisation."""
    vae = diffusers.AutoencoderKLFlux2(block_out_channels=(8, 16, 32, 32), layers_per_block=1, norm_num_groups=4)
    vae.bn.running_mean.normal_(std=0.5)
    vae.bn.running_var.uniform_(0.5, 3)
    return vae


@torch.no_grad()
def with_random_vectors(module):
    """Move a new module's norms, biases and learned tokens off 0 and 1, where leaving one out would not show."""
    for parameter in module.parameters():
        if parameter.min() == parameter.max():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return module
