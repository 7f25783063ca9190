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

    def gather_whole_layers(self, engine: Any, layers: list[torch.nn.Module]) -> None:
        """At stage 3, moves the gathering of weights from the layers' parts to the layers, outside the compiled code.

        DeepSpeed's leaf modules do the like. But they reduce a layer's gradients when those of its inputs are known,
        which is too early where no input needs one, as above a frozen embedding.
        """
        from deepspeed.runtime.zero import register_external_parameter

        parts = [part for layer in layers for part in layer.modules() if part is not layer]
        hook_tables = {id(hooks) for part in parts for hooks in (part._forward_pre_hooks, part._forward_hooks)}
        offload = engine.optimizer.parameter_offload
        for handle in (*offload.forward_hooks, *offload.backward_hooks):
            if id(handle.hooks_dict_ref()) in hook_tables:
                handle.remove()
        for layer in layers:
            for parameter in layer.parameters():
                register_external_parameter(layer, parameter)

        # The compiler cannot trace the `linear` that ZeRO-3 has put in the place of torch's.
        stock_linear = self._linear
        zero_3_linear = torch.nn.functional.linear

        def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
            if torch.compiler.is_compiling():
                return stock_linear(input, weight, bias)
            return zero_3_linear(input, weight, bias)

        torch.nn.functional.linear = linear

    @staticmethod
    def share_fp32_weights(engine: Any) -> None:
        """At stages 1 and 2 in fp32, has Adam update the live weights, of which DeepSpeed would keep a second copy."""
        zero = engine.optimizer
        for master, partitions, group in zip(
            zero.single_partition_of_fp32_groups,
            zero.parallel_partitioned_bit16_groups,
            zero.real_dp_process_group,
            strict=True,
        ):
            master.data = partitions[torch.distributed.get_rank(group)].data
        zero._link_all_hp_params()

    @staticmethod
    def keep_gradient_buffer(engine: Any) -> None:
        """At stage 2 on a CPU, adds every step's gradients up in one buffer, which is made once.

        DeepSpeed would allocate one or two in each step. The heap, whose holes the activations have cut up by then,
        would grow by their size again and again.
        """
        zero = engine.optimizer
        zero._use_compact_grad_partition_buffer = lambda _: True
        buffer = zero._build_compact_grad_partition_buffer(0)  # Adam has one group of parameters.

        def cleared_buffer(_: int) -> Any:
            return type(buffer)(list(buffer), buffer.flat_partition.zero_())

        zero._build_compact_grad_partition_buffer = cleared_buffer
        zero.kept_gradients = buffer.flat_partition  # Where `free_tensors` finds it.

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
