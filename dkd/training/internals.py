"""Every private name of DeepSpeed and accelerate that dkd relies on. A new release of either is checked here."""

from typing import Any

import torch
from accelerate.state import AcceleratorState, GradientState


class DeepSpeedInternals:
    def __init__(self, group: torch.distributed.ProcessGroup) -> None:
        """Before the engine is made."""
        import deepspeed.ops
        from deepspeed.utils import groups

        # To fill this table DeepSpeed would try the compiler on each of its extensions. It then reads it only on a
        # CPU, to build one for its inference.
        deepspeed.ops.__compatible_ops__ = {}
        groups._WORLD_GROUP = group  # Its own copy of the ranks' group would have NCCL's timeout of 10 minutes.
        self._linear = torch.nn.functional.linear

    def reset(self) -> None:
        """After the engine is destroyed, so that a student can train in the process that trained its teacher."""
        torch.nn.functional.linear = self._linear  # ZeRO-3 leaves its own in place, whose gradients round otherwise.
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    @staticmethod
    def loss_scaler(engine: Any) -> Any:
        """In fp16. Its `cur_scale` can be read and set."""
        optimizer = engine.optimizer
        return optimizer.loss_scaler if engine.zero_optimization_stage() else optimizer.loss_scale_config

    @staticmethod
    def gather_by_broadcasts() -> None:
        """Gloo's all-gather copies the weights through two buffers of its own, and takes six times as long."""
        from deepspeed.comm import comm

        def all_gather(output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool) -> Any:
            if async_op:  # ZeRO-3 waits for its handle.
                return torch.distributed.all_gather_into_tensor(output_tensor, input_tensor, group, async_op)
            shares = output_tensor.detach().view(torch.distributed.get_world_size(group), -1)
            shares[torch.distributed.get_rank(group)].copy_(input_tensor.detach().flatten())
            for rank, share in enumerate(shares):
                torch.distributed.broadcast(share, group=group, group_src=rank)
            return None

        comm.cdb.all_gather_function = all_gather
