"""A covering array: any two values of any two features meet in some row, unless the product declines them.

No array is shorter. Each family needs a row for each of the four quantised types, and one for sharding. Unquantised
weights must also meet one process and two. Of such arrays, this one spares the slow combinations.
"""

from typing import NamedTuple

ON, OFF = True, False


class Row(NamedTuple):
    model: str
    qtype: str | None
    processes: str
    accumulation: str | None  # the format has two keys for it: passes in a step, and steps in an update
    store: str
    batch_size: int
    dtype: str
    checkpointing: bool
    offload: bool
    compile: bool
    ema: bool
    validation: bool
    masks: bool
    resume: bool

    def __str__(self):
        return "-".join(name if value is ON else str(value) for name, value in self._asdict().items() if value)


FLUX, WAN, QWEN = "flux_dev", "wan22_14b", "qwen_image_edit_2509"
ZIMAGE, KREA, FLUX2, FLUX3, QWEN21 = "zimage", "krea2", "flux2_klein_4b", "flux3_klein", "qwen_image_21"
VALUES = dict.fromkeys(Row._fields, (OFF, ON)) | {
    "model": (FLUX, WAN, QWEN, ZIMAGE, KREA, FLUX2, FLUX3, QWEN21),
    "qtype": (None, "int8", "qfloat8", "nf4", "uint3"),
    "processes": ("one", "two", "sharded"),
    "accumulation": (None, "passes", "steps"),
    "store": ("folder", "s3", "hf"),
    "batch_size": (1, 3),
    "dtype": ("bf16", "fp32"),
}
# What sharding does not go with. No row holds such a pair, as its other pairs would then not be run as they stand.
DECLINED = [*(("qtype", qtype) for qtype in VALUES["qtype"] if qtype), ("offload", ON)]

# fmt: off
ROWS = [
    # The switches: checkpointing, offload, compile, EMA, validation, masks and resume.
    Row(WAN,  None,      "sharded", None,     "folder", 3, "fp32", OFF, OFF, OFF, ON,  ON,  ON,  ON),
    Row(WAN,  None,      "two",     None,     "hf",     3, "bf16", OFF, ON,  OFF, ON,  ON,  OFF, OFF),
    Row(FLUX, None,      "sharded", "passes", "hf",     1, "fp32", OFF, OFF, OFF, OFF, OFF, ON,  OFF),
    Row(QWEN, None,      "sharded", "steps",  "s3",     3, "bf16", ON,  OFF, ON,  ON,  ON,  OFF, OFF),
    Row(QWEN, None,      "one",     None,     "folder", 3, "bf16", OFF, ON,  OFF, ON,  ON,  OFF, OFF),
    Row(WAN,  "int8",    "one",     "passes", "s3",     1, "bf16", ON,  OFF, OFF, ON,  ON,  ON,  OFF),
    Row(FLUX, "int8",    "two",     None,     "folder", 3, "fp32", OFF, ON,  OFF, OFF, OFF, OFF, OFF),
    Row(QWEN, "int8",    "one",     "steps",  "hf",     1, "bf16", ON,  ON,  ON,  OFF, OFF, ON,  ON),
    Row(FLUX, "qfloat8", "one",     None,     "s3",     1, "fp32", ON,  ON,  OFF, OFF, ON,  OFF, ON),
    Row(WAN,  "qfloat8", "two",     "passes", "hf",     3, "bf16", OFF, OFF, ON,  ON,  OFF, OFF, OFF),
    Row(QWEN, "qfloat8", "one",     "steps",  "folder", 1, "bf16", OFF, OFF, OFF, OFF, OFF, ON,  OFF),
    Row(FLUX, "nf4",     "one",     "steps",  "s3",     1, "fp32", ON,  ON,  ON,  ON,  ON,  ON,  OFF),
    Row(WAN,  "nf4",     "one",     None,     "hf",     1, "bf16", OFF, OFF, OFF, OFF, ON,  OFF, OFF),
    Row(QWEN, "nf4",     "two",     "passes", "folder", 3, "bf16", ON,  OFF, OFF, ON,  OFF, OFF, ON),
    Row(WAN,  "uint3",   "two",     "steps",  "s3",     1, "bf16", OFF, ON,  OFF, ON,  OFF, ON,  OFF),
    Row(QWEN, "uint3",   "one",     None,     "folder", 3, "fp32", ON,  OFF, ON,  OFF, ON,  OFF, OFF),
    Row(FLUX, "uint3",   "one",     "passes", "hf",     3, "bf16", OFF, ON,  OFF, ON,  OFF, OFF, ON),
    Row(ZIMAGE, None,      "sharded", "passes", "hf",     1, "fp32", ON,  OFF, OFF, OFF, ON,  OFF, OFF),
    Row(ZIMAGE, "int8",    "two",     None,     "hf",     1, "bf16", OFF, ON,  OFF, OFF, ON,  OFF, OFF),
    Row(ZIMAGE, "qfloat8", "one",     "passes", "s3",     1, "bf16", OFF, OFF, OFF, OFF, OFF, OFF, OFF),
    Row(ZIMAGE, "nf4",     "one",     "steps",  "folder", 3, "fp32", OFF, OFF, OFF, OFF, OFF, ON,  OFF),
    Row(ZIMAGE, "uint3",   "one",     "steps",  "s3",     1, "fp32", OFF, ON,  ON,  ON,  ON,  OFF, ON),
    Row(KREA,   None,      "sharded", None,     "hf",     3, "bf16", OFF, OFF, OFF, ON,  OFF, ON,  OFF),
    Row(KREA,   "int8",    "one",     "steps",  "folder", 3, "fp32", OFF, OFF, ON,  ON,  OFF, OFF, ON),
    Row(KREA,   "qfloat8", "two",     None,     "folder", 1, "bf16", ON,  OFF, OFF, ON,  ON,  OFF, OFF),
    Row(KREA,   "nf4",     "one",     None,     "s3",     1, "fp32", OFF, OFF, OFF, OFF, ON,  OFF, OFF),
    Row(KREA,   "uint3",   "one",     "passes", "hf",     1, "bf16", ON,  ON,  OFF, OFF, OFF, OFF, OFF),
    Row(FLUX2,  None,      "sharded", None,     "hf",     3, "bf16", ON,  OFF, OFF, ON,  OFF, ON,  OFF),
    Row(FLUX2,  "int8",    "one",     "passes", "s3",     1, "fp32", ON,  ON,  OFF, ON,  ON,  OFF, OFF),
    Row(FLUX2,  "qfloat8", "one",     "steps",  "s3",     1, "fp32", ON,  OFF, ON,  OFF, OFF, ON,  ON),
    Row(FLUX2,  "nf4",     "one",     "steps",  "folder", 1, "fp32", OFF, OFF, OFF, ON,  OFF, ON,  OFF),
    Row(FLUX2,  "uint3",   "two",     "steps",  "hf",     3, "fp32", ON,  OFF, OFF, OFF, OFF, ON,  OFF),
    Row(FLUX3,  None,      "sharded", "steps",  "s3",     3, "bf16", OFF, OFF, OFF, ON,  ON,  OFF, OFF),
    Row(FLUX3,  "int8",    "one",     "passes", "folder", 3, "bf16", OFF, ON,  OFF, OFF, OFF, OFF, OFF),
    Row(FLUX3,  "qfloat8", "two",     None,     "folder", 3, "fp32", OFF, ON,  OFF, OFF, OFF, OFF, OFF),
    Row(FLUX3,  "nf4",     "one",     "passes", "s3",     3, "bf16", ON,  OFF, OFF, ON,  ON,  OFF, ON),
    Row(FLUX3,  "uint3",   "one",     "steps",  "hf",     1, "bf16", ON,  ON,  ON,  OFF, ON,  ON,  OFF),
    Row(QWEN21, None,      "sharded", None,     "hf",     1, "fp32", OFF, OFF, OFF, ON,  OFF, OFF, OFF),
    Row(QWEN21, "int8",    "two",     "steps",  "s3",     1, "fp32", OFF, OFF, OFF, OFF, ON,  ON,  OFF),
    Row(QWEN21, "qfloat8", "one",     None,     "hf",     3, "fp32", OFF, ON,  OFF, OFF, ON,  ON,  ON),
    Row(QWEN21, "nf4",     "one",     "passes", "s3",     3, "bf16", OFF, OFF, OFF, ON,  OFF, ON,  OFF),
    Row(QWEN21, "uint3",   "one",     "steps",  "folder", 1, "fp32", ON,  OFF, ON,  OFF, ON,  OFF, OFF),
]
# fmt: on
