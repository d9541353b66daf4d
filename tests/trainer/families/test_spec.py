"""Each model's record, compared with its tiny model."""

import json
from dataclasses import replace

import pytest
import torch

from lorapod.config.schema import ModelOptions
from lorapod.data.items import Picture
from lorapod.data.views import Prompt
from lorapod.formats.diffusers_folder import is_whole, read_config
from lorapod.models import MODELS
from lorapod.planning.workload import Bucket
from lorapod_trainer.families import family_of
from lorapod_trainer.layers.attention import Attention
from tests.support.media import photos

# No transformer pads these.
SIZE = (256, 64)
TEXT_TOKENS = 160
CONTROL_SIZE = (256, 128)
LONGEST_TEXT = 1024  # a model's own limit is lowered to this, as a longer text takes too long to encode


@pytest.fixture(params=MODELS)
def family(request, tiny):
    model = MODELS[request.param]
    paths = {name: tiny(model.key) / name for name in model.components}
    with torch.no_grad():
        yield family_of(model)(model, paths, ModelOptions(), torch.device("cpu"), torch.float32)


def load_transformer(family):
    return family.transformer_class.from_pretrained(family.paths["transformer"], dtype=torch.float32)


def test_the_components_and_their_roles(family):
    model = family.model
    folder = family.paths["transformer"].parent
    assert {path.name for path in folder.glob("*/")} - {"scheduler"} == model.components.keys() - {"scheduler"}
    (index,) = folder.glob("*model_index.json")  # a modular pipeline's has a prefix
    assert json.loads(index.read_bytes())["_class_name"] == model.pipeline_class
    assert {path.parent.name for path in folder.glob("*/*.safetensors")} == set(model.weight_components)
    for name, path in family.paths.items():
        assert is_whole(model.spec.roles[name], path), name
    for name in model.components_with("transformer"):
        assert read_config(folder / name)["_class_name"] == model.transformer_class
        assert read_config(folder / name)["in_channels"] == model.in_channels


def test_the_latent_shape(family):
    latent = family.model.spec.latent
    frames = 2 * latent.temporal + 1 if family.model.kind == "video" else 1
    latents = family.encode_pixels(family.load_vae(), torch.zeros(1, 3, frames, SIZE[1], SIZE[0]))
    assert latents.shape[1:] == latent.shape(SIZE, frames)


def test_the_text_length(family, tmp_path):
    model = family.model
    text = replace(model.spec.text, max_tokens=min(model.spec.text.max_tokens, LONGEST_TEXT))
    family.model = replace(model, spec=replace(model.spec, text=text))
    pictures = ()
    if model.needs_controls:
        control = Picture(min(photos(tmp_path / "before").glob("*.png")), SIZE)
        pictures = family.control_views([control], SIZE, (False, False)).for_text
    encode = family.load_text_encoder()

    def rows(caption):
        return family.stack_text(encode([Prompt(caption, pictures)]))["sequence"].shape[1]

    short = rows("a cat")
    if pictures:
        picture_tokens = model.control_vision.tokens(pictures[0].size)
        assert short == pytest.approx(picture_tokens, rel=0.2)
        assert (rows("a cat on a mat") == short) == text.fixed_length
    else:
        assert rows("z " * text.max_tokens) == text.max_tokens
        assert (short == text.max_tokens) == text.fixed_length
        assert short == text.rows(short)


def test_the_blocks_layers_and_the_tokens_that_pass_through_them(family):
    spec = family.model.spec
    transformer = load_transformer(family)
    architecture = spec.architecture(transformer.config)
    described = {f"{name}.{layer.name}": layer for name, block in architecture.blocks for layer in block.layers}
    linears = {
        name: module
        for name, module in transformer.named_modules()
        if isinstance(module, torch.nn.Linear) and family.layout.block_of(name)
    }
    shapes = {name: tuple(module.weight.shape) for name, module in linears.items()}
    assert shapes == {name: (layer.out_features, layer.in_features) for name, layer in described.items()}

    rows = {}
    for name, module in linears.items():
        module.register_forward_pre_hook(lambda _, inputs, name=name: rows.update({name: inputs[0][..., 0].numel()}))
    has_control_blocks = any(kind.stream == "controls" for kind in architecture.kinds)
    controls = (CONTROL_SIZE,) if has_control_blocks else ()
    sizes = (SIZE,) if family.model.starts_from_picture else controls
    control_latents = [torch.zeros(1, *spec.latent.shape(size)) for size in sizes]
    conditioning = family.random_conditioning(transformer.config, 1, TEXT_TOKENS, control_latents)
    family.install_attention(transformer, Attention())
    family.predict(transformer, torch.zeros(1, *spec.latent.shape(SIZE)), torch.ones(1), conditioning, 1.0)
    bucket = Bucket(latent=spec.latent, size=SIZE, controls=controls, text_tokens=TEXT_TOKENS)
    assert rows == {name: bucket.rows(layer.stream) for name, layer in described.items()}


@pytest.mark.parametrize("key", MODELS)
def test_each_depth_key_counts_the_blocks_of_one_compiled_graph(key):
    """The processes that compile ahead build the blocks of a graph from its key."""
    model = MODELS[key]
    keys = family_of(model).depth_keys

    def blocks_with_only(key):
        config = model.stock_config | {other: int(other == key) for other in keys}
        return [block for _, block in model.spec.architecture(config).blocks]

    assert list(map(blocks_with_only, keys)) == model.spec.architecture(model.stock_config).graphs
