"""The family records, and the rule that other code reads them instead of asking which family it has."""

import ast
import dataclasses
from pathlib import Path

import pytest

from lorapod.models import FAMILIES, MODELS, spec
from lorapod.models.architecture import Architecture, Block
from lorapod.models.sizes import control_sizes

ROOT = Path(__file__).parents[2]
TRAINER = ROOT / "ai-toolkit" / "lorapod_trainer"
IDENTITIES = {*FAMILIES, *MODELS, *(model.arch for model in MODELS.values())}
COMPONENT_PREFIXES = ("transformer", "text_enc", "vae", "tokenizer")


def shared_sources():
    own_modules = {TRAINER / "families" / f"{name}.py" for name in FAMILIES}
    for path in (*(ROOT / "lorapod").rglob("*.py"), *TRAINER.rglob("*.py")):
        if path not in own_modules and path.parent != ROOT / "lorapod" / "models":
            yield path


def constants_in(*nodes):
    """The constants that these expressions are, or that they list."""
    parts = [part for node in nodes for part in getattr(node, "elts", [node])]
    return [part.value for part in parts if isinstance(part, ast.Constant)]


def asks_for_the_family(node):
    if isinstance(node, ast.Compare):
        sides = [node.left, *node.comparators]
        attributes = {side.attr for side in sides if isinstance(side, ast.Attribute)}
        constants = constants_in(*sides)
        is_control_geometry = "max_controls" in attributes and any(constants)
        return "family" in attributes or is_control_geometry or bool(IDENTITIES.intersection(constants))
    if isinstance(node, ast.MatchValue):
        return bool(IDENTITIES.intersection(constants_in(node.value)))
    if isinstance(node, ast.Subscript):
        return getattr(node.slice, "attr", None) == "family"
    if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "startswith":
        return any(str(text).startswith((*FAMILIES, *COMPONENT_PREFIXES)) for text in constants_in(*node.args))
    return False


@pytest.mark.parametrize(
    "code",
    [
        "model.family != other",
        "model.key in ('flux_dev', 'flux_schnell')",
        "COSTS[model.family]",
        "model.max_controls == 1",
        "name.startswith(('transformer', 'vae'))",
    ],
)
def test_the_check_recognises_a_question_about_the_family(code):
    assert asks_for_the_family(ast.parse(code, mode="eval").body)


def test_no_shared_code_asks_which_family_it_has():
    places = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in shared_sources()
        for node in ast.walk(ast.parse(path.read_bytes()))
        if asks_for_the_family(node)
    ]
    assert places == []


@pytest.mark.parametrize(
    "record",
    [
        spec.FamilySpec,
        spec.LatentSpec,
        spec.TextSpec,
        spec.VaeCost,
        spec.ControlSpec,
        spec.SnippetSpec,
        Architecture,
        Block,
    ],
)
def test_a_family_must_state_every_fact(record):
    for field in dataclasses.fields(record):
        assert field.default is field.default_factory is dataclasses.MISSING, field.name


@pytest.mark.parametrize("key", MODELS)
def test_a_row_agrees_with_its_family(key):
    model = MODELS[key]
    assert model.components.keys() <= model.spec.roles.keys()
    assert model.components_with("transformer") == [expert.component for expert in model.experts]
    assert model.side_multiple % model.spec.latent.token_side == 0
    assert model.kind != "video" or model.spec.vae_cost.clip


def test_latents_of_another_geometry():
    latent = spec.LatentSpec(channels=128, spatial=32, temporal=8, patch=1, token_multiple=1)
    assert latent.shape((768, 512), 121) == (128, 16, 16, 24)
    assert latent.tokens((768, 512), 121) == 16 * 16 * 24
    assert [latent.fit_frames(count) for count in (1, 7, 8, 9, 20)] == [1, 1, 9, 9, 17]
    assert [latent.frames_within(count) for count in (1, 8, 9)] == [1, 1, 9]


def test_one_control_need_not_be_aligned_or_seen_by_the_text_encoder():
    controls = spec.ControlSpec(
        min_count=0, max_count=1, vae_area=512**2, capping=None, side_multiple=16, vision=None, upstream_key="ctrl_img"
    )
    model = dataclasses.replace(MODELS["flux_dev"], controls=controls)
    assert control_sizes(model, (400, 100), (64, 64), match_target=False) == ((1024, 256), (0, 0))
    assert not model.needs_controls
