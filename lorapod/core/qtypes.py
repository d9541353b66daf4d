"""The types in which frozen weights can be held."""

GROUP = 64  # weights that share a scale, below 8 bits
EIGHT_BIT = ("qfloat8", "float8", "int8", "qint8")
UINTS = tuple(f"uint{bits}" for bits in range(2, 8))
QTYPES = (*EIGHT_BIT, "nf4", *UINTS)


def split_qtype(text: str) -> tuple[str, str | None]:
    """`<type>` or `<type>|<recovery adapter>`."""
    qtype, _, adapter = text.partition("|")
    return qtype.strip().lower(), adapter.strip() or None


def can_quantise(qtype: str, in_features: int) -> bool:
    return qtype in EIGHT_BIT or in_features % GROUP == 0


def weight_bytes(qtype: str | None, out_features: int, in_features: int, itemsize: int) -> int:
    """With its scales and zero points."""
    count = out_features * in_features
    if qtype is None or not can_quantise(qtype, in_features):
        return count * itemsize
    if qtype in EIGHT_BIT:
        return count + out_features * itemsize
    return count // GROUP * (36 if qtype == "nf4" else 8 * int(qtype[-1]) + 3)
