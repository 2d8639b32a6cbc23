"""The kernels that kernel_peers.py times, and their shapes.

Each function makes random inputs on the default device, and returns a call. Shapes are those of Qwen3-30B-A3B,
Qwen3.5-35B-A3B and DeepSeek-V3.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Call = Callable[[], object]

TOKENS = 8192
TOP_K = 8
BLOCK = 128  # the channels that share an FP8 scale, and what DeepGEMM pads each expert's rows to


def noise(*size: int) -> Tensor:
    return torch.randn(size, dtype=torch.bfloat16)


def cudnn_attention(heads: int, kv_heads: int, key_size: int, value_size: int, tokens: int) -> Call:
    queries = noise(1, heads, tokens, key_size)
    keys, values = (noise(1, kv_heads, tokens, size) for size in (key_size, value_size))

    def attend() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return functional.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)

    return attend


def cublas_dense(outputs: int, inputs: int) -> Call:
    return partial(functional.linear, noise(TOKENS, inputs), noise(outputs, inputs))


def fp8_noise(*size: int) -> Tensor:
    """Spans FP8's range as scaled blocks do. It draws a matrix at a time, which bounds the memory."""
    values = torch.empty(size, dtype=torch.float8_e4m3fn)
    for matrix in values.view(-1, *size[-2:]):
        matrix.copy_(noise(*size[-2:]).mul_(128).clamp_(-448, 448))
    return values


def fp8_rows(rows: int, inputs: int) -> tuple[Tensor, Tensor]:
    """The scales are stored by column, as DeepGEMM reads them. It would transpose any others in each call."""
    return fp8_noise(rows, inputs), torch.full((inputs // BLOCK, rows), 1 / 128).T


def fp8_weights(*size: int) -> tuple[Tensor, Tensor]:
    return fp8_noise(*size), torch.full((*size[:-2], size[-2] // BLOCK, size[-1] // BLOCK), 0.02 / 128)


def deepgemm_dense(outputs: int, inputs: int) -> Call:
    from deep_gemm import fp8_gemm_nt

    rows, weights = fp8_rows(TOKENS, inputs), fp8_weights(outputs, inputs)
    return partial(fp8_gemm_nt, rows, weights, noise(TOKENS, outputs), compiled_dims="nk")


def deepgemm_experts(experts: int, hidden: int, width: int) -> Call:
    """Gate and up, and then down, with even routing."""
    from deep_gemm import m_grouped_fp8_gemm_nt_contiguous as grouped

    torch.manual_seed(0)  # the number of rows picks the kernel
    counts = torch.rand(TOKENS, experts).topk(TOP_K).indices.flatten().bincount(minlength=experts)
    layout: list[int] = []  # each row's expert, or -1 for padding
    for expert, count in enumerate(counts.tolist()):
        layout += [expert] * count + [-1] * (-count % BLOCK)
    rows, owners = len(layout), torch.tensor(layout, dtype=torch.int32)
    gemms = [
        (fp8_rows(rows, inputs), fp8_weights(experts, outputs, inputs), noise(rows, outputs))
        for outputs, inputs in ((2 * width, hidden), (hidden, width))
    ]
    return lambda: [grouped(*gemm, owners) for gemm in gemms]


def flashmla_decode(heads: int, sequences: int, context: int) -> Call:
    from flash_mla import flash_mla_with_kvcache, get_mla_metadata

    page, latent, rotary = 64, 512, 64
    pages = sequences * context // page
    return partial(
        flash_mla_with_kvcache,
        q=noise(sequences, 1, heads, latent + rotary),
        k_cache=noise(pages, page, 1, latent + rotary),
        block_table=torch.randperm(pages).int().view(sequences, -1),
        cache_seqlens=torch.tensor([context] * sequences, dtype=torch.int32),
        head_dim_v=latent,
        tile_scheduler_metadata=get_mla_metadata()[0],  # filled in by the first call
        causal=True,
        use_legacy=True,  # the kernels for dense attention
    )


def fla_gated_delta_rule(heads: int, size: int, tokens: int) -> Call:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return partial(
        chunk_gated_delta_rule,
        **{name: noise(1, tokens, heads, size) for name in "qkv"},
        g=torch.empty(1, tokens, heads).uniform_(-0.1, 0),
        beta=noise(1, tokens, heads).sigmoid(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )


@dataclass(frozen=True)
class Peer:
    module: str
    package: str
    compiles: bool = False  # at its first call, into a cache on disk


PEERS = {
    "cudnn": Peer("torch", "torch"),
    "cublas": Peer("torch", "torch"),
    "deepgemm": Peer("deep_gemm", "sgl-deep-gemm", compiles=True),
    "flashmla": Peer("flash_mla", "sgl-flash-mla"),
    "fla": Peer("fla", "fla-core", compiles=True),
}


@dataclass(frozen=True)
class Case:
    name: str  # of the benchmark in the package cuda
    peer: str
    prepare: Callable[..., Call]
    shape: tuple[int, ...]
    layers: int = 1  # that a call goes through, each with its own inputs, as in the benchmark


DENSE = [(5120, 2048), (2048, 4096), (24576, 1536), (7168, 16384), (36864, 7168)]
CASES = [
    Case("PrefillAttention/32x128/8192", "cudnn", cudnn_attention, (32, 4, 128, 128, 8192), layers=2),
    Case("PrefillAttention/16x256/8192", "cudnn", cudnn_attention, (16, 2, 256, 256, 8192), layers=2),
    Case("MLAPrefill/128/8192", "cudnn", cudnn_attention, (128, 128, 192, 128, 8192), layers=2),
    Case("MLAPrefill/128/32768", "cudnn", cudnn_attention, (128, 128, 192, 128, 32768), layers=2),
    *(Case(f"Dense/bf16/{n}x{k}", "cublas", cublas_dense, (n, k)) for n, k in DENSE),
    *(Case(f"Dense/fp8/{n}x{k}", "deepgemm", deepgemm_dense, (n, k)) for n, k in DENSE),
    Case("Experts/fp8/128x2048x768", "deepgemm", deepgemm_experts, (128, 2048, 768)),
    Case("Experts/fp8/256x7168x2048", "deepgemm", deepgemm_experts, (256, 7168, 2048)),
    Case("MLADecode/128/16x8192", "flashmla", flashmla_decode, (128, 16, 8192), layers=4),
    Case("MLADecode/128/128x4096", "flashmla", flashmla_decode, (128, 128, 4096), layers=4),
    Case("MLADecode/16/32x8192", "flashmla", flashmla_decode, (16, 32, 8192), layers=4),
    Case("GatedDelta/32x128/8192", "fla", fla_gated_delta_rule, (32, 128, 8192), layers=4),
]
