"""Writes small checkpoints in each library's layout, from random codes, and says which weights they stand for."""

import json
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import save_file

# No width is a multiple of 32, so last groups and blocks are short.
CONFIG = {"model_type": "llama", "vocab_size": 96, "hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 1}
CONFIG |= {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 8, "attention_bias": True}
ATTENTION = {"q": (48, 48), "k": (24, 48), "v": (24, 48), "o": (48, 48)}
MLP = {"gate": (72, 48), "up": (72, 48), "down": (48, 72)}
LAYERS = {f"model.layers.0.self_attn.{name}_proj": shape for name, shape in ATTENTION.items()}
LAYERS |= {f"model.layers.0.mlp.{name}_proj": shape for name, shape in MLP.items()} | {"lm_head": (96, 48)}


def words(fields, bits, places=None):
    """int32 words along the last axis, lowest bits first."""
    fields = np.pad(fields.numpy(), ((0, 0), (0, -fields.shape[1] % (32 // bits)))).reshape(len(fields), -1, 32 // bits)
    sums = sum(fields[..., place] << (bits * i) for i, place in enumerate(places or range(32 // bits)))
    return torch.from_numpy(sums.astype(np.uint32).view(np.int32))


@dataclass
class Integers:
    layout: str
    bits: int = 4
    group_size: int = 32
    sym: bool = False
    act_order: bool = False

    def __call__(self, rows, columns):
        bits, middle = self.bits, 2 ** (self.bits - 1)
        group_of = torch.arange(columns) // (columns if self.group_size == -1 else self.group_size)
        by_group = (rows, int(group_of[-1]) + 1)
        group_of = group_of[torch.randperm(columns)] if self.act_order else group_of
        codes, scales = torch.randint(2**bits, (rows, columns)), ((torch.rand(by_group) + 1) / 2 ** (bits + 2)).half()
        zeros = torch.full(by_group, middle) if self.sym else torch.randint(2**bits, by_group)
        if self.layout.startswith("gptq"):
            ones = words(torch.ones_like(zeros.T), bits) * (self.layout == "gptq")
            stored = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T, bits) - ones}
            stored |= {"scales": scales.T, "g_idx": group_of.int()}
        elif self.layout == "awq":
            places = [0, 2, 4, 6, 1, 3, 5, 7]
            stored = {"qweight": words(codes.T, 4, places), "qzeros": words(zeros.T, 4, places), "scales": scales.T}
        elif self.layout == "pack-quantized":
            stored = {"weight_packed": words(codes, bits), "weight_shape": torch.tensor([rows, columns])}
            stored |= {"weight_scale": scales} | ({} if self.sym else {"weight_zero_point": words(zeros.T, bits).T})
            stored |= {"weight_g_idx": group_of.int()} if self.act_order else {}
        else:
            stored = {"weight": (codes - middle).char(), "weight_scale": scales}
            stored |= {} if self.sym else {"weight_zero_point": (zeros - middle).char()}
        return stored, scales.float()[:, group_of] * (codes - zeros[:, group_of])


@dataclass
class Floats:
    block: tuple[int, int] | None  # None has one scale
    scale_name: str = "weight_scale"

    def __call__(self, rows, columns):
        height, width = self.block or (rows, columns)
        codes = (torch.randn(rows, columns) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
        scales = (torch.rand(-(-rows // height), -(-columns // width)) + 0.5) / 500
        stored = {"weight": codes, self.scale_name: scales if self.block else scales[0, 0]}
        return stored, codes.float() * torch.kron(scales, torch.ones(height, width))[:rows, :columns]


def gptq(bits=4, group_size=32, **fields):
    return {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": False, "desc_act": False} | fields


def compressed(container, fields=None, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "int"} | weights}}
    described = {"quant_method": "compressed-tensors", "format": container, "config_groups": groups}
    return described | {"ignore": ["lm_head"]} | (fields or {})


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 24, "zero_point": True, "version": "GEMM"}
DYNAMIC = {r"-:.*\.k_proj": {}, r"+:.*\.up_proj": {"bits": 8, "group_size": 16}}
# Each has a quantization_config, its layers' writer, and any layers that have another or none.
FORMATS = {
    "gptq": (gptq(), Integers("gptq"), {}),
    "gptq, act-order": (gptq(sym=True, desc_act=True), Integers("gptq", sym=True, act_order=True), {}),
    "gptq, 8 bits a row": (gptq(8, -1), Integers("gptq", 8, -1), {}),
    "gptq 2, odd groups": (gptq(4, 7, checkpoint_format="gptq_v2"), Integers("gptq_v2", 4, 7), {}),
    "gptq 2, dynamic": (
        gptq(format="gptq_v2", dynamic=DYNAMIC, lm_head=True),
        Integers("gptq_v2"),
        {"k_proj": None, "up_proj": Integers("gptq_v2", 8, 16), "lm_head": Integers("gptq_v2")},
    ),
    "awq": (AWQ | {"modules_to_not_convert": ["gate_proj"]}, Integers("awq", 4, 24), {"gate_proj": None}),
    "packed, act-order": (
        compressed("pack-quantized", num_bits=4, strategy="group", group_size=24, symmetric=False, actorder="group"),
        Integers("pack-quantized", 4, 24, act_order=True),
        {},
    ),
    "packed, 8 bits": (compressed("pack-quantized", strategy="channel"), Integers("pack-quantized", 8, -1, True), {}),
    "int8": (compressed("int-quantized", strategy="channel", symmetric=False), Integers("int", 8, -1), {}),
    "int4 in bytes": (compressed("int-quantized", num_bits=4, group_size=8), Integers("int", 4, 8, True), {}),
    "fp8 a row": (compressed("float-quantized", type="float", strategy="channel"), Floats((1, 72)), {}),
    "fp8 a matrix": ({"quant_method": "fp8", "activation_scheme": "static"}, Floats(None), {}),
    "block fp8": ({"quant_method": "fp8", "weight_block_size": [16, 32]}, Floats((16, 32), "weight_scale_inv"), {}),
}


def write_quantised(folder, name, **extra_tensors):
    """Returns the float32 weights of the same model."""
    torch.manual_seed(0)
    described, usual, exceptions = FORMATS[name]
    norms = ("model.norm", "model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm")
    plain = {f"{norm}.weight": 1 + torch.randn(48) / 5 for norm in norms}
    plain |= {f"{layer}.bias": torch.randn(rows) / 5 for layer, (rows, _) in LAYERS.items() if "attn" in layer}
    plain["model.embed_tokens.weight"] = torch.randn(96, 48)
    tensors = plain | extra_tensors
    for layer, shape in LAYERS.items():
        write = ({"lm_head": None} | exceptions).get(layer.rpartition(".")[2], usual)
        weight = torch.randn(shape) / 5
        stored, plain[f"{layer}.weight"] = write(*shape) if write else ({"weight": weight}, weight)
        tensors |= {f"{layer}.{part}": tensor.contiguous() for part, tensor in stored.items()}
    save_file(tensors, folder / "model.safetensors")
    write_config(folder, quantization_config=described)
    return plain


def write_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(CONFIG | fields))
    return folder
