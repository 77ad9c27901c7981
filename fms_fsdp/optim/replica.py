"""A model under training on every rank: its sharding, its precision and its optimizer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from fms_fsdp.backends.devices import fast_dtype
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import DTYPES, World
from fms_fsdp.optim.muon import Muon, muon_parameters
from fms_fsdp.optim.options import ReplicaOptions
from fms_fsdp.optim.weights import laid_like, local, whole

MODEL, OPTIMIZER, SCALER = "model.", "optimizer.", "scaler."
WEIGHT_DECAY = 0.1


def compute_dtype(options: ReplicaOptions, device: torch.device) -> torch.dtype:
    if options.param_dtype:
        return DTYPES[options.param_dtype]
    return fast_dtype(device) if options.mixed_precision else torch.float32


class Replica:
    """`module` returns a loss and its statistics. Every rank must give it the same starting weights.

    A weight's learning rate is multiplied by the first of the `rate_factors` whose key is part of its name.
    """

    def __init__(
        self,
        module: nn.Module,
        options: ReplicaOptions,
        world: World,
        muon_rows: int | None = None,
        rate_factors: Mapping[str, float] | None = None,
    ) -> None:
        self.module, self.options, self.world, self.muon_rows = module.to(world.device), options, world, muon_rows
        self.rate_factors = rate_factors or {}
        self.dtype = compute_dtype(options, world.device)
        if options.param_dtype == "tf32":
            torch.set_float32_matmul_precision("high")
        if world.size > 1:
            self._shard()
        self._make_optimizers(muon_parameters(module) if options.optimizer == "muon" else set())
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=self.dtype == torch.float16)

    def _make_optimizers(self, for_muon: set[str]) -> None:
        matrices = self._groups({name: p for name, p in self.module.named_parameters() if name in for_muon})
        others = self._groups({name: p for name, p in self.module.named_parameters() if name not in for_muon})
        self.optimizers: list[torch.optim.Optimizer] = []
        if matrices:
            self.optimizers.append(Muon(matrices, self.dtype, self.muon_rows))
        if others:
            self.optimizers.append(torch.optim.AdamW(others, betas=(0.9, 0.95), fused=True))

    def _groups(self, parameters: dict[str, nn.Parameter]) -> list[dict[str, Any]]:
        """One for each factor. All decay equally fast."""
        groups: dict[float, list[nn.Parameter]] = {}
        for name, parameter in parameters.items():
            factor = next((factor for key, factor in self.rate_factors.items() if key in name), 1)
            groups.setdefault(factor, []).append(parameter)
        return [{"params": own, "factor": x, "weight_decay": WEIGHT_DECAY / x} for x, own in groups.items()]

    def _shard(self) -> None:
        strategy, world = self.options.speculator_sharding, self.world
        shards = self.options.shards(world.size, world.ranks_per_node)
        if world.size % shards:
            raise UserError(f"--speculator_sharding={strategy} needs as many ranks on every node. Use sdp or fsdp.")
        mesh = world.mesh(replicate=world.size // shards, shard=shards)
        policy = MixedPrecisionPolicy(self.dtype, DTYPES[self.options.reduce_dtype], cast_forward_inputs=False)
        frees_weights = strategy in ("fsdp", "hybrid")
        for unit in [*(_blocks(self.module) if frees_weights else ()), self.module]:
            sharded = fully_shard(unit, mesh=mesh, reshard_after_forward=frees_weights, mp_policy=policy)
            if not self.options.backward_prefetch:
                sharded.set_modules_to_backward_prefetch([sharded])  # any list replaces the default, the next block

    def __call__(self, *inputs: Any) -> Any:
        torch.clear_autocast_cache()  # inside a caller's own autocast, it would keep the weights of an earlier step
        with torch.autocast(self.world.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.module(*inputs)

    def backward(self, loss: Tensor, last: bool = True) -> None:
        """Add the gradient of this rank's part of the step's loss. Ranks communicate on the last part only."""
        if self.world.size > 1:
            self.module.set_requires_all_reduce(last)  # type: ignore[operator]
        self.scaler.scale(loss * self.world.size).backward()  # FSDP averages, and the parts must add up

    def step(self, learning_rate: float) -> Tensor:
        """Update the weights, and return the gradient's norm before clipping."""
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        norm = whole(nn.utils.clip_grad_norm_(self.module.parameters(), self.options.grad_clip_thresh))
        # An overflow in one optimizer's gradients spoils the other's too, through the clipping.
        if not self.scaler.is_enabled() or norm.isfinite():
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate * group["factor"]
                optimizer.step()
        self.scaler.update()
        self.module.zero_grad()
        return norm

    def weights(self) -> dict[str, Tensor]:
        """Whole tensors, which may be the live ones. All ranks call this together."""
        return {name: whole(tensor) for name, tensor in self.module.state_dict().items()}

    def own_part(self, weights: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
        """A copy on the host of this rank's shard of each parameter, or of the tensor in `weights` with its name."""
        live, names = self.module.state_dict(), dict(self.module.named_parameters())
        laid = ((name, laid_like(live[name], weights[name]) if weights else live[name]) for name in names)
        return {name: local(tensor).to("cpu", torch.float32, copy=True) for name, tensor in laid}

    def blend(self, start: dict[str, Tensor], end: dict[str, Tensor], share: float) -> None:
        """Set the parameters this share of the way between two of those copies."""
        live = self.module.state_dict()
        for name in start:
            local(live[name]).copy_(start[name].lerp(end[name], share))

    def state(self) -> dict[str, Tensor]:
        """The weights, and all else that a resume needs."""
        tensors = {MODEL + name: tensor for name, tensor in self.weights().items()}
        for name, parameter in self.module.named_parameters():
            for optimizer in self.optimizers:
                moments = optimizer.state.get(parameter, {})
                tensors |= {f"{OPTIMIZER}{name}.{key}": whole(tensor) for key, tensor in moments.items()}
        return tensors | {SCALER + key: torch.tensor(value) for key, value in self.scaler.state_dict().items()}

    def load(self, tensors: dict[str, Tensor]) -> None:
        """Take up a state, whatever the number of ranks or the sharding that gave it."""
        weights = self.module.state_dict()
        self.module.load_state_dict({name: laid_like(like, tensors[MODEL + name]) for name, like in weights.items()})
        names = {parameter: name for name, parameter in self.module.named_parameters()}
        if within(OPTIMIZER, tensors):  # each weight goes on with the optimizer that the checkpoint has for it
            self._make_optimizers({name for name in names.values() if f"{OPTIMIZER}{name}.momentum" in tensors})
        for optimizer in self.optimizers:
            state = optimizer.state_dict()
            for index, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"]):
                if moments := within(f"{OPTIMIZER}{names[parameter]}.", tensors):
                    state["state"][index] = {
                        k: v if k == "step" else laid_like(parameter, v) for k, v in moments.items()
                    }
            optimizer.load_state_dict(state)
        if scaler := within(SCALER, tensors):
            self.scaler.load_state_dict({key: value.item() for key, value in scaler.items()})


def _blocks(root: nn.Module) -> list[nn.Module]:
    """The composite modules that are run by calling them, so that their weights can be gathered for just that call."""
    called = (module for module in root.modules() if type(module).forward is not nn.Module.forward)
    return [module for module in called if module is not root and list(module.children())][::-1]


def within(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
