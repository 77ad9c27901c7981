"""--nproc: starting the ranks of one machine through torchrun."""

import sys
from typing import Any

from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import main as torchrun


def launch(config: Any, arguments: list[str]) -> None:
    try:
        torchrun(
            [
                "--standalone",
                "--local-addr=127.0.0.1",
                f"--nproc-per-node={config.nproc}",
                "-m",
                "speculator",
                *arguments,
            ]
        )
    except ChildFailedError as error:  # the rank has already said why
        sys.exit(max(error.get_first_failure()[1].exitcode, 1))
