"""Packs a matrix in each quantised layout that shunt reads, with that layout's own tools.

FP8 needs only transformers, and the others compressed-tensors, ModelOpt, AutoRound, autoawq or auto-gptq. The last
three do not import beside a current transformers, and need not: only the modules that pack are loaded.

    pip install compressed-tensors nvidia-modelopt accelerate datasets py-cpuinfo
    BUILD_CUDA_EXT=0 pip install --no-deps auto-round autoawq auto-gptq
"""

import importlib
import importlib.util
import re
import sys
import zlib
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

# A packer takes float32 weights and a quantization_config with their name. It returns the stored tensors by the
# suffixes of their names, and the weights that those stand for.
Packed = tuple[dict[str, Tensor], Tensor]
Packer = Callable[[Tensor, dict[str, Any]], Packed]

STATIC_INPUT_SCALE = torch.tensor(16 / 448)


def import_alone(name: str) -> Any:
    """Imports a module without running the __init__ of the packages above it."""
    parts = name.split(".")
    for parent in (".".join(parts[:n]) for n in range(1, len(parts))):
        if parent not in sys.modules:
            spec = importlib.util.find_spec(parent)
            if spec is None:
                raise SystemExit(f"{parent} is not installed")
            sys.modules[parent] = ModuleType(parent)
            sys.modules[parent].__path__ = list(spec.submodule_search_locations or [])
    return importlib.import_module(name)


def as_linear(weight: Tensor) -> Any:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, dtype=torch.float16)
    linear.weight.copy_(weight)
    return linear


def fp8(weight: Tensor, config: dict[str, Any]) -> Packed:
    """transformers packs only whole blocks, so it gets them filled with zeros, which change no scale."""
    rows, depth = weight.shape
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=SimpleNamespace(**{"scale_fmt": "float"} | config)))
    stored = quantizer.convert({"m.weight": nn.functional.pad(weight, (0, -depth % 128, 0, -rows % 128))})
    values, scales = stored["m.weight"][:rows, :depth], stored["m.weight_scale_inv"]
    restored = values.float() * scales.float().repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :depth]
    return {".weight": values, ".weight_scale_inv": scales}, restored


def fp8_tensor(weight: Tensor, _: dict[str, Any]) -> Packed:
    """Without a size for blocks, transformers takes the whole tensor."""
    settings = SimpleNamespace(scale_fmt="float", weight_block_size=None)
    stored = Fp8Quantize(SimpleNamespace(quantization_config=settings)).convert({"m.weight": weight})
    values, scale = stored["m.weight"], stored["m.weight_scale_inv"].squeeze()
    parts = {".weight": values, ".weight_scale_inv": scale, ".activation_scale": STATIC_INPUT_SCALE}
    return parts, values.float() * scale


def compress(weight: Tensor, scheme: Any, layout: str) -> Packed:
    """Has compressed-tensors choose scales from each block's range, pack, and unpack."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, weight = scheme.weights, weight.bfloat16()
    band, group = args.block_structure or (1, args.group_size or weight.shape[1])
    padded = nn.functional.pad(weight, (0, -weight.shape[1] % group, 0, -weight.shape[0] % band))
    blocks = padded.unflatten(0, (-1, band)).unflatten(2, (-1, group))
    least, most = (
        (weight.amin(), weight.amax()) if args.strategy == "tensor" else (blocks.amin((1, 3)), blocks.amax((1, 3)))
    )
    whole = {"weight_global_scale": generate_gparam(weight.amin(), weight.amax())} if "nvfp4" in layout else {}
    scale, zero = calculate_qparams(least, most, args, *whole.values())
    compressor = BaseCompressor.get_value_from_registry(layout)
    stored = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero} | whole, scheme)
    exact = stored | {"weight_scale": stored["weight_scale"].float()} if "fp4" not in layout else stored
    return {f".{name}": tensor for name, tensor in stored.items()}, compressor.decompress(exact, scheme)["weight"]


def compressed_tensors(weight: Tensor, config: dict[str, Any]) -> Packed:
    from compressed_tensors.quantization import QuantizationScheme

    return compress(weight, QuantizationScheme(**config["config_groups"]["group_0"]), config["format"])


def mxfp4(weight: Tensor, _: dict[str, Any]) -> Packed:
    """Takes [experts, inputs, outputs]. compressed-tensors packs them, and transformers' reader for gpt-oss unpacks."""
    from compressed_tensors.quantization import preset_name_to_scheme

    experts, depth, rows = weight.shape
    scheme = preset_name_to_scheme("MXFP4A16", ["Linear"])
    stored, _restored = compress(weight.mT.flatten(0, 1), scheme, "mxfp4-pack-quantized")
    blocks = stored[".weight_packed"].view(experts, rows, depth // 32, 16)
    scales = stored[".weight_scale"].view(experts, rows, depth // 32)
    return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def deepseek_fp4(weight: Tensor, _: dict[str, Any]) -> Packed:
    """compressed-tensors packs an expert, and transformers' reader for DeepSeek-V4 unpacks it."""
    from compressed_tensors.quantization import preset_name_to_scheme

    stored, _restored = compress(weight, preset_name_to_scheme("MXFP4A16", ["Linear"]), "mxfp4-pack-quantized")
    values, scales = stored[".weight_packed"].view(torch.int8), stored[".weight_scale"].view(torch.float8_e8m0fnu)
    restored = Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)
    return {".weight": values, ".weight_scale_inv": scales}, restored


def round_to_groups(weight: Tensor, group: int, symmetric: bool, bits: int = 4) -> tuple[Tensor, Tensor, Tensor]:
    """Returns AutoGPTQ's rounding of the weights, and its scales and zero points, [rows, groups]."""
    quantizer = import_alone("auto_gptq.quantization.quantizer").Quantizer()
    quantizer.configure(bits, perchannel=True, sym=symmetric)
    quantizer.find_params(weight.reshape(-1, group), weight=True)
    quantizer.scale = quantizer.scale.half().float()
    rounded = quantizer.quantize(weight.reshape(-1, group)).view_as(weight)
    return rounded, quantizer.scale.view(len(weight), -1), quantizer.zero.view(len(weight), -1)


def gptq(weight: Tensor, config: dict[str, Any]) -> Packed:
    (rows, depth), bits, group = weight.shape, config["bits"], config["group_size"]
    if not config["desc_act"]:
        rounded, scales, zeros = round_to_groups(weight, group, config["sym"], bits)
        kind, groups = "qlinear_cuda_old", None
    else:  # Calibration orders the channels by their activity, so projections of one input agree.
        seed = zlib.crc32(re.sub(r"([qkv]_proj|w[13])\.weight$", "", config["name"]).encode())
        order = torch.randperm(depth, generator=torch.Generator().manual_seed(seed))
        rounded, scales, zeros = round_to_groups(weight[:, order], group, config["sym"], bits)
        rounded, kind, groups = rounded[:, order.argsort()], "qlinear_cuda", (order.argsort() // group).int()
    packed = import_alone(f"auto_gptq.nn_modules.qlinear.{kind}").QuantLinear(bits, group, depth, rows, bias=False)
    packed.pack(as_linear(rounded), scales, zeros, groups)
    return {f".{name}": tensor for name, tensor in packed.state_dict().items()}, rounded


def auto_round(weight: Tensor, config: dict[str, Any]) -> Packed:
    """Its symmetric rounding gives a group's extreme the least integer, so scales may be negative."""
    (rows, depth), bits, group = weight.shape, config["bits"], config["group_size"]
    rounded, scales, zero = import_alone("auto_round.data_type.int").quant_tensor_sym(weight, bits, group)
    packed = import_alone("auto_round_extension.torch.qlinear_torch_zp").QuantLinear(bits, group, depth, rows, False)
    packed.pack(as_linear(rounded), scales.view(rows, -1), zero, device="cpu")
    return {f".{name}": tensor for name, tensor in packed.state_dict().items()}, rounded


def modelopt(weight: Tensor, config: dict[str, Any]) -> Packed:
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor

    algorithm = config["quant_algo"]
    if algorithm.endswith("NVFP4"):
        packed, scale, tensor_scale = NVFP4QTensor.quantize(weight, 16)
        restored = packed.dequantize(scale=scale, double_scale=tensor_scale, block_sizes={-1: 16})
        stored = {".weight_scale": scale, ".weight_scale_2": tensor_scale}
    else:
        by_row = {"axis": 0} if algorithm == "FP8_PER_CHANNEL_PER_TOKEN" else {}
        packed, scale = (MXFP8QTensor if algorithm == "MXFP8" else FP8QTensor).quantize(weight, **by_row)
        restored, stored = packed.dequantize(scale=scale), {".weight_scale": scale.squeeze()}
    if algorithm in ("FP8", "NVFP4"):
        stored[".input_scale"] = STATIC_INPUT_SCALE
    return stored | {".weight": packed._quantized_data}, restored


def awq(weight: Tensor, config: dict[str, Any]) -> Packed:
    group = config["group_size"]
    rounded, scales, zeros = round_to_groups(weight, group, symmetric=False)
    module = import_alone("awq.modules.linear.gemm")
    packed = module.WQLinear_GEMM.from_linear(as_linear(rounded), 4, group, scales=scales.T, zeros=zeros.T)
    restored = module.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group).T
    return {f".{name}": tensor for name, tensor in packed.state_dict().items()}, restored


PACKERS: dict[str, Packer] = {
    "fp8": fp8,
    "fp4": deepseek_fp4,
    "mxfp4": mxfp4,
    "compressed-tensors": compressed_tensors,
    "gptq": gptq,
    "awq": awq,
    "fp8-tensor": fp8_tensor,
    "auto-round": auto_round,
    "modelopt": modelopt,
}


def cast_rows_to_fp8(rows: Tensor) -> Tensor:
    """Returns rows as an FP8 matrix sees them: each 128 channels scaled so that the largest is 448, and rounded."""
    blocks = nn.functional.pad(rows.float(), (0, -rows.shape[-1] % 128)).unflatten(-1, (-1, 128))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    restored = (blocks / scales).to(torch.float8_e4m3fn).float() * scales
    return restored.flatten(-2)[..., : rows.shape[-1]].to(rows.dtype)


def round_rows_to_int8(rows: Tensor) -> Tensor:
    """Rounds each 32 channels to 8 bits of their largest, as products with integer weights may."""
    groups = rows.float().unflatten(-1, (-1, 32))
    steps = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((groups / steps).round() * steps).flatten(-2).to(rows.dtype)


class RoundedInputs(TorchFunctionMode):  # type: ignore[misc]
    """Rounds the inputs of every product with one of the given weights, or with a slice of one."""

    def __init__(self, weights: list[Tensor], rounding: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.weights = weights
        self.rounding = rounding

    def __enter__(self) -> Any:
        self.storages = {weight.untyped_storage().data_ptr() for weight in self.weights}  # a change of type moves them
        return super().__enter__()

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a function that always runs in this mode."""

        def rounded(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return rounded

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (nn.functional.linear, torch.bmm) and args[1].untyped_storage().data_ptr() in self.storages:
            args = (self.rounding(args[0]), *args[1:])
        return function(*args, **(kwargs or {}))
