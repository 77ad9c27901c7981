"""Running a test's work on a GPU: a real one where the machine has it, and otherwise the pretend one.

    def work(folder):                       # at the top of a module, with arguments that can be pickled
        main(["train", "--device=cuda", ...])
        return {"some": "JSON"}

    result = on_gpu(work, tmp_path)         # in a process of its own, or in several with `ranks=2`

Whatever CUDA would refuse fails the test, with the log. Inside `work`, `counting_waits()` counts waits for the device.
"""

import contextlib
import json
import logging
import os
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import forked
import pretend_cuda
import pytest
import runs
import torch

REAL = torch.version.cuda is not None and torch.cuda.device_count() > 0


def on_gpu(work, *arguments, ranks=1):
    if REAL and ranks > torch.cuda.device_count():
        pytest.skip(f"needs {ranks} GPUs")
    with tempfile.TemporaryDirectory() as folder:
        log, result = Path(folder, "log"), Path(folder, "result.json")
        codes = forked.finish(forked.start(ranks, _run, work, arguments, result, log=log))
        assert codes == [0] * ranks, log.read_text()
        return json.loads(result.read_text())


def _run(work, arguments, result):
    if not REAL:
        pretend_cuda.install()
    runs.skip_slow_extras()
    value = work(*arguments)
    if os.environ["RANK"] == "0":
        result.write_text(json.dumps(value, default=str))


def fallbacks():
    """A list that gains each line in which a fast path makes way for the plain one."""
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("fms_fsdp.backends.fast_paths").addHandler(handler)
    return said


@contextlib.contextmanager
def counting_waits():
    """The times that the host waited for the device, by source line, once the block has ended."""
    waits, before = Counter(), pretend_cuda.waits.copy()
    if not REAL:
        yield waits
        waits.update(pretend_cuda.waits - before)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        yield waits
        torch.cuda.set_sync_debug_mode("default")
    waits.update(f"{Path(w.filename).name}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message))


if __name__ == "__main__":  # any command on the pretend device, also under torchrun
    pretend_cuda.install()
    from speculator.cli import main

    main(sys.argv[1:])
