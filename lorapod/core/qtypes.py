"""The quantised formats of frozen weights, and how much memory each takes."""

GROUP_SIZE = 64  # in formats below 8 bits, this many weights share a scale
EIGHT_BIT = ("qfloat8", "float8", "int8", "qint8")
UINTS = tuple(f"uint{bits}" for bits in range(2, 8))
QTYPES = (*EIGHT_BIT, "nf4", *UINTS)
# What a group stores beside its weights.
_NF4_SCALE_BYTES = 4
_UINT_SCALE_AND_ZERO_POINT_BYTES = 3


def split_qtype(text: str) -> tuple[str, str | None]:
    """Split `<type>` or `<type>|<recovery adapter>` into the type and the adapter, if there is one."""
    qtype, _, adapter = text.partition("|")
    return qtype.strip().lower(), adapter.strip() or None


def can_quantise(qtype: str, in_features: int) -> bool:
    """Return whether a linear layer fits the format. Below 8 bits, its rows must divide into whole groups."""
    return qtype in EIGHT_BIT or in_features % GROUP_SIZE == 0


def weight_bytes(qtype: str | None, out_features: int, in_features: int, itemsize: int) -> int:
    """Return the size of a linear layer's weight, including its scales and zero points.

    `itemsize` is the size of one unquantised value.
    """
    weights = out_features * in_features
    if qtype is None or not can_quantise(qtype, in_features):
        return weights * itemsize
    if qtype in EIGHT_BIT:
        return weights + out_features * itemsize  # one scale for each row
    if qtype == "nf4":
        group_bytes = GROUP_SIZE * 4 // 8 + _NF4_SCALE_BYTES
    else:
        bits = int(qtype[-1])
        group_bytes = GROUP_SIZE * bits // 8 + _UINT_SCALE_AND_ZERO_POINT_BYTES
    return weights // GROUP_SIZE * group_bytes
