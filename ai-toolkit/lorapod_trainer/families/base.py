"""What the loop needs from a model family.

Pixels are (batch, rgb, frames, height, width) in -1..1. Latents are normalised, and have the same axes with the sizes
that `model.spec.latent` gives. A picture has one frame.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from lorapod.config.schema import ModelOptions
from lorapod.core.errors import JobError
from lorapod.data.items import Picture
from lorapod.data.views import Controls, Prompt, control_views
from lorapod.models import Model
from lorapod.models.sizes import Size
from lorapod.models.spec import TEXT_ENCODER_ROLES
from lorapod_trainer.batch import Conditioning, Tensors
from lorapod_trainer.families.solvers import Euler, Solver
from lorapod_trainer.flow import Shift
from lorapod_trainer.layers.attention import Attention
from lorapod_trainer.layers.lora import Layout
from lorapod_trainer.runtime.weight_files import naming_bad_weights
from lorapod_trainer.transforms.quantising import move_quantised
from lorapod_trainer.transforms.streaming import move_streamed

TextEncoder = Callable[[Sequence[Prompt]], list[Tensors]]


@dataclass
class Family(ABC):
    """The part of a family that needs torch. Its other facts are in `model.spec`."""

    model: Model
    paths: Mapping[str, Path]
    options: ModelOptions
    device: torch.device
    dtype: torch.dtype
    streams_text_encoder: bool = False  # whether its Linear weights stay on the host

    transformer_class: ClassVar[Any]
    vae_class: ClassVar[Any]
    layout: ClassVar[Layout]
    depth_keys: ClassVar[tuple[str, ...]]  # in the config: the depth of each of the architecture's `graphs`
    precise: ClassVar[tuple[str, ...]] = ()  # the modules that are never quantised
    # Whether the stock pipeline draws its noise in fp32, and not in the model's dtype. A seed's noise depends on it.
    draws_fp32_noise: ClassVar[bool] = False

    @abstractmethod
    def load_text_encoder(self, qtype: str | None = None) -> TextEncoder:
        """Load the text encoders, and return a function that runs them. They are freed with that function."""

    @abstractmethod
    def encode_pixels(self, vae: Any, pixels: Tensor) -> Tensor:
        """Encode pixels to the posterior's mode, so that a cache entry depends on nothing but its key."""

    @abstractmethod
    def decode_latents(self, vae: Any, latents: Tensor) -> Tensor:
        """Undo the normalisation of latents, and decode them to pixels."""

    @abstractmethod
    def tile(self, vae: Any) -> None:
        """Make the VAE decode in tiles of 256 px."""

    @abstractmethod
    def install_attention(self, transformer: Any, attention: Attention) -> None:
        """Give the transformer attention processors that go through `attention`."""

    @abstractmethod
    def predict(
        self, transformer: Any, noisy: Tensor, levels: Tensor, conditioning: Conditioning, guidance: float
    ) -> Tensor:
        """Predict the velocity, shaped like `noisy`. `guidance` is for models that take it as an input."""

    @abstractmethod
    def shift(self, latent_shape: Sequence[int]) -> Shift:
        """Return the timestep shift for training on latents of this shape."""

    @abstractmethod
    def lora_stem(self, module: str) -> str:
        """Return a layer's name in a LoRA file."""

    def sampling_shift(self, latent_shape: Sequence[int], steps: int) -> Shift:
        """Return the timestep shift for generating latents of this shape in this many steps."""
        return self.shift(latent_shape)

    def solver(self, latent_shape: Sequence[int], steps: int) -> Solver:
        """Return a new solver, which steps as the stock pipeline's scheduler does."""
        return Euler(self.sampling_shift(latent_shape, steps), steps)

    def guide(self, conditional: Tensor, unconditional: Tensor, scale: float) -> Tensor:
        """Combine the two predictions of classifier-free guidance."""
        return unconditional + scale * (conditional - unconditional)

    def stack_text(self, items: list[Tensors]) -> Tensors:
        """Join the encoded prompts of several items into a batch."""
        return {name: torch.stack([item[name] for item in items]) for name in items[0]}

    def pad_text(self, conditioning: Conditioning, image_tokens: int, longest: int) -> Conditioning:
        """Pad the text to one length for all captions of up to `longest` tokens. Fixed-length text is left alone."""
        return conditioning

    def random_conditioning(
        self, config: Mapping[str, Any], items: int, text_tokens: int, controls: list[Tensor]
    ) -> Conditioning:
        """Make a batch's conditioning from random text, for a transformer with this config."""
        width = self.model.spec.architecture(config).text_width
        sequence = torch.randn(items, text_tokens, width, device=self.device)
        return Conditioning({"sequence": sequence.to(self.dtype)}, controls)

    def control_views(self, pictures: Sequence[Picture], size: Size, flip: tuple[bool, bool]) -> Controls:
        """Describe how to prepare the control pictures of a target that has this size and flip."""
        return control_views(self.model, self.options, pictures, size, flip)

    @property
    def text_components(self) -> list[str]:
        return self.model.components_with(*TEXT_ENCODER_ROLES, "tokenizer", "processor")

    @property
    def vae_dtype(self) -> torch.dtype:
        return self.dtype

    def load_vae(self) -> Any:
        return replace(self, dtype=self.vae_dtype).load(self.vae_class, "vae")

    def blocks_of(self, transformer: Any) -> list[Any]:
        return [block for name in self.layout.blocks for block in transformer.get_submodule(name)]

    def load(self, model_class: Any, component: str, qtype: str | None = None, **config: Any) -> Any:
        """Load a frozen encoder onto the device. One that is to be quantised or streamed goes through the host first.

        `config` replaces values of its config file.
        """
        folder = self.paths[component]
        is_streamed = self.streams_text_encoder and self.model.spec.roles[component] in TEXT_ENCODER_ROLES
        device = torch.device("cpu") if qtype or is_streamed else self.device
        with naming_bad_weights(folder, model_class):
            model, report = model_class.from_pretrained(
                folder,
                dtype=self.dtype,
                device_map={"": device},
                use_safetensors=True,
                output_loading_info=True,
                **config,
            )
        missing = sorted(report["missing_keys"])
        if missing:  # transformers would fill them in at random
            raise JobError(
                "weights",
                f"{folder} is not a complete {model_class.__name__} ({missing[0]} is missing). Use other weights.",
            )
        if is_streamed:
            move_streamed(model, qtype, self.device)
        elif qtype:
            move_quantised(model, qtype, self.device)
        return model.requires_grad_(False)
