"""Every private name of DeepSpeed and accelerate that dkd relies on. A new release of either is checked here."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate.state import AcceleratorState, GradientState
from torch.utils._pytree import tree_leaves


class DeepSpeedInternals:
    def __init__(self, group: torch.distributed.ProcessGroup) -> None:
        """Before the engine is made."""
        import deepspeed.ops
        from deepspeed.utils import groups

        # To fill this table DeepSpeed would try the compiler on each of its extensions. It then reads it only on a
        # CPU, to build one for its inference.
        deepspeed.ops.__compatible_ops__ = {}
        groups._WORLD_GROUP = group  # Its own copy of the ranks' group would have NCCL's timeout of 10 minutes.
        self._group = group
        self._linear = torch.nn.functional.linear

    def reset(self) -> None:
        """After the engine is destroyed, so that a student can train in the process that trained its teacher."""
        torch.nn.functional.linear = self._linear  # ZeRO-3 leaves its own in place, whose gradients round otherwise.
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    @staticmethod
    def free_tensors(engine: Any, adam: torch.optim.Optimizer) -> None:
        """Autograd's hooks keep a destroyed engine alive, in cycles that Python's garbage collector cannot see."""
        parameters = list(engine.module.parameters())
        buckets = [bucket.buffer for bucket in getattr(engine.optimizer, "ipg_buckets", {}).values()]
        held = [parameters, [getattr(one, "ds_tensor", None) for one in parameters], vars(engine.optimizer), buckets]
        for leaf in tree_leaves([held, list(adam.state), list(adam.state.values())]):
            if isinstance(leaf, torch.Tensor) and leaf.untyped_storage().resizable():
                leaf.untyped_storage().resize_(0)

    @staticmethod
    def loss_scaler(engine: Any) -> Any:
        """In fp16. Its `cur_scale` can be read and set."""
        optimizer = engine.optimizer
        return optimizer.loss_scaler if engine.zero_optimization_stage() else optimizer.loss_scale_config

    @staticmethod
    def live_part(parameter: Any) -> torch.Tensor:
        """At stage 3, this rank's part of the weights that the student computes with. All ranks' are equally long."""
        return parameter.ds_tensor.data

    @staticmethod
    @contextmanager
    def holding_weights_in_use(student: torch.nn.Module) -> Iterator[None]:
        """At stage 3, a layer that runs again would free the weights of the module whose backward pass has begun."""
        in_use = {one: set(users) for one in student.parameters() if (users := vars(one)["ds_active_sub_modules"])}
        for parameter in in_use:
            vars(parameter)["ds_active_sub_modules"].add(None)
        try:
            yield
        finally:
            for parameter, users in in_use.items():
                vars(parameter)["ds_active_sub_modules"] = users

    def fp32_part(self, engine: Any, parameter: Any, moment: str | None) -> tuple[int, torch.Tensor] | None:
        """At stages 1 to 3, a view of this rank's part of the fp32 weights or of a moment, after where it starts."""
        if engine.zero_optimization_stage() == 3:
            values, _ = engine.optimizer._get_fp32_opt_state_partition(parameter, True, moment)
            return torch.distributed.get_rank(self._group) * len(values), values
        if (mapping := parameter._hp_mapping) is None:
            return None
        return mapping.lp_fragment_address.start, mapping.get_hp_fragment(moment)

    def gathered(self, part: torch.Tensor) -> torch.Tensor:
        """Every rank's, end to end."""
        from deepspeed.comm import comm

        whole = part.new_empty(len(part) * torch.distributed.get_world_size(self._group))
        comm.cdb.all_gather_function(output_tensor=whole, input_tensor=part, group=self._group, async_op=False)
        return whole

    @staticmethod
    def gather_by_broadcasts() -> None:
        """Gloo's all-gather copies the weights through two buffers of its own, and takes six times as long."""
        from deepspeed.comm import comm

        def all_gather(output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool) -> Any:
            shares = output_tensor.detach().view(torch.distributed.get_world_size(group), -1)
            shares[torch.distributed.get_rank(group)].copy_(input_tensor.detach().flatten())
            broadcast = partial(torch.distributed.broadcast, group=group, async_op=True)
            handle = _Broadcasts([broadcast(share, group_src=rank) for rank, share in enumerate(shares)])
            return handle if async_op else handle.wait()

        comm.cdb.all_gather_function = all_gather


@dataclass
class _Broadcasts:
    handles: list[Any]

    def wait(self) -> None:
        for handle in self.handles:
            handle.wait()
