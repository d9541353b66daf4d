"""What the names in ostris/ai-toolkit's job files mean, where no row of the model table says it."""

# The architectures that lorapod does not train, by their `arch`.
OTHER_ARCHES = {
    "ace_step_15": "ACE-Step 1.5",
    "ace_step_15_xl": "ACE-Step 1.5 XL",
    "anima": "Anima",
    "auraflow": "AuraFlow",
    "boogu_image": "Boogu Image",
    "boogu_image_edit": "Boogu Image Edit",
    "chroma": "Chroma",
    "ernie_image": "ERNIE-Image",
    "flex1": "Flex.1",
    "flex2": "Flex.2",
    "flux2": "FLUX.2 [dev]",
    "flux_kontext": "FLUX.1 Kontext",
    "hidream": "HiDream",
    "hidream_e1": "HiDream E1",
    "hidream_o1": "HiDream-O1",
    "ideogram4": "Ideogram 4",
    "ltx2": "LTX-2",
    "ltx2.3": "LTX-2.3",
    "ltx2.5": "LTX-2.5",
    "lumina2": "Lumina 2",
    "mageflow": "Mage-Flow",
    "mageflow_edit": "Mage-Flow Edit",
    "ming_image": "Ming-Image",
    "minimax_h3": "MiniMax-H3",
    "minimax_h3_ref2va": "MiniMax-H3 Ref2V",
    "nucleus_image": "Nucleus-Image",
    "omnigen2": "OmniGen2",
    "pixart": "PixArt",
    "pixart_sigma": "PixArt-Sigma",
    "prx_pixel": "PRXPixel",
    "sd1": "Stable Diffusion 1.5",
    "sd15": "Stable Diffusion 1.5",
    "sd2": "Stable Diffusion 2",
    "sd3": "Stable Diffusion 3",
    "sdxl": "Stable Diffusion XL (SDXL)",
    "ssd": "SSD-1B",
    "vega": "Segmind Vega",
    "wan21_i2v": "Wan 2.1 I2V",
    "wan22_5b": "Wan 2.2 TI2V 5B",
    "zeta_chroma": "Zeta Chroma",
    "zimage_l2p": "Z-Image L2P",
}

# The older keys that select one of those architectures.
ARCH_BY_FLAG = {
    "is_v2": "sd2",
    "is_v3": "sd3",
    "is_ssd": "ssd",
    "is_vega": "vega",
    "is_xl": "sdxl",
    "is_pixart_sigma": "pixart_sigma",
    "is_pixart": "pixart",
    "is_auraflow": "auraflow",
    "is_lumina2": "lumina2",
}

# The variants that lorapod would train wrongly: what each asks for, and what to do instead.
_KREA_EDITS = (
    "Krea 2 takes no control images here. To train an edit, choose a model that does, such as qwen_image_edit_2511."
)
REFUSED_VARIANTS = {
    "krea2:turbo": (
        "Krea 2 Turbo with a training adapter",
        "Set arch to krea2 and name_or_path to krea/Krea-2-Raw, and remove assistant_lora_path. A LoRA that is trained "
        "on Raw is meant to be used on Turbo.",
    ),
    "krea2:o_edit": ("Edit training on Krea 2", _KREA_EDITS),
    "krea2:o_edit_turbo": ("Edit training on Krea 2 Turbo", _KREA_EDITS),
}

# The variants that are fine-tunes, each with the key of the model that is trained in the same way.
FINE_TUNE_VARIANTS = {
    "zimage:deturbo": "zimage",  # Turbo with its distillation undone: it uses guidance, and needs no training adapter
}
