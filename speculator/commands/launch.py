"""--nproc: starting the ranks of one machine through torchrun."""

import logging
import os
from typing import Any

import torch
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import main as torchrun

from fms_fsdp.base.loading.pretrained import load_config
from fms_fsdp.base.parallel.layout import check_layout
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from fms_fsdp.signals import STOP_SIGNALS, Stopped, stop_with_parent
from speculator.settings.train import TrainConfig
from speculator.training.plan.recipes import with_defaults

# For the step under way and a checkpoint, before torchrun kills ranks that were asked to stop.
GRACE_SECONDS = 200
LAUNCHER = "SPECULATOR_LAUNCHER_PID"


def launch(config: Any, arguments: list[str]) -> None:
    _check(config)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // config.nproc, 1)))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(GRACE_SECONDS))
    os.environ[LAUNCHER] = str(os.getpid())
    signals = ",".join(["SIGHUP", "SIGQUIT", *(number.name for number in STOP_SIGNALS)])
    settings = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={config.nproc}"]
    logging.disable()  # the ranks speak for themselves
    try:
        torchrun([*settings, f"--signals-to-handle={signals}", "-m", "--", "speculator", *arguments])
    except SignalException as stop:
        raise Stopped(f"The ranks have ended on {stop.sigval.name}.") from None
    except ChildFailedError as error:
        for rank, failure in error.failures.items():
            if failure.exitcode < 0 and -failure.exitcode not in STOP_SIGNALS:
                raise UserError(
                    f"Rank {rank} was killed by {failure.signal_name()}. If memory ran out, use fewer ranks or "
                    "--low_cpu_fsdp. Run the same command to go on."
                ) from None
        raise SystemExit(max(1, *(failure.exitcode for failure in error.failures.values()))) from None
    finally:
        logging.disable(logging.NOTSET)
        del os.environ[LAUNCHER]


def follow_launcher() -> None:
    """For a rank: it ends with the launcher that started it, if one did."""
    if LAUNCHER in os.environ:
        stop_with_parent(int(os.environ[LAUNCHER]))


def _check(config: Any) -> None:
    """Say once, and at once, what every rank would say."""
    ranks, gpus = config.nproc, torch.cuda.device_count()
    if config.device != "cpu" and 0 < gpus < ranks:
        raise UserError(f"--nproc={ranks} needs as many GPUs, and torch sees {gpus}. Use fewer, or --device=cpu.")
    if config.model_path:
        model = load_config(config.base_name(), config.trust_remote_code)
        if isinstance(config, TrainConfig):
            config = with_defaults(config, World(size=ranks, ranks_per_node=ranks))
        check_layout(config, model, ranks, ranks)
