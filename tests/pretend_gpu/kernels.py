"""Stand-ins for what only CUDA computes. Each keeps to the rules of the real one, and keeps what that one keeps."""

from functools import partial, wraps
from types import FunctionType

import torch
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from tests.pretend_gpu.placement import STAND_INS, State, inside_kernel, launch, on_gpu, tensors_in

aten, sdpa, rms_norm = torch.ops.aten, torch.nn.functional.scaled_dot_product_attention, torch.rms_norm


class Kernel(torch.autograd.Function):
    """One kernel forward and one backward."""

    @staticmethod
    def forward(ctx, name, function, keeps_output, *inputs):
        output = launch(name, function, *inputs)
        ctx.name, ctx.function, ctx.num_inputs = name, function, len(inputs)
        ctx.save_for_backward(*inputs, *[output] * keeps_output)
        return output

    @staticmethod
    def backward(ctx, gradient):
        def differentiate(gradient, *inputs):
            with torch.enable_grad():
                inputs = [each.detach().requires_grad_() for each in inputs]
                found = torch.autograd.grad(ctx.function(*inputs), inputs, gradient)
            return [torch.empty_like(each).copy_(own) for each, own in zip(inputs, found, strict=True)]

        gradients = launch(f"{ctx.name}_backward", differentiate, gradient, *ctx.saved_tensors[: ctx.num_inputs])
        return None, None, None, *gradients


def _attend(query, key, value, visible=None, **options):
    """In float32, and laid out as the query is, as CUDA's kernels do."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        output = sdpa(query.float(), key.float(), value.float(), visible, **options)
    return output.transpose(1, 2).contiguous().transpose(1, 2).to(query.dtype)


def _sdpa(query, key, value, *arguments, **options):
    backends = torch.backends.cuda
    if not on_gpu(query) or backends.math_sdp_enabled():
        return sdpa(query, key, value, *arguments, **options)
    name, sizes = "cudnn" if backends.cudnn_sdp_enabled() else "flash", (key.shape[-1], value.shape[-1])
    takes = sizes[0] == sizes[1] or (name, sizes) == ("cudnn", (192, 128))
    if query.dtype == torch.float32 or sizes[0] % 8 or not takes or query.dim() != 4:
        raise RuntimeError("No available kernel. Aborting execution.")
    return Kernel.apply(f"{name}_attention", partial(_attend, **options), True, query, key, value)


def _flex(query, key, value, *, block_mask, scale, enable_gqa, kernel_options, return_aux=None):
    """It goes by the lists of blocks, as the real one does, and asks `mask_mod` only in the partial ones."""
    lengths, (height, width) = (query.shape[2], key.shape[2]), block_mask.BLOCK_SIZE
    assert block_mask.seq_lengths == lengths and min(key.shape[-1], value.shape[-1]) >= 16
    assert not kernel_options.get("IS_DIVISIBLE") or lengths[0] % height == lengths[1] % width == 0
    with inside_kernel():
        dense = {}
        for name in ("kv", "full_kv", "q", "full_q"):
            numbers, indices = getattr(block_mask, f"{name}_num_blocks"), getattr(block_mask, f"{name}_indices")
            assert numbers.dtype == indices.dtype == torch.int32 and indices.is_contiguous()
            listed = torch.arange(indices.shape[-1]) < numbers[0, 0, :, None]
            dense[name] = torch.zeros_like(listed).scatter_(1, indices[0, 0].long(), listed)
        assert dense["kv"].equal(dense["q"].T) and dense["full_kv"].equal(dense["full_q"].T)
        assert not (dense["kv"] & dense["full_kv"]).any()
        some, every = (
            dense[name].repeat_interleave(height, 0).repeat_interleave(width, 1) for name in ("kv", "full_kv")
        )
        visible = every | some & block_mask.mask_mod(0, 0, torch.arange(lengths[0])[:, None], torch.arange(lengths[1]))
    attend = partial(_attend, visible=visible, scale=scale, enable_gqa=enable_gqa)
    output = (
        Kernel.apply("flex_attention", attend, True, query, key, value) if on_gpu(query) else attend(query, key, value)
    )
    if not return_aux:
        return output

    def lse(query, key):
        logits = query.float() @ key.float().repeat_interleave(query.shape[1] // key.shape[1], 1).mT * scale
        return logits.masked_fill(~visible, -torch.inf).logsumexp(-1)

    return output, flex_attention.AuxOutput(lse=Kernel.apply("flex_attention_lse", lse, True, query, key))


def _flash(query, key, value, query_starts, key_starts, max_q, max_k, dropout, is_causal, _, *, scale, seqused_k):
    """For a decode step. What lies beyond a row's length is never read."""
    assert query.dtype == key.dtype == value.dtype != torch.float32 and key.shape == value.shape
    assert query_starts.dtype == key_starts.dtype == seqused_k.dtype == torch.int32
    assert all(each.is_contiguous() for each in (query_starts, key_starts, seqused_k))
    assert query.shape[-1] % 8 == 0 and query.shape[-1] <= 256 and not dropout and not is_causal
    assert query_starts.tolist() == list(range(len(query) + 1)) and len(key_starts) == len(query) + 1
    assert max_q == 1 and seqused_k.max() <= max_k and (key_starts[:-1] + seqused_k).max() <= len(key)
    rows = []
    for number, (start, length) in enumerate(zip(key_starts.tolist(), seqused_k.tolist(), strict=False)):
        inputs = query[number, None], key[start : start + length], value[start : start + length]
        rows.append(_attend(*(each.transpose(0, 1)[None] for each in inputs), scale=scale, enable_gqa=True)[0, :, 0])
    return torch.stack(rows), *(torch.zeros(1) for _ in range(4))


def chunk_gated_delta_rule(q, k, v, g, beta, *, initial_state, output_final_state, use_qk_l2norm_in_kernel):
    """flash-linear-attention's, one token at a time."""
    assert q.dtype == k.dtype == v.dtype != torch.float32 and use_qk_l2norm_in_kernel and on_gpu(q)
    assert q.shape == k.shape and q.shape[:3] == v.shape[:3] == g.shape == beta.shape
    assert initial_state is None or initial_state.dtype == torch.float32

    def run(final, q, k, v, g, beta, state=None):
        q, k = (x.float() * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        state, outputs = g.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]) if state is None else state, []
        for query, key, value, decay, rate in zip(*(x.unbind(1) for x in (q, k, v, g, beta)), strict=True):
            state = state * decay.exp()[..., None, None]
            state = (
                state + key[..., None] * ((value - (key[..., None] * state).sum(-2)) * rate[..., None])[..., None, :]
            )
            outputs.append((query[..., None] * state).sum(-2) * k.shape[3] ** -0.5)
        return state + 0 * q.sum() if final else torch.stack(outputs, 1).to(v.dtype)

    inputs = [q, k, v, g, beta, *[initial_state] * (initial_state is not None)]
    last = Kernel.apply("delta_state", partial(run, True), False, *inputs) if output_final_state else None
    return Kernel.apply("gated_delta_rule", partial(run, False), True, *inputs), last


def _grouped_mm(left, right, ends, *rest):
    """Blackwell's leaves the product over no rows as it found that memory."""
    result = aten._grouped_mm(left, right, ends, *rest)
    if right.dim() == 2 and left.dtype == torch.bfloat16:
        result[ends.diff(prepend=ends.new_zeros(1)) == 0] = torch.nan
    return result


def _mm(left, right, out_dtype):
    assert left.dtype == right.dtype
    return left.to(out_dtype) @ right.to(out_dtype)


def _addmm(total, left, right, out_dtype, *, out):
    assert out is total and total.dtype == out_dtype
    return total.add_(_mm(left, right, out_dtype))


def _rms_norm(hidden, shape, weight=None, eps=None):
    if not on_gpu(hidden):
        return rms_norm(hidden, shape, weight, eps)
    if weight is None:
        return Kernel.apply("rms_norm", lambda each: rms_norm(each, shape, None, eps), False, hidden)
    assert hidden.dtype == weight.dtype  # Or torch would not take its fused kernel.
    return Kernel.apply("rms_norm", lambda *inputs: rms_norm(inputs[0], shape, inputs[1], eps), False, hidden, weight)


def _compile(function=None, **_):
    """A function without a gradient counts as one kernel. A call that torch's guards would refuse is a compilation."""
    if function is None:
        return _compile
    if not isinstance(function, FunctionType):  # A whole model of transformers' runs as it is.
        return function
    seen = set()

    @wraps(function)
    def call(*arguments, **options):
        if (guards := (torch.is_grad_enabled(), *map(_guard, arguments), *options.items())) not in seen:
            seen.add(guards)
            State.compilations += 1
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(arguments)):
            return function(*arguments, **options)
        return launch(function.__name__, function, *arguments, **options)

    return call


def _guard(value):
    if not isinstance(value, torch.Tensor):
        return value
    marked = getattr(value, "_dynamo_weak_dynamic_indices", ())
    shape = tuple(None if dim in marked and size > 1 else size for dim, size in enumerate(value.shape))
    return shape, value.is_contiguous() or value.stride(), value.dtype, value.requires_grad


def install():
    torch.nn.functional.scaled_dot_product_attention, flex_attention.flex_attention = _sdpa, _flex
    torch.rms_norm, torch.compile = _rms_norm, _compile
    STAND_INS.update({aten._flash_attention_forward.default: _flash, aten._grouped_mm.default: _grouped_mm})
    STAND_INS.update({aten.mm.dtype: _mm, aten.addmm.dtype_out: _addmm})
    STAND_INS[aten.histc.default] = lambda values, *rest: aten.histc(values.float(), *rest).to(values.dtype)
