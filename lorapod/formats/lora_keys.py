"""What the keys of a LoRA or LoKr file mean, in the forms that other trainers write. This needs only the header.

A key is a prefix, a layer's name and a suffix that gives the tensor's role. kohya's forms write each dot of a name as
an underscore, so all names are compared in that flat form.
"""

import collections
import enum
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from lorapod.models import Expert, Model

Shape = tuple[int, ...]
INDEX = "#"
_ROLE = re.compile(
    r"(?:[._]lora[._]|(?<=_lora[12])\.)(?P<matrix>A|B|down|up)(?:(?:\.\w+)?\.weight)?$"  # PEFT may add a name
    r"|\.(?P<other>alpha|lokr_w[12](?:_[ab])?)$"
)
_MATRIX_ROLES = {"A": "down", "down": "down", "B": "up", "up": "up"}
_PREFIX = re.compile(
    r"(?:(?:base_model\.model|model|diffusion_model|transformer|unet)\."
    r"|(?:lora_unet_?|lora_transformer|lycoris)_"
    r"|transformer_(?P<expert>[12])[._])*"
)
_EXPERT_NUMBERS = {"high_noise": "1", "low_noise": "2"}  # in a Wan 2.2 file that holds both experts
_TEXT_ENCODER = re.compile(r"(lora_)?(te|text_encoders?)\d?[._]|bundle_emb\.|emb_params$")
_BLOCK_INDEX = re.compile(r"(?<=[._])\d+(?=[._])")


class Foreign(enum.Enum):
    """A kind of tensor that neither a LoRA nor a LoKr has. The value finds its keys."""

    DORA = r"dora_scale|magnitude"
    LOHA = r"\.hada_"
    OFT = r"\.oft_"
    TUCKER = r"\.lora_mid\.|\.lokr_t2$"
    DIRECT = r"[._](diff|diff_b|[wb]_norm|weight|bias|scale)$"


@dataclass(frozen=True, kw_only=True)
class FileLayer:
    """The tensors that a file has for one layer."""

    name: str  # in the file
    keys: Mapping[str, str]  # by role: "down", "up", "alpha", or the name of a LoKr's matrix
    targets: tuple[str, ...]  # diffusers' names. A fused layer has several, in the order of its rows
    is_swapped: bool  # whether diffusers has the two halves of its rows the other way

    @property
    def is_lokr(self) -> bool:
        return any(role.startswith("lokr_") for role in self.keys)


@dataclass(frozen=True)
class FileContents:
    """A file's keys for one expert, sorted by what becomes of them."""

    layers: list[FileLayer] = field(default_factory=list)  # those that the model's family has
    unknown: list[str] = field(default_factory=list)  # the names of other layers and tensors
    repeated: list[str] = field(default_factory=list)  # the names of layers that are also there under another name
    text_encoder: list[str] = field(default_factory=list)  # keys
    foreign: dict[Foreign, str] = field(default_factory=dict)  # one key of each kind
    is_shared: bool = True  # False if the keys say which expert they are for


def contents_of(keys: Iterable[str], model: Model, expert: Expert) -> FileContents:
    """Sort a file's keys, and find diffusers' names for its layers."""
    keys_by_expert: dict[str | None, list[str]] = collections.defaultdict(list)
    text_encoder = []
    for key in sorted(keys):
        if _TEXT_ENCODER.match(key):
            text_encoder.append(key)
        else:
            keys_by_expert[_split_prefix(key)[0]].append(key)
    contents = FileContents(text_encoder=text_encoder, is_shared=set(keys_by_expert) <= {None})

    own_keys = keys_by_expert[None]
    number = _EXPERT_NUMBERS.get(expert.name or "")
    if number is None:
        contents.unknown.extend([*keys_by_expert["1"], *keys_by_expert["2"]])
    elif number == "2" and keys_by_expert["2"] and not keys_by_expert["1"]:  # the first has no number, as in diffusers
        own_keys = keys_by_expert["2"]
    else:
        own_keys = [*keys_by_expert[number], *own_keys]

    roles_by_layer: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for key in own_keys:
        role = _ROLE.search(key)
        kind = None if role else next((kind for kind in Foreign if re.search(kind.value, key)), None)
        if role:
            roles_by_layer[key[: role.start()]][role["other"] or _MATRIX_ROLES[role["matrix"]]] = key
        elif kind:
            contents.foreign.setdefault(kind, key)
        else:
            contents.unknown.append(key)

    table = _flat_names(model)
    layers = [
        _find_layer(name, roles, table, model) for name, roles in roles_by_layer.items() if set(roles) != {"alpha"}
    ]
    taken: set[str] = set()
    for layer in sorted(layers, key=lambda layer: len(layer.targets)):  # as in diffusers, a fused copy gives way
        if not layer.targets:
            contents.unknown.append(layer.name)
        elif taken.intersection(layer.targets):
            contents.repeated.append(layer.name)
        else:
            contents.layers.append(layer)
            taken.update(layer.targets)
    return contents


def without_index(layer: str) -> str:
    """Replace the block's index in a layer's name by `INDEX`."""
    return _BLOCK_INDEX.sub(INDEX, layer, count=1)


def matrix_shape(shapes: Mapping[str, Shape], role: str) -> Shape | None:
    """Return the shape of a LoKr's matrix, which a file holds whole or in two parts. `shapes` is by role."""
    match [shapes.get(name) for name in (role, f"{role}_a", f"{role}_b")]:
        case [(height, width), None, None]:
            return height, width
        case [None, (height, rank), (other_rank, width)] if rank == other_rank:
            return height, width
    return None


def weight_shape(shapes: Mapping[str, Shape]) -> Shape | None:
    """Return the shape of the weight change that a layer's matrices make, or None if they make none."""
    match [shapes.get("up"), shapes.get("down"), matrix_shape(shapes, "lokr_w1"), matrix_shape(shapes, "lokr_w2")]:
        case [(height, rank), (other_rank, width), None, None] if rank == other_rank > 0:
            return height, width
        case [None, None, (out_groups, in_groups), (height, width)]:
            return out_groups * height, in_groups * width
    return None


def _flat(name: str) -> str:
    return name.replace(".", "_")


def _split_prefix(key: str) -> tuple[str | None, str]:
    """Return the number of the expert that a key names, if it does, and the rest of the key in the flat form."""
    prefix = _PREFIX.match(key)
    assert prefix is not None  # the pattern also matches no prefix
    return prefix["expert"], _flat(key[prefix.end() :])


def _flat_names(model: Model) -> dict[str, tuple[str, ...]]:
    """Map every flat name of the family's layers to diffusers' names."""
    names = model.spec.lora_names
    blocks = model.spec.architecture(model.stock_config).blocks
    own_names = {without_index(f"{name}.{layer.name}") for name, block in blocks for layer in block.layers}
    own_names.update(names.unchanged, *names.original.values())
    table = {name.replace("to_out.0", "to_out"): (name,) for name in own_names}  # some tools leave the 0 out
    table |= {name: (name,) for name in own_names}
    return {_flat(name): targets for name, targets in {**table, **names.original}.items()}


def _find_layer(name: str, keys: Mapping[str, str], table: Mapping[str, tuple[str, ...]], model: Model) -> FileLayer:
    _, flat = _split_prefix(name)
    targets = table.get(flat, ())
    index = _BLOCK_INDEX.search(flat)
    if index and not targets:
        targets = tuple(target.replace(INDEX, index[0]) for target in table.get(without_index(flat), ()))
    is_swapped = flat == _flat(model.spec.lora_names.swapped or "")
    return FileLayer(name=name, keys=keys, targets=targets, is_swapped=is_swapped)
