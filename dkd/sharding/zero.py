"""The student under DeepSpeed ZeRO, driven by accelerate. Only this module knows how its state is divided.

It takes optimizer steps, and gives and takes this rank's pieces of the fp32 tensors by parameter name. All of its
methods are collective: every rank must call them, in the same order.
"""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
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
from dkd.sharding.gathering import in_step
from dkd.sharding.state import broadcast_buffers, buffer_names, is_large, shapes_of, with_parameters
from dkd.training.loader import Step
from dkd.weights.on_demand import Fetch, move_buffers

Read = Callable[[str, slice], torch.Tensor]
"""From a parameter's name to that range of its flattened values."""
MOMENTS = ("exp_avg", "exp_avg_sq")
_NORM_PIECE = 1 << 18


@dataclass(frozen=True)
class StepResult:
    loss: float
    terms: dict[str, float]
    grad_norm: float | None
    """Before clipping. None where fp16 overflowed, and DeepSpeed skipped the update to lower its scale."""
    flags: list[float]
    """Each of those that the ranks gave, summed over them."""

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm or 0)


class ZeroEngine:
    def __init__(
        self,
        hollow: StudentModel,
        read: Read,
        config: dict[str, Any],
        train: Train,
        precision: Precision,
        ranks: Ranks,
        one_sample: Callable[[], Batch] | None = None,
    ) -> None:
        """It trains a copy of the `hollow` student, with the weights that it `read`s. Compiling needs `one_sample`."""
        self.train, self.precision, self.ranks, self._shapes = train, precision, ranks, shapes_of(hollow)
        self._shared_buffers = buffer_names(hollow) if ranks.count > 1 else []
        self.is_large = is_large(hollow, train)
        _prepare_environment(ranks)
        self._internals = DeepSpeedInternals(ranks.training)
        self.accelerator = _accelerator(config, precision, ranks)
        # Or transformers takes every model for a ZeRO-3 one, and `generate` waits for the other ranks.
        unset_hf_deepspeed_config()
        if ranks.device.type == "cpu":
            self._internals.gather_by_broadcasts()
        if is_divided := train.zero_stage == 3:
            self.student = student = self._divided(hollow, read, config)
        else:
            # DeepSpeed would round the weights anyway. A compiled student's first pass may be on the host, in fp32.
            dtype = torch.float32 if train.compile else DTYPES[precision]
            with ranks.together():
                self.student = student = with_parameters(hollow, partial(_whole, read, dtype))
        # A compiled layer's weights are gathered all at once, and its parts have no hooks to run again.
        gathers_by_part = is_divided and not train.compile
        holding = partial(self._internals.holding_weights_in_use, student) if gathers_by_part else None
        if train.activation_checkpointing and not enable_checkpointing(student, holding):
            log.warning("train.activation_checkpointing does nothing here: the student has no list of layers.")
        compiled_layers = []
        if train.compile and one_sample:
            with ranks.together():
                compiled_layers = compile_student(student, train, one_sample)
            if is_divided and not compiled_layers:
                log.warning("train.compile does nothing at ZeRO-3 here: the student has no list of layers.")
        self.trained = {name: p for name, p in student.named_parameters() if p.requires_grad}
        self.adam = torch.optim.AdamW(self.trained.values(), 0, train.betas, train.eps, train.weight_decay, fused=True)
        self._norm: torch.Tensor | None = None
        # At stage 0 DeepSpeed reports no norm in fp32, and a scaled one in fp16. At 1 and 2 it copies all to fp64.
        if train.zero_stage < 3:
            self.accelerator.state.deepspeed_plugin.deepspeed_config["gradient_clipping"] = 0
            self.adam.register_step_pre_hook(self._clip)
        self.engine, _ = self.accelerator.prepare(student.train(), self.adam)  # It casts weights, and no buffers.
        if is_divided and compiled_layers:
            self._internals.gather_whole_layers(self.engine, compiled_layers)
        if train.zero_stage in (1, 2) and precision == "fp32" and not train.offload_optimizer:
            self._internals.share_fp32_weights(self.engine)
        if train.zero_stage == 2 and ranks.device.type == "cpu" and not train.offload_optimizer:
            self._internals.keep_gradient_buffer(self.engine)
        self._gradient_sums: dict[str, torch.Tensor] = {}
        if precision != "fp32" and train.accumulation > 1 and self.engine.get_data_types()[1] != torch.float32:
            for name, parameter in self.trained.items():
                parameter.register_hook(partial(self._accumulate_in_fp32, name))
        self._set_updates(0)  # At stage 0 in 16 bits, DeepSpeed has made Adam take an empty step.

    def _divided(self, hollow: StudentModel, read: Read, config: dict[str, Any]) -> StudentModel:
        """DeepSpeed divides one empty weight at a time, and each rank then reads its own range of it."""
        import deepspeed

        student, dtype = with_parameters(hollow, lambda _, old: old.data), DTYPES[self.precision]
        move_buffers(student, self.ranks.device)  # DeepSpeed moves nothing of a model that is already divided.
        first: Any = None
        for parameter in student.parameters():
            own_type = dtype if parameter.is_floating_point() else parameter.dtype
            parameter.data = torch.empty(parameter.shape, dtype=own_type, device=self.ranks.device)
            if first is None:
                first, alone = parameter, torch.nn.ParameterList([parameter])
                deepspeed.zero.Init(alone, self.ranks.training, config_dict_or_path=config, dtype=dtype)
            else:
                first.convert_to_zero_parameters([parameter])
            Progress.moved()
        with self.ranks.together():
            for name, parameter in student.named_parameters():
                part = self._internals.live_part(parameter).zero_()
                values = read(name, slice(self.ranks.index * len(part), (self.ranks.index + 1) * len(part)))
                part[: len(values)] = values
                Progress.moved()
        return student

    def close(self) -> None:
        self.engine.destroy()
        self._internals.reset()

    def free_memory(self) -> None:
        """When training has ended, and nothing reads the pieces any more."""
        self._internals.free_tensors(self.engine, self.adam)

    def start_step(self, step: Step, lr: float) -> torch.Tensor:
        """Queues one update on the device, and returns this rank's share of each loss term.

        A term is its sum over all ranks, over its global count.
        """
        for group in self.adam.param_groups:
            group["lr"] = lr
        if self.train.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        # DeepSpeed averages over ranks and micro-batches, and their shares must be added up.
        scale = self.ranks.count * len(step.micro_batches)
        if self._scales and self.train.zero_stage == 0:  # It unscales gradients here, but never scales the loss.
            scale *= self._scaler().cur_scale
        total, passes = torch.zeros(len(step.weights), device=self.ranks.device), step.micro_batches
        if self.is_large:
            passes = [one._replace(batch=part) for one in passes for part in self.student.passes(one.batch)]
        for number, (batch, is_filler) in enumerate(passes, 1):
            sums = self.engine(batch)
            if len(passes) > len(step.micro_batches):
                sums = dict.fromkeys(step.weights, total.new_zeros(())) | sums
            shares = [sums[term] * (0 if is_filler else 1 / step.counts[term]) for term in step.weights]
            loss = sum(weight * share for weight, share in zip(step.weights.values(), shares, strict=True))
            self.accelerator.sync_gradients = number == len(passes)
            self.accelerator.backward(loss * scale)
            total += torch.stack(shares).detach()
        self._gradient_sums.clear()
        broadcast_buffers(self.student, self._shared_buffers, self.ranks)
        return total

    def finish_step(self, step: Step, shares: torch.Tensor, flags: Sequence[bool]) -> StepResult:
        """Sums the loss terms and the `flags` over the ranks. Here the host waits for the device, once."""
        sums = torch.cat([shares, torch.tensor(flags, dtype=shares.dtype).to(shares.device, non_blocking=True)])
        torch.distributed.all_reduce(sums, group=self.ranks.training)
        *values, norm = torch.cat([sums, self._grad_norm().to(sums).view(1)]).tolist()
        terms = dict(zip(step.weights, values, strict=False))
        loss = sum(step.weights[term] * mean for term, mean in terms.items())
        if self._scales and not self.engine.was_step_applied() and self._scaler().cur_scale > 1:
            return StepResult(loss, terms, None, values[len(terms) :])
        # DeepSpeed writes -1 for a norm that is not finite.
        return StepResult(loss, terms, norm if norm >= 0 else math.inf, values[len(terms) :])

    def _accumulate_in_fp32(self, name: str, gradient: torch.Tensor) -> torch.Tensor:
        """At stages 0 and 1, autograd would add up micro-batches in 16 bits. It is given their sum instead."""
        if name in self._gradient_sums:
            self._gradient_sums[name] += gradient
        else:
            self._gradient_sums[name] = gradient.float()
        self.trained[name].grad = None
        return self._gradient_sums[name].to(gradient.dtype)

    def _clip(self, *_: Any) -> None:
        masters = [master for master in self._masters() if master.grad is not None]
        # One fp32 sum over a whole partition would lose its small terms.
        pieces = [piece for master in masters for piece in master.grad.flatten().split(_NORM_PIECE)]
        square = torch.nn.utils.get_total_norm(pieces, foreach=True).square().to(self.ranks.device)
        if self.train.zero_stage:  # Each rank has its own part of the gradient.
            torch.distributed.all_reduce(square, group=self.ranks.training)
        self._norm = square.sqrt()
        if self.train.clip_norm:
            torch.nn.utils.clip_grads_with_norm_(masters, self.train.clip_norm, self._norm)

    def _grad_norm(self) -> torch.Tensor:
        if not self.engine.was_step_applied():
            return torch.tensor(math.inf)
        return torch.as_tensor(self.engine.get_global_grad_norm() if self.train.zero_stage == 3 else self._norm)

    def has_weights_in(self, dtype: torch.dtype) -> bool:
        """Whether this rank has them all in this type, so that `weights` copies nothing."""
        return DTYPES[self.precision] == dtype and self.train.zero_stage < 3

    def weights(self, dtype: torch.dtype = torch.float32) -> AbstractContextManager[Fetch]:
        """The live weights, with floats in this type. Inside the block each rank asks for those that it needs."""
        parameters = dict(self.student.named_parameters())
        if self.train.zero_stage < 3:
            return nullcontext(lambda name: _converted(parameters[name].data, dtype))

        def gather(name: str) -> torch.Tensor:
            part, shape = self._internals.live_part(parameters[name]), self._shapes[name]
            whole = self._internals.gathered(part.to(self.ranks.device))
            return _converted(whole[: math.prod(shape)].view(shape), dtype)

        return in_step(list(parameters), gather, self.ranks)

    def own_weights(self) -> Pieces:
        """Views of the trained fp32 weights that this rank saves. No other rank has the same."""
        return self._divided_for_saving(self._held(None))

    def own_moments(self) -> Pieces:
        moments = MOMENTS if self.counters().updates else ()
        held = {f"{moment}.{name}": piece for moment in moments for name, piece in self._held(moment).items()}
        return self._divided_for_saving(held)

    def _divided_for_saving(self, held: Pieces) -> Pieces:
        if self.train.zero_stage:
            return held
        own, index = {}, self.ranks.index
        for name, (shape, _, values) in held.items():
            size = -(-len(values) // self.ranks.count)
            if index * size < len(values) or self.ranks.is_main:
                own[name] = Piece(shape, index * size, values[index * size : (index + 1) * size])
        return own

    def _held(self, moment: str | None) -> Pieces:
        """Views of all that this rank has of the trained fp32 weights, or of one of the `MOMENTS`."""
        held = {}
        for number, (name, parameter) in enumerate(self.trained.items()):
            shape = self._shapes[name]
            if self.train.zero_stage == 0:
                master = self._masters()[number]
                held[name] = Piece.whole(self.adam.state[master][moment] if moment else master)
            elif found := self._internals.fp32_part(self.engine, parameter, moment):
                start, values = found
                if start < math.prod(shape) or not start:  # The last ranks' parts end in padding.
                    held[name] = Piece(shape, start, values.detach()[: math.prod(shape) - start])
        return held

    def counters(self) -> OptimizerCounters:
        updates = int(next(iter(self.adam.state.values()))["step"]) if self.adam.state else 0
        return OptimizerCounters(updates=updates, loss_scale=self._scaler().cur_scale if self._scales else None)

    def restore(self, stored: StoredTensors, counters: OptimizerCounters, step: Step) -> None:
        """The student came in with these weights, which DeepSpeed may have rounded. `step` is any batch."""
        # DeepSpeed makes room for Adam's state in its first step. This one changes no weight.
        empty = step._replace(micro_batches=[m._replace(is_filler=True) for m in step.micro_batches])
        self.start_step(empty, lr=0)
        with self.ranks.together():
            for moment in (None, *MOMENTS) if counters.updates else (None,):
                for name, piece in self._held(moment).items():
                    piece.values.copy_(stored.read(f"{moment}.{name}" if moment else name, piece.range))
        self._set_updates(counters.updates)
        if self._scales and counters.loss_scale:
            self._scaler().cur_scale = counters.loss_scale

    def _set_updates(self, updates: int) -> None:
        for state in self.adam.state.values():
            state["step"].fill_(updates)

    def _masters(self) -> list[Any]:
        """The fp32 tensors that Adam updates: this rank's partition, or at stage 0 one for each of `trained`."""
        return self.adam.param_groups[0]["params"]

    @property
    def _scales(self) -> bool:
        return self.precision == "fp16"

    def _scaler(self) -> Any:
        return self._internals.loss_scaler(self.engine)


def _whole(read: Read, dtype: torch.dtype, name: str, like: torch.Tensor) -> torch.Tensor:
    weight = read(name, slice(None)).view(like.shape)
    return weight.to(dtype if weight.is_floating_point() else weight.dtype, copy=True)


def _converted(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return weight.to(dtype) if weight.is_floating_point() else weight


def _prepare_environment(ranks: Ranks) -> None:
    # The recipe has decided, so accelerate must not find the launcher's choices.
    for name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
        del os.environ[name]
    os.environ["DS_ACCELERATOR"] = ranks.device.type
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(ranks.device)
    os.environ.setdefault("LOCAL_RANK", "0")
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")  # About DeepSpeed's calls.


def _accelerator(config: dict[str, Any], precision: Precision, ranks: Ranks) -> Accelerator:
    return Accelerator(
        mixed_precision="no" if precision == "fp32" else precision,
        gradient_accumulation_steps=config["gradient_accumulation_steps"],
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False),
        # Without a backend, each rank on a CPU believes that it is alone.
        kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")] if ranks.device.type == "cpu" else [],
    )
