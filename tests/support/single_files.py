"""Single files as ComfyUI's users share them, made from a diffusers transformer.

The names here are written from the makers' side. They use neither lorapod's code nor diffusers' converters.
"""

import hashlib
import json
import math
import re
from http.server import BaseHTTPRequestHandler

import diffusers
import safetensors.torch
import torch
from accelerate import init_empty_weights

from lorapod.models import MODELS
from lorapod_trainer.families import family_of
from tests.support.server import Server

TOKEN = "t0ken-of-the-user"
SIGNATURE = "s1gnature-of-the-site"
PREFIX = "model.diffusion_model."
FORMATS = ("bf16", "fp16", "e4m3", "e5m2", "scaled_fp8", "comfy_quant", "quantization_metadata", "fp8_rows")
_FLUX = {
    r"^x_embedder": "img_in",
    r"^context_embedder": "txt_in",
    r"^(time_\w+\.)?timestep_embedder": "time_in",
    r"^time_\w+\.guidance_embedder": "guidance_in",
    r"^time_text_embed.text_embedder": "vector_in",
    r"_in.linear_1": "_in.in_layer",
    r"_in.linear_2": "_in.out_layer",
    r"^proj_out": "final_layer.linear",
    r"^norm_out.linear": "final_layer.adaLN_modulation.1",
    r"^transformer_blocks": "double_blocks",
    r"^single_transformer_blocks": "single_blocks",
    r"(modulation[\w.]*)\.linear": r"\1.lin",
}
_FLUX_BLOCKS = {
    r"(single_blocks.\d+).attn.norm_q.weight": r"\1.norm.query_norm.scale",
    r"(single_blocks.\d+).attn.norm_k.weight": r"\1.norm.key_norm.scale",
    r"(single_blocks.\d+).(attn.to_[qkv]|proj_mlp|attn.to_qkv_mlp_proj)\.": r"\1.linear1.",
    r"(single_blocks.\d+).(proj_out|attn.to_out)": r"\1.linear2",
    r"\.norm\.linear": ".modulation.lin",
    r"norm1\.linear": "img_mod.lin",
    r"norm1_context.linear": "txt_mod.lin",
    r"attn.to_[qkv]\.": "img_attn.qkv.",
    r"attn.add_[qkv]_proj": "txt_attn.qkv",
    r"attn.to_out.0": "img_attn.proj",
    r"attn.to_add_out": "txt_attn.proj",
    r"attn.norm_q.weight": "img_attn.norm.query_norm.scale",
    r"attn.norm_k.weight": "img_attn.norm.key_norm.scale",
    r"attn.norm_added_q.weight": "txt_attn.norm.query_norm.scale",
    r"attn.norm_added_k.weight": "txt_attn.norm.key_norm.scale",
    r"\.ff\.": ".img_mlp.",
    r"\.ff_context\.": ".txt_mlp.",
    r"_mlp.(net.0.proj|linear_in)": "_mlp.0",
    r"_mlp.(net.2|linear_out)": "_mlp.2",
}
_RENAMES = {
    "flux": _FLUX | _FLUX_BLOCKS,
    "flux2": _FLUX | _FLUX_BLOCKS,
    "flux3": {r"^x_embedders": "emb_in", r"^mode_blocks": "content_mode_blocks"}
    | _FLUX
    | {
        r"^final_layer": "final_layer.image",
        r"attn.to_([qkv])\.": r"\1_proj.",
        r"attn.to_out.0": "attn_out",
        r"attn.norm_q.weight": "norm.query_norm.scale",
        r"attn.norm_k.weight": "norm.key_norm.scale",
        r"ff.linear_": "mlp_",
    },
    "krea2": {
        r"^img_in": "first",
        r"^time_embed.linear_1": "tmlp.0",
        r"^time_embed.linear_2": "tmlp.2",
        r"^time_mod_proj": "tproj.1",
        r"^txt_in.norm.weight": "txtmlp.0.scale",
        r"^txt_in.linear_1": "txtmlp.1",
        r"^txt_in.linear_2": "txtmlp.3",
        r"^text_fusion": "txtfusion",
        r"^transformer_blocks": "blocks",
        r"^final_layer.norm.weight": "last.norm.scale",
        r"^final_layer.scale_shift_table": "last.modulation.lin",
        r"^final_layer": "last",
        r"to_([qkv])\.": r"w\1.",
        r"to_out.0": "wo",
        r"to_gate": "gate",
        r"norm_([qk]).weight": r"qknorm.\1norm.scale",
        r"\.ff\.": ".mlp.",
        r"norm1.weight": "prenorm.scale",
        r"norm2.weight": "postnorm.scale",
        r"scale_shift_table": "mod.lin",
    },
    "qwen": {},
    "qwen21": {r"img_mlp.(gate_layer|proj)": "img_mlp.gate_up"},
    "wan": {
        r"^condition_embedder.(time|text)_embedder.linear_1": r"\1_embedding.0",
        r"^condition_embedder.(time|text)_embedder.linear_2": r"\1_embedding.2",
        r"^condition_embedder.time_proj": "time_projection.1",
        r"^scale_shift_table": "head.modulation",
        r"^proj_out": "head.head",
        r"scale_shift_table": "modulation",
        r"attn1": "self_attn",
        r"attn2": "cross_attn",
        r"to_([qkv])\.": r"\1.",
        r"to_out.0": "o",
        r"ffn.net.0.proj": "ffn.0",
        r"ffn.net.2": "ffn.2",
        r"norm2": "norm3",
    },
    "zimage": {
        r"^all_(\w+)\.2-1": r"\1",
        r"to_[qkv]\.": "qkv.",
        r"to_out.0": "out",
        r"attention.norm_([qk])": r"attention.\1_norm",
    },
}
_FUSING_ORDER = ("to_q", "add_q", "to_k", "add_k", "to_v", "add_v", "proj_mlp", "gate_layer", "img_mlp.proj")


def native_tensors(model, tensors):
    """Give a diffusers transformer's tensors the names and shapes of the makers' own code."""
    parts = {}
    for name in sorted(tensors, key=lambda name: [word not in name for word in _FUSING_ORDER]):
        tensor = tensors[name]
        for pattern, replacement in _RENAMES[model.family].items():
            name = re.sub(pattern, replacement, name)
        if model.family.startswith("flux") and "adaLN_modulation" in name:  # shift first, and then scale
            tensor = torch.cat(tensor.chunk(2)[::-1])
        if name.endswith(".mod.lin"):
            tensor = tensor.flatten()
        parts.setdefault(name, []).append(tensor)
    return {name: torch.cat(rows) for name, rows in parts.items()}


def in_format(tensors, name):
    """Return the tensors and metadata of a file in one of FORMATS, and the bf16 weights that they stand for."""
    plain = {"bf16": torch.bfloat16, "fp16": torch.float16, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
    if name in plain:
        stored = {key: tensor.to(plain[name]) for key, tensor in tensors.items()}
        return stored, {}, {key: tensor.bfloat16() for key, tensor in stored.items()}
    stored = {key: tensor.bfloat16() for key, tensor in tensors.items()}
    meant = dict(stored)
    layers = [key.removesuffix(".weight") for key in tensors if key.endswith(".weight") and tensors[key].ndim == 2]
    settings = {"format": "float8_e4m3fn"}
    for layer in layers:
        weight = tensors[f"{layer}.weight"].float()
        scale = (weight.abs().amax(1) if name == "fp8_rows" else weight.abs().max()) / 400
        stored[f"{layer}.weight"] = (weight / scale.reshape(-1, 1)).to(torch.float8_e4m3fn)
        meant[f"{layer}.weight"] = stored[f"{layer}.weight"].bfloat16() * scale.reshape(-1, 1).bfloat16()
        if name == "scaled_fp8":
            stored |= {f"{layer}.scale_weight": scale, f"{layer}.scale_input": torch.tensor(3.0)}
        else:
            stored |= {f"{layer}.weight_scale": scale, f"{layer}.input_scale": torch.tensor(3.0)}
        if name == "comfy_quant":
            stored[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)
    if name == "scaled_fp8":
        stored["scaled_fp8"] = torch.zeros(0, dtype=torch.float8_e4m3fn)
    if name == "quantization_metadata":
        return stored, {"_quantization_metadata": json.dumps({"layers": dict.fromkeys(layers, settings)})}, meant
    return stored, {}, meant


def folder_tensors(folder):
    return {
        name: tensor
        for shard in folder.glob("*.safetensors")
        for name, tensor in safetensors.torch.load_file(shard).items()
    }


def save_tensors(path, tensors, transformer_folder, metadata=None):
    """Save a tiny transformer. No shape shows its small position encoding, so its config goes into the metadata."""
    config = json.loads((transformer_folder / "config.json").read_text())
    metadata = {**(metadata or {}), "config": json.dumps({"transformer": config})}
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, metadata)
    return path


def save_single_file(path, key, transformer_folder, file_format="bf16", prefix=""):
    """Save a tiny transformer with native names. With a prefix, it is an all-in-one checkpoint."""
    tensors, metadata, _ = in_format(native_tensors(MODELS[key], folder_tensors(transformer_folder)), file_format)
    tensors = {prefix + name: tensor for name, tensor in tensors.items()}
    if prefix:
        tensors["vae.decoder.conv_in.weight"] = torch.ones(2, 2)
        tensors["text_encoders.t5xxl.transformer.shared.weight"] = torch.ones(2, 2, dtype=torch.int8)
    return save_tensors(path, tensors, transformer_folder, metadata)


def full_width_header(key, file_format="BF16", blocks=1, **config):
    """Return the first bytes and the size of a native file with the stock widths and few blocks. It has no data."""
    model = MODELS[key]
    depths = dict.fromkeys(family_of(model).depth_keys, blocks)
    with init_empty_weights():
        transformer = getattr(diffusers, model.transformer_class).from_config(model.stock_config | depths | config)
    tensors = native_tensors(model, dict(transformer.named_parameters()))
    return header_of({name: (file_format, tensor.shape) for name, tensor in tensors.items()})


def header_of(tensors):
    """Return the first bytes and the size of a file. `tensors` maps names to their dtype and shape."""
    entries = {}
    end = 0
    for name, (dtype, shape) in tensors.items():
        size = math.prod(shape) * {"F32": 4, "BF16": 2}.get(dtype, 1)
        entries[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text, 8 + len(text) + end


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        path = self.path.partition("?")[0]
        if server.status:
            return self._reply(server.status, {"Content-Length": 0})
        if path.startswith("/api/"):
            return self._reply(307, {"Location": f"/files/{path.rpartition('/')[2]}?Signature={SIGNATURE}"})
        server.seen.append(self.headers)
        content = server.files[path.removeprefix("/files/")]
        data, size = content if isinstance(content, tuple) else (content, len(content))
        etag = f'"{hashlib.sha256(data).hexdigest()}"'
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        is_part = wanted and server.takes_ranges and self.headers.get("If-Range", etag) == etag
        start, stop = (int(wanted[1]), min(size, int(wanted[2] or size) + 1)) if is_part else (0, size)
        headers = {"ETag": etag, "Content-Length": stop - start}
        if is_part:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        self._reply(206 if is_part else 200, headers)
        if wanted and wanted[2]:
            return self.wfile.write(data[start:stop].ljust(min(stop - start, 2**22), b"\0"))
        server.downloads.append(start)
        return self.wfile.write(data[start : server.breaks_at])

    def _reply(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *args):
        pass


class ModelSite(Server):
    """Shares files as Civitai does: a link has a token and no file name, and redirects to a signed one."""

    def __init__(self):
        self.files = {}  # by id: the bytes, or the result of `header_of`
        self.seen = []  # the headers of each request for a file
        self.downloads = []  # where each request for the rest of a file began
        self.status = None
        self.breaks_at = None
        self.takes_ranges = True
        super().__init__(_Handler)

    def share(self, content, file_id="1", token=TOKEN):
        self.files[file_id] = content
        return f"{self.url}/api/download/models/{file_id}?type=Model&token={token}"
