"""A softmax and its largest entries, on the kernel in likeliest.c where that suits."""

from torch import Tensor

from fms_fsdp.backends.x86 import library


def likeliest(logits: Tensor, names: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each row, the `names` of its largest logits and their probabilities."""
    logits, (rows, size) = logits.float().contiguous(), logits.shape
    count = min(count, size)
    if not (library.KERNELS and logits.is_cpu and size == len(names) and size % library.lanes() == 0):
        probabilities, places = logits.softmax(-1).topk(count)
        return names[places], probabilities
    names = names.long().contiguous()
    tokens, probabilities = names.new_empty(rows, count), logits.new_empty(rows, count)
    library.call("likeliest", logits, names, tokens, probabilities, rows, size, count)
    return tokens, probabilities
