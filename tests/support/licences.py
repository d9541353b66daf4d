"""Each model's licence, written down apart from the model table."""

from typing import NamedTuple


class Licence(NamedTuple):
    name: str
    on_the_hub: str
    commercial_use: str
    words: str  # a part of what users are told
    gated: bool


_APACHE = Licence("Apache-2.0", "apache-2.0", "yes", "Commercial use is allowed.", gated=False)
_FORBIDDEN = ("no", "Commercial use is not allowed.")
LICENCES = {
    "wan21_1b": _APACHE,
    "wan21_14b": _APACHE,
    "wan22_14b": _APACHE,
    "wan22_14b_i2v": _APACHE,
    "qwen_image": _APACHE,
    "qwen_image_2512": _APACHE,
    "qwen_image_edit": _APACHE,
    "qwen_image_edit_2509": _APACHE,
    "qwen_image_edit_2511": _APACHE,
    "qwen_image_21": Licence("Qwen Research License", "qwen-research", *_FORBIDDEN, gated=False),
    "zimage": _APACHE,
    "zimage_turbo": _APACHE,
    "flux_dev": Licence(
        "FLUX.1 [dev] Non-Commercial License", "flux-1-dev-non-commercial-license", *_FORBIDDEN, gated=True
    ),
    "flux_schnell": _APACHE._replace(gated=True),
    "flux2_klein_4b": _APACHE,
    "flux2_klein_9b": Licence("FLUX Non-Commercial License", "flux-non-commercial-license", *_FORBIDDEN, gated=True),
    "flux3_klein": Licence("FLUX Kommunity License", "flux-kommunity-license", "limited", "US$5M", gated=True),
    "krea2": Licence("Krea 2 Community License", "krea-2-community-license", "limited", "US$1M", gated=True),
}
