"""Wraps every private name of DeepSpeed and accelerate that dkd relies on. Check this module for each new release."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState

from dkd.torch_internals import forward_hook_tables, tree_leaves

_ACTIVE_MODULES = "ds_active_sub_modules"
"""ZeRO-3 keeps a parameter gathered while its attribute of this name, a set of the modules using it, is not empty."""


class Fragment(NamedTuple):
    """Holds a view of the range of a flattened tensor that this rank owns."""

    start: int
    values: torch.Tensor


class DeepSpeedInternals:
    """Reaches into DeepSpeed for one training run. Make it before the engine, and call `reset` after that is gone."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        import deepspeed.ops
        from deepspeed.utils import groups

        # To fill this table, DeepSpeed would try the compiler on each of its extensions. It then reads the table only
        # on a CPU, to build an extension for its inference.
        deepspeed.ops.__compatible_ops__ = {}
        # DeepSpeed's own copy of the ranks' group would have NCCL's timeout of 10 minutes.
        groups._WORLD_GROUP = group
        self._group = group
        self._stock_linear = torch.nn.functional.linear

    def reset(self) -> None:
        """Undoes the global changes of a destroyed engine, so that the same process can train another model."""
        # ZeRO-3 leaves its own `linear` in place, whose gradients round differently.
        torch.nn.functional.linear = self._stock_linear
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    @staticmethod
    def free_tensors(engine: Any, optimizer: torch.optim.Optimizer) -> None:
        """Frees the weights, gradients and optimizer state by shrinking their storages to nothing.

        Dropping the engine would not free them. Autograd's hooks keep it alive, in cycles that Python's garbage
        collector cannot see.
        """
        parameters = list(engine.module.parameters())
        # Not every stage of ZeRO has all of these: `ds_tensor` is a shard, and the buckets hold gradients in transit.
        holders = [
            parameters,
            [getattr(parameter, "ds_tensor", None) for parameter in parameters],
            vars(engine.optimizer),
            [bucket.buffer for bucket in getattr(engine.optimizer, "ipg_buckets", {}).values()],
            list(optimizer.state.keys()),
            list(optimizer.state.values()),
        ]
        for leaf in tree_leaves(holders):
            if isinstance(leaf, torch.Tensor) and leaf.untyped_storage().resizable():
                leaf.untyped_storage().resize_(0)

    @staticmethod
    def loss_scaler(engine: Any) -> Any:
        """Returns the object that holds an fp16 engine's loss scale. Its `cur_scale` can be read and set."""
        optimizer = engine.optimizer
        return optimizer.loss_scaler if engine.zero_optimization_stage() else optimizer.loss_scale_config

    def fp32_fragment(self, engine: Any, parameter: Any, moment: str | None) -> Fragment | None:
        """Returns this rank's range of a parameter's fp32 master weights, or of one of its Adam moments.

        It is for stages 1 to 3. At stages 1 and 2 a rank may own nothing of a parameter, and then the result is None.
        """
        if engine.zero_optimization_stage() == 3:
            # All ranks' partitions are equally long, so this rank's starts at a multiple of that length.
            values, _ = engine.optimizer._get_fp32_opt_state_partition(parameter, True, moment)
            return Fragment(dist.get_rank(self._group) * len(values), values)

        mapping = parameter._hp_mapping
        if mapping is None:
            return None
        return Fragment(mapping.lp_fragment_address.start, mapping.get_hp_fragment(moment))

    # Stages 1 and 2

    @staticmethod
    def share_fp32_weights(engine: Any) -> None:
        """Makes Adam update the live weights of an fp32 run, of which DeepSpeed would keep a second copy."""
        zero_optimizer = engine.optimizer
        for master, partitions, group in zip(
            zero_optimizer.single_partition_of_fp32_groups,
            zero_optimizer.parallel_partitioned_bit16_groups,
            zero_optimizer.real_dp_process_group,
            strict=True,
        ):
            master.data = partitions[dist.get_rank(group)].data
        # Each parameter has views into the master weights, which must be made again for the new storage.
        zero_optimizer._link_all_hp_params()

    @staticmethod
    def reuse_gradient_buffer(engine: Any) -> None:
        """Makes stage 2 on a CPU sum every step's gradients in the same buffer.

        DeepSpeed would allocate one or two in each step. The heap, whose holes the activations have cut up by then,
        would grow by their size again and again.
        """
        zero_optimizer = engine.optimizer
        zero_optimizer._use_compact_grad_partition_buffer = lambda group_index: True
        buffer = zero_optimizer._build_compact_grad_partition_buffer(0)  # Adam has one group of parameters.

        # This stands in for DeepSpeed's allocation, and returns the same views of the same memory, set to zero.
        def clear_buffer(group_index: int) -> Any:
            return type(buffer)(list(buffer), buffer.flat_partition.zero_())

        zero_optimizer._build_compact_grad_partition_buffer = clear_buffer
        zero_optimizer.reused_gradient_buffer = buffer.flat_partition  # So that `free_tensors` finds it.

    # Stage 3

    @staticmethod
    def local_shard(parameter: Any) -> torch.Tensor:
        """Returns this rank's flat shard of the weights that the student computes with. All shards are equally long."""
        return parameter.ds_tensor.data

    def all_gather(self, shard: torch.Tensor) -> torch.Tensor:
        """Returns every rank's shard, end to end."""
        from deepspeed.comm import comm

        gathered = shard.new_empty(len(shard) * dist.get_world_size(self._group))
        comm.cdb.all_gather_function(output_tensor=gathered, input_tensor=shard, group=self._group, async_op=False)
        return gathered

    @staticmethod
    def gather_by_broadcasts() -> None:
        """Replaces DeepSpeed's all-gather with one broadcast from each rank.

        Gloo's all-gather copies the weights through two buffers of its own, and takes six times as long.
        """
        from deepspeed.comm import comm

        def all_gather(output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool) -> Any:
            shards = output_tensor.detach().view(dist.get_world_size(group), -1)
            shards[dist.get_rank(group)].copy_(input_tensor.detach().flatten())
            broadcasts = _PendingBroadcasts(
                [dist.broadcast(shard, group=group, async_op=True, group_src=rank) for rank, shard in enumerate(shards)]
            )
            return broadcasts if async_op else broadcasts.wait()

        comm.cdb.all_gather_function = all_gather

    @staticmethod
    @contextmanager
    def pin_gathered_weights(student: torch.nn.Module) -> Iterator[None]:
        """Keeps the weights that are now in use gathered until the block ends.

        A checkpointed layer runs again during the backward pass. That would otherwise free the weights of the module
        whose backward pass has just begun.
        """
        active_modules = {}
        for parameter in student.parameters():
            modules = getattr(parameter, _ACTIVE_MODULES)
            if modules:
                active_modules[parameter] = set(modules)
                modules.add(None)  # No module's hook will remove this entry.
        try:
            yield
        finally:
            for parameter, modules in active_modules.items():
                setattr(parameter, _ACTIVE_MODULES, modules)

    def gather_whole_layers(self, engine: Any, layers: list[torch.nn.Module]) -> None:
        """Moves the gathering of weights from the layers' submodules to the layers, outside the compiled code.

        DeepSpeed's leaf modules do much the same. But they reduce a layer's gradients when its inputs' gradients are
        known, which is too early where no input needs one, as above a frozen embedding.
        """
        from deepspeed.runtime.zero import register_external_parameter

        # A hook's handle knows only the dict that holds it. So the submodules' hooks are found by the ids of their
        # dicts.
        submodule_hook_tables: set[int] = set()
        for layer in layers:
            for module in layer.modules():
                if module is not layer:
                    submodule_hook_tables.update(id(table) for table in forward_hook_tables(module))

        offload = engine.optimizer.parameter_offload
        for handle in (*offload.forward_hooks, *offload.backward_hooks):
            if id(handle.hooks_dict_ref()) in submodule_hook_tables:
                handle.remove()
        for layer in layers:
            for parameter in layer.parameters():
                register_external_parameter(layer, parameter)

        # The compiler cannot trace the `linear` that ZeRO-3 has put in the place of torch's.
        stock_linear = self._stock_linear
        zero_3_linear = torch.nn.functional.linear

        def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
            if torch.compiler.is_compiling():
                return stock_linear(input, weight, bias)
            return zero_3_linear(input, weight, bias)

        torch.nn.functional.linear = linear


@dataclass
class _PendingBroadcasts:
    """Stands for several asynchronous broadcasts, where DeepSpeed expects the handle of one all-gather."""

    handles: list[Any]

    def wait(self) -> None:
        for handle in self.handles:
            handle.wait()
