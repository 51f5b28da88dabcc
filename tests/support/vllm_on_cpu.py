"""Lets vLLM's wheel for CUDA run on a CPU: its own CPU platform, with plain PyTorch for the kernels that it lacks.

vLLM loads this through two entry points. It is enough for greedy decoding with full causal attention.
"""

import itertools

import torch
from support import vllm_steps
from torch.nn import functional

_libraries = []


def platform():
    return f"{__name__}.Platform"


def __getattr__(name):
    """The platform's class is made late, since vLLM asks for its name while it is still being imported."""
    if name != "Platform":
        raise AttributeError(name)
    from vllm.platforms.cpu import CpuPlatform
    from vllm.platforms.interface import CpuArchEnum

    class Platform(CpuPlatform):
        get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
        import_kernels = classmethod(lambda cls: None)

        @classmethod
        def check_and_update_config(cls, config):
            """The CPU's platform would leave out vLLM's own compiler and its passes, which a GPU has."""
            compilation = config.compilation_config
            mode, wraps = compilation.mode, compilation.ir_enable_torch_wrap
            super().check_and_update_config(config)
            compilation.mode, compilation.ir_enable_torch_wrap, compilation.compile_sizes = mode, wraps, []

    globals()[name] = Platform
    return Platform


def register():
    if _libraries:
        return
    for qualified, (schema, function) in OPS.items():
        namespace, name = qualified.split("::")
        _libraries.append(library := torch.library.Library(namespace, "FRAGMENT"))
        library.define(name + schema)
        if function is not None:
            library.impl(name, function, "CompositeExplicitAutograd")
    from vllm import _custom_ops

    try:
        from vllm import _cpu_ops
        from vllm.v1.worker.cpu import warmup

        warmup.warmup_kernels = lambda *args, **kwargs: None  # it would try every kind of sampling
    except ImportError:  # earlier releases have one module for all devices
        _cpu_ops = _custom_ops
    vars(_cpu_ops).update({name: each for name, each in vars(vllm_steps).items() if name.endswith("_cpu")})
    _custom_ops.topk_softmax = choose_experts
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = write_cache, attend


def runs(starts):
    """Each request's tokens within a step."""
    return list(itertools.starmap(slice, itertools.pairwise(starts.tolist())))


def choose_experts(weights, indices, _, logits, renormalize=False, *args, **kwargs):
    best = logits.float().softmax(-1).topk(indices.shape[1])
    weights.copy_(functional.normalize(best.values, p=1, dim=1) if renormalize else best.values)
    indices.copy_(best.indices)


def write_cache(keys, values, key_cache, value_cache, slots, *args, **kwargs):
    """Caches are [blocks, heads, block size, D]."""
    (tokens,) = (slots >= 0).nonzero(as_tuple=True)
    blocks, places = slots[tokens] // key_cache.shape[2], slots[tokens] % key_cache.shape[2]
    key_cache[blocks, :, places], value_cache[blocks, :, places] = keys[tokens], values[tokens]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    for run, length, blocks in zip(runs(query_start_loc), seq_lens.tolist(), block_table, strict=False):
        positions, size = torch.arange(length), key_cache.shape[2]
        cached = (cache[blocks[positions // size].long(), :, positions % size] for cache in (key_cache, value_cache))
        q, k, v = (each.transpose(0, 1).float() for each in (query[run], *cached))
        mask = positions <= positions[length - q.shape[1] :, None]
        mixed = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        output[run] = mixed.transpose(0, 1)


def map_slots(starts, positions, tables, slots, size):
    for run, table in zip(runs(starts), tables, strict=False):
        slots[run] = table[positions[run] // size].long() * size + positions[run] % size


OPS = {  # those without a function are looked up, and never called
    "_C::silu_and_mul": ("(Tensor(a!) y, Tensor x) -> ()", None),
    "_C::gelu_tanh_and_mul": ("(Tensor(a!) y, Tensor x) -> ()", None),
    "_C::rotary_embedding": ("(Tensor positions, Tensor(a!) query) -> ()", None),
    "_C::init_cpu_memory_env": ("(int[] nodes) -> ()", lambda nodes: None),
    "_C::compute_slot_mapping_kernel_impl": (
        "(Tensor starts, Tensor positions, Tensor tables, Tensor(a!) slots, int size) -> ()",
        map_slots,
    ),
}
