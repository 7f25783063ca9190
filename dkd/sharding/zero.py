"""Trains the student under DeepSpeed ZeRO, driven by accelerate. Only this module knows how its state is sharded.

Each stage of ZeRO shards more across the ranks: stage 0 nothing, 1 the optimizer's state, 2 the gradients too, and 3
the weights too. The *live* weights are those that the student computes with, in the run's precision. The *master*
weights are the fp32 ones that Adam updates, and that checkpoints hold.
"""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from dkd.config.recipe import Train
from dkd.distributed.ranks import Ranks
from dkd.reporting.progress import Progress, log
from dkd.runs.checkpoint import OptimizerCounters
from dkd.runs.shards import Piece, Pieces, StoredTensors
from dkd.sdk.nn.layers import enable_checkpointing
from dkd.sdk.nn.precision import DTYPES, Precision
from dkd.sdk.student import Batch, StudentModel
from dkd.sharding.compiling import compile_student
from dkd.sharding.deepspeed_internals import DeepSpeedInternals
from dkd.sharding.gathering import coordinate_gathers
from dkd.sharding.state import broadcast_buffers, copy_with_weights, is_large, parameter_shapes, persistent_buffers
from dkd.sharding.step import MicroBatch, StepInputs, StepResult
from dkd.weights.on_demand import WeightLoader, cast_if_float, move_buffers

RangeReader = Callable[[str, slice], torch.Tensor]
"""A range reader takes a parameter's name and a slice, and returns that range of its flattened values."""

_ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
_NORM_CHUNK_SIZE = 1 << 18


class ZeroEngine:
    """Takes optimizer steps, and gives out and takes in this rank's pieces of a checkpoint, by parameter name.

    Treat every method as a collective: all ranks must call them, in the same order.
    """

    def __init__(
        self,
        weightless_student: StudentModel,
        read_range: RangeReader,
        config: dict[str, Any],
        train: Train,
        precision: Precision,
        ranks: Ranks,
        warmup_batch: Callable[[], Batch] | None = None,
    ) -> None:
        """Makes a copy of the student to train, as `self.student`, and hands it to DeepSpeed.

        Args:
            weightless_student: The student to copy. It is left as it is, with none of DeepSpeed's hooks.
            read_range: Reads the fp32 weights that training starts from.
            config: The result of `deepspeed_config`.
            train: The recipe's `train` section.
            precision: The type that the student computes in.
            ranks: The job's ranks.
            warmup_batch: Returns a small batch. Without it, the student is not compiled.
        """
        self.train = train
        self.precision = precision
        self.ranks = ranks
        self.is_large = is_large(weightless_student, train)
        self._shapes = parameter_shapes(weightless_student)
        self._broadcast_buffer_names = list(persistent_buffers(weightless_student)) if ranks.count > 1 else []
        self._grad_norm: torch.Tensor | None = None
        self._fp32_gradient_sums: dict[str, torch.Tensor] = {}

        _prepare_environment(ranks)
        self._internals = DeepSpeedInternals(ranks.training)
        self.accelerator = _make_accelerator(config, precision, ranks)
        # Otherwise transformers takes every model for a ZeRO-3 one, and `generate` waits for the other ranks.
        unset_hf_deepspeed_config()
        if ranks.device.type == "cpu":
            self._internals.gather_by_broadcasts()

        if train.zero_stage == 3:
            self.student = self._make_sharded_student(weightless_student, read_range, config)
        else:
            self.student = self._make_unsharded_student(weightless_student, read_range)
        if train.activation_checkpointing:
            self._enable_activation_checkpointing()
        compiled_layers = self._compile(warmup_batch) if train.compile and warmup_batch else []

        self._trained_parameters = {
            name: parameter for name, parameter in self.student.named_parameters() if parameter.requires_grad
        }
        self.optimizer = self._make_optimizer()
        # DeepSpeed casts the weights to the run's precision, and leaves the buffers as they are.
        self.engine, _ = self.accelerator.prepare(self.student.train(), self.optimizer)
        self._adjust_engine(compiled_layers)

    def close(self) -> None:
        """Destroys DeepSpeed's engine, and undoes its changes to the process."""
        self.engine.destroy()
        self._internals.reset()

    def free_memory(self) -> None:
        """Frees the weights and the optimizer's state. Call it only when nothing reads their pieces any more."""
        self._internals.free_tensors(self.engine, self.optimizer)

    # Setting up

    def _make_unsharded_student(self, weightless_student: StudentModel, read_range: RangeReader) -> StudentModel:
        # DeepSpeed would round the weights anyway. But a compiled student's first pass may be on the host, in fp32.
        dtype = torch.float32 if self.train.compile else DTYPES[self.precision]

        def read_weight(name: str, placeholder: torch.Tensor) -> torch.Tensor:
            weight = read_range(name, slice(None)).view(placeholder.shape)
            return weight.to(dtype if weight.is_floating_point() else weight.dtype, copy=True)

        with self.ranks.together():
            return copy_with_weights(weightless_student, read_weight)

    def _make_sharded_student(
        self, weightless_student: StudentModel, read_range: RangeReader, config: dict[str, Any]
    ) -> StudentModel:
        """Has DeepSpeed shard one empty weight at a time, and then reads this rank's range of each into its shard."""
        import deepspeed

        dtype = DTYPES[self.precision]
        # The copy starts with placeholders too, so that only one unsharded weight exists at a time.
        student = copy_with_weights(weightless_student, lambda name, placeholder: placeholder.data)
        move_buffers(student, self.ranks.device)  # DeepSpeed moves nothing of a model that is already sharded.

        # `zero.Init` shards the first parameter, and gives it a method that shards others in the same way.
        first_parameter: Any = None
        for parameter in student.parameters():
            parameter_dtype = dtype if parameter.is_floating_point() else parameter.dtype
            parameter.data = torch.empty(parameter.shape, dtype=parameter_dtype, device=self.ranks.device)
            if first_parameter is None:
                first_parameter = parameter
                module = torch.nn.ParameterList([parameter])
                deepspeed.zero.Init(module, self.ranks.training, config_dict_or_path=config, dtype=dtype)
            else:
                first_parameter.convert_to_zero_parameters([parameter])
            Progress.moved()

        with self.ranks.together():
            for name, parameter in student.named_parameters():
                # All shards of a weight are equally long, so this rank's range starts at a multiple of that length.
                shard = self._internals.local_shard(parameter).zero_()
                start = self.ranks.index * len(shard)
                values = read_range(name, slice(start, start + len(shard)))
                shard[: len(values)] = values  # The last ranks' shards end in padding.
                Progress.moved()
        return student

    def _enable_activation_checkpointing(self) -> None:
        # A compiled layer's weights are gathered all at once, and its submodules have no hooks that would run again.
        gathers_by_submodule = self.train.zero_stage == 3 and not self.train.compile
        pin_weights = partial(self._internals.pin_gathered_weights, self.student) if gathers_by_submodule else None
        if not enable_checkpointing(self.student, pin_weights):
            log.warning("train.activation_checkpointing does nothing here: the student has no list of layers.")

    def _compile(self, warmup_batch: Callable[[], Batch]) -> list[torch.nn.Module]:
        """Compiles the student, and returns the layers that were compiled one by one."""
        with self.ranks.together():
            compiled_layers = compile_student(self.student, self.train, warmup_batch)
        if self.train.zero_stage == 3 and not compiled_layers:
            log.warning("train.compile does nothing at ZeRO-3 here: the student has no list of layers.")
        return compiled_layers

    def _make_optimizer(self) -> torch.optim.AdamW:
        """Returns AdamW. Below stage 3 it also measures and clips the gradients, in DeepSpeed's place."""
        # The learning rate here is a placeholder, since `start_step` sets it for every step.
        optimizer = torch.optim.AdamW(
            self._trained_parameters.values(),
            lr=0,
            betas=self.train.betas,
            eps=self.train.eps,
            weight_decay=self.train.weight_decay,
            fused=True,
        )
        # At stage 0 DeepSpeed reports no norm in fp32, and a scaled one in fp16. At 1 and 2 it copies all to fp64.
        if self.train.zero_stage < 3:
            self.accelerator.state.deepspeed_plugin.deepspeed_config["gradient_clipping"] = 0
            optimizer.register_step_pre_hook(lambda *_: self._clip_gradients())
        return optimizer

    def _adjust_engine(self, compiled_layers: list[torch.nn.Module]) -> None:
        """Changes what DeepSpeed has set up, where that would cost memory or precision, or break compiled code."""
        train = self.train
        if train.zero_stage == 3 and compiled_layers:
            self._internals.gather_whole_layers(self.engine, compiled_layers)
        if train.zero_stage in (1, 2) and self.precision == "fp32" and not train.offload_optimizer:
            self._internals.share_fp32_weights(self.engine)
        if train.zero_stage == 2 and self.ranks.device.type == "cpu" and not train.offload_optimizer:
            self._internals.reuse_gradient_buffer(self.engine)

        _, accumulation_dtype = self.engine.get_data_types()
        if self.precision != "fp32" and train.accumulation > 1 and accumulation_dtype != torch.float32:
            for name, parameter in self._trained_parameters.items():
                parameter.register_hook(partial(self._accumulate_in_fp32, name))
        self._set_update_count(0)  # At stage 0 in 16 bits, DeepSpeed has made Adam take an empty step.

    # Taking a step

    def start_step(self, inputs: StepInputs, lr: float) -> torch.Tensor:
        """Queues the forward passes, the backward passes and the update on the device, without waiting for them.

        Returns this rank's share of each loss term, in the order of `inputs.weights`. A share is the term's sum over
        this rank's examples, divided by the term's global count. So the shares of all ranks add up to the term.
        """
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        if self.train.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()

        # DeepSpeed averages gradients over ranks and micro-batches, but their shares must be summed.
        loss_scale = self.ranks.count * len(inputs.micro_batches)
        if self._uses_loss_scaling and self.train.zero_stage == 0:
            # At this stage DeepSpeed unscales the gradients, but never scales the loss.
            loss_scale *= self._loss_scaler.cur_scale

        passes = self._split_into_passes(inputs.micro_batches)
        is_split = len(passes) > len(inputs.micro_batches)
        rank_shares = torch.zeros(len(inputs.weights), device=self.ranks.device)
        for index, (batch, is_filler) in enumerate(passes):
            term_sums = self.engine(batch)
            if is_split:  # Each part of a batch gives only some of the terms.
                term_sums = dict.fromkeys(inputs.weights, rank_shares.new_zeros(())) | term_sums

            # A filler is multiplied by 0 and not skipped, because every rank must run every backward pass.
            shares = [term_sums[term] * (0 if is_filler else 1 / inputs.counts[term]) for term in inputs.weights]
            loss = sum(weight * share for weight, share in zip(inputs.weights.values(), shares, strict=True))
            # After the last pass, accelerate's `backward` also takes the optimizer's step.
            self.accelerator.sync_gradients = index == len(passes) - 1
            self.accelerator.backward(loss * loss_scale)
            rank_shares += torch.stack(shares).detach()

        self._fp32_gradient_sums.clear()
        broadcast_buffers(self.student, self._broadcast_buffer_names, self.ranks)
        return rank_shares

    def finish_step(self, inputs: StepInputs, rank_shares: torch.Tensor, flags: Sequence[bool]) -> StepResult:
        """Sums the `rank_shares` that `start_step` returned, and the `flags`, over the ranks.

        The flags are this rank's yes-or-no news, such as a failure, which travels with the loss to save a collective.
        This is a step's only wait for the device.
        """
        flag_values = torch.tensor(flags, dtype=rank_shares.dtype).to(rank_shares.device, non_blocking=True)
        totals = torch.cat([rank_shares, flag_values])
        torch.distributed.all_reduce(totals, group=self.ranks.training)
        norm_value = self._last_grad_norm().to(totals).view(1)
        *values, grad_norm = torch.cat([totals, norm_value]).tolist()

        term_count = len(inputs.weights)
        terms = dict(zip(inputs.weights, values[:term_count], strict=True))
        flag_counts = values[term_count:]
        loss = sum(inputs.weights[term] * mean for term, mean in terms.items())

        # After an overflow, fp16 skips the update and lowers its scale. That is no divergence while the scale can fall.
        if self._uses_loss_scaling and not self.engine.was_step_applied() and self._loss_scaler.cur_scale > 1:
            return StepResult(loss, terms, None, flag_counts)  # A skipped update has no gradient norm.
        # DeepSpeed reports -1 for a norm that is not finite.
        return StepResult(loss, terms, grad_norm if grad_norm >= 0 else math.inf, flag_counts)

    def _split_into_passes(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """Returns the input of each forward and backward pass. Only a large student splits a micro-batch further."""
        if not self.is_large:
            return micro_batches
        passes: list[MicroBatch] = []
        for batch, is_filler in micro_batches:
            passes += [MicroBatch(part, is_filler) for part in self.student.passes(batch)]
        return passes

    def _accumulate_in_fp32(self, name: str, gradient: torch.Tensor) -> torch.Tensor:
        """Adds a micro-batch's gradient to an fp32 sum, and makes that sum the parameter's gradient.

        At stages 0 and 1, autograd would otherwise add up the micro-batches in 16 bits.
        """
        if name in self._fp32_gradient_sums:
            self._fp32_gradient_sums[name] += gradient
        else:
            self._fp32_gradient_sums[name] = gradient.float()
        # Autograd adds what this hook returns to `grad`. The sum has the earlier micro-batches already, so clear it.
        self._trained_parameters[name].grad = None
        return self._fp32_gradient_sums[name].to(gradient.dtype)

    def _clip_gradients(self) -> None:
        """Measures the global norm of the gradients and clips them, just before Adam's update."""
        masters = [master for master in self._master_weights if master.grad is not None]
        # One fp32 sum over a whole partition would lose its small terms.
        chunks = [chunk for master in masters for chunk in master.grad.flatten().split(_NORM_CHUNK_SIZE)]
        squared_norm = torch.nn.utils.get_total_norm(chunks, foreach=True).square().to(self.ranks.device)
        if self.train.zero_stage > 0:  # Each rank has only its own shard of the gradient.
            torch.distributed.all_reduce(squared_norm, group=self.ranks.training)
        self._grad_norm = squared_norm.sqrt()
        if self.train.clip_norm:
            torch.nn.utils.clip_grads_with_norm_(masters, self.train.clip_norm, self._grad_norm)

    def _last_grad_norm(self) -> torch.Tensor:
        """Returns the last step's gradient norm before clipping, or infinity if DeepSpeed skipped the update."""
        if not self.engine.was_step_applied():
            return torch.tensor(math.inf)
        if self.train.zero_stage == 3:
            return torch.as_tensor(self.engine.get_global_grad_norm())
        return torch.as_tensor(self._grad_norm)

    @property
    def _master_weights(self) -> list[Any]:
        """The fp32 tensors that Adam updates: this rank's partition, or at stage 0 one for each trainable parameter."""
        return self.optimizer.param_groups[0]["params"]

    @property
    def _uses_loss_scaling(self) -> bool:
        return self.precision == "fp16"

    @property
    def _loss_scaler(self) -> Any:
        return self._internals.loss_scaler(self.engine)

    # Reading the live weights

    def has_live_weights_in(self, dtype: torch.dtype) -> bool:
        """Returns whether this rank has all the weights in this type, so that `live_weights` copies nothing."""
        return DTYPES[self.precision] == dtype and self.train.zero_stage < 3

    def live_weights(self, dtype: torch.dtype = torch.float32) -> AbstractContextManager[WeightLoader]:
        """Returns a context that gives a loader of the unsharded live weights, with floats in this type.

        Every rank must enter it. Inside it, each rank loads whichever weights it needs.
        """
        parameters = dict(self.student.named_parameters())
        if self.train.zero_stage < 3:
            return nullcontext(lambda name: cast_if_float(parameters[name].data, dtype))

        def gather(name: str) -> torch.Tensor:
            shape = self._shapes[name]
            shard = self._internals.local_shard(parameters[name])
            padded_weight = self._internals.all_gather(shard.to(self.ranks.device))
            return cast_if_float(padded_weight[: math.prod(shape)].view(shape), dtype)

        return coordinate_gathers(list(parameters), gather, self.ranks)

    # Saving and restoring

    def weights_to_save(self) -> Pieces:
        """Returns views of the pieces of the master weights that this rank saves. No other rank saves the same."""
        return self._pieces_to_write(self._local_pieces(moment=None))

    def moments_to_save(self) -> Pieces:
        """Returns views of the pieces of Adam's moments that this rank saves. Before any update there are none."""
        pieces = {}
        if self.counters().updates:
            for moment in _ADAM_MOMENTS:
                for name, piece in self._local_pieces(moment).items():
                    pieces[f"{moment}.{name}"] = piece
        return self._pieces_to_write(pieces)

    def counters(self) -> OptimizerCounters:
        """Returns the optimizer's state other than its tensors."""
        states = list(self.optimizer.state.values())
        updates = int(states[0]["step"]) if states else 0
        loss_scale = self._loss_scaler.cur_scale if self._uses_loss_scaling else None
        return OptimizerCounters(updates=updates, loss_scale=loss_scale)

    def restore(self, checkpoint: StoredTensors, counters: OptimizerCounters, any_inputs: StepInputs) -> None:
        """Loads the master weights and the optimizer's state from the checkpoint that the engine was made from.

        The live weights are that checkpoint's already, but DeepSpeed may have made the masters from rounded values.
        `any_inputs` may be those of any step, since they only feed a dummy step.
        """
        # DeepSpeed allocates Adam's state in its first step. So take one that changes no weight.
        fillers = [MicroBatch(batch, is_filler=True) for batch, _ in any_inputs.micro_batches]
        self.start_step(any_inputs._replace(micro_batches=fillers), lr=0)

        with self.ranks.together():
            for name, piece in self._local_pieces(moment=None).items():
                piece.values.copy_(checkpoint.read(name, piece.range))
            if counters.updates:
                for moment in _ADAM_MOMENTS:
                    for name, piece in self._local_pieces(moment).items():
                        piece.values.copy_(checkpoint.read(f"{moment}.{name}", piece.range))

        self._set_update_count(counters.updates)
        if self._uses_loss_scaling and counters.loss_scale:
            self._loss_scaler.cur_scale = counters.loss_scale

    def _local_pieces(self, moment: str | None) -> Pieces:
        """Returns views of all that this rank holds of an Adam moment or, given None, of the master weights."""
        pieces = {}
        if self.train.zero_stage == 0:
            for name, master in zip(self._trained_parameters, self._master_weights, strict=True):
                pieces[name] = Piece.whole(self.optimizer.state[master][moment] if moment else master)
            return pieces

        for name, parameter in self._trained_parameters.items():
            fragment = self._internals.fp32_fragment(self.engine, parameter, moment)
            if fragment is None:
                continue
            # The last ranks' fragments end in padding, or are nothing else. Even an empty tensor has a first piece.
            shape = self._shapes[name]
            elements_from_start = math.prod(shape) - fragment.start
            if elements_from_start > 0 or fragment.start == 0:
                pieces[name] = Piece(shape, fragment.start, fragment.values.detach()[:elements_from_start])
        return pieces

    def _pieces_to_write(self, local_pieces: Pieces) -> Pieces:
        """Returns what this rank writes. At stage 0 every rank holds everything, so each writes an equal range."""
        if self.train.zero_stage > 0:
            return local_pieces

        pieces = {}
        for name, piece in local_pieces.items():
            size = math.ceil(len(piece.values) / self.ranks.count)
            start = self.ranks.index * size
            # The main rank writes a piece even of an empty tensor, so that the checkpoint has its name and shape.
            if start < len(piece.values) or self.ranks.is_main:
                pieces[name] = Piece(piece.shape, start, piece.values[start : start + size])
        return pieces

    def _set_update_count(self, updates: int) -> None:
        for state in self.optimizer.state.values():
            state["step"].fill_(updates)


def _prepare_environment(ranks: Ranks) -> None:
    """Sets the environment variables that accelerate and DeepSpeed read as they start."""
    # The recipe has decided, so accelerate must not find the launcher's choices.
    for name in list(os.environ):
        if name.startswith("ACCELERATE_"):
            del os.environ[name]
    os.environ["DS_ACCELERATOR"] = ranks.device.type
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(ranks.device)
    os.environ.setdefault("LOCAL_RANK", "0")
    # These warnings are about DeepSpeed's own calls.
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")


def _make_accelerator(config: dict[str, Any], precision: Precision, ranks: Ranks) -> Accelerator:
    return Accelerator(
        mixed_precision="no" if precision == "fp32" else precision,
        gradient_accumulation_steps=config["gradient_accumulation_steps"],
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False),
        # Without a backend, each rank on a CPU believes that it is alone.
        kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")] if ranks.device.type == "cpu" else [],
    )
