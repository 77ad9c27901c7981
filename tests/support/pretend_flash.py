"""CUDA's variable-length flash attention by the plain formula, for the pretend device."""

from itertools import pairwise

import torch


def _documents(boundaries, longest, heads, *tensors):
    """Each document's span, with its [heads, tokens, width] of each tensor."""
    assert boundaries.dtype == torch.int32 and tensors[0].dtype in (torch.float16, torch.bfloat16)
    assert all(tensor.dtype == tensors[0].dtype and tensor.stride(-1) == 1 for tensor in tensors)
    for start, stop in pairwise(torch._C.TensorBase.tolist(boundaries)):
        assert stop - start <= longest
        parts = (tensor[start:stop].float().repeat_interleave(heads // tensor.shape[1], 1) for tensor in tensors)
        yield slice(start, stop), *(part.transpose(0, 1) for part in parts)


def _scores(query, key, scale, window):
    """As in the kernel, the queries are those of the last keys."""
    distance = torch.arange(key.shape[1])[-query.shape[1] :, None] - torch.arange(key.shape[1])
    hidden = (distance < 0) | (distance > window if window is not None and window >= 0 else False)
    return (query @ key.mT * scale).masked_fill(hidden, -torch.inf)


def forward(query, key, value, of_queries, of_keys, most_queries, most_keys, is_causal, scale, window_size, *rest):
    """The operator behind `varlen_attn`."""
    assert window_size[1] == 0 and is_causal == (window_size[0] == -1)
    outputs, log_sums = [], []
    keys = _documents(of_keys, most_keys, query.shape[1], key, value)
    for (_, q), (_, k, v) in zip(_documents(of_queries, most_queries, query.shape[1], query), keys, strict=True):
        scores = _scores(q, k, scale, window_size[0])
        outputs.append((scores.softmax(-1) @ v).transpose(0, 1))
        log_sums.append(scores.logsumexp(-1))
    return torch.cat(outputs).to(query.dtype), torch.cat(log_sums, dim=1), query.new_empty(0)


def backward(
    gradient, query, key, value, output, log_sum, of_queries, of_keys, most_queries, most_keys, *rest, scale, **options
):
    """Like the kernel, it takes `output` and `log_sum` on trust."""
    parts = []
    queries = _documents(of_queries, most_queries, query.shape[1], gradient, query, output)
    for (span, g, q, o), (_, k, v) in zip(
        queries, _documents(of_keys, most_keys, query.shape[1], key, value), strict=True
    ):
        weights = (_scores(q, k, scale, options.get("window_size_left")) - log_sum[:, span, None]).exp()
        of_scores = weights * (g @ v.mT - (g * o).sum(-1, keepdim=True)) * scale
        parts.append((of_scores @ k, of_scores.mT @ q, weights.mT @ g))
    by_head = (torch.cat(pieces, dim=1).transpose(0, 1) for pieces in zip(*parts))
    return tuple(
        whole.unflatten(1, (like.shape[1], -1)).sum(2).to(like.dtype)
        for whole, like in zip(by_head, (query, key, value))
    )


KERNELS = {"_varlen_attn": forward, "_flash_attention_backward": backward}
