"""Tells the user what a training job is about to do, and warns of settings that will waste it."""

from dkd.config.recipe import Train
from dkd.distributed.ranks import Ranks
from dkd.reporting.progress import format_count, log
from dkd.sdk.nn.flops import measure_peak_flops
from dkd.sdk.nn.precision import DTYPES, Precision
from dkd.sdk.student import StudentModel
from dkd.training.loader import StepDataset
from dkd.training.meter import small_batch_warning
from dkd.training.schedule import Schedule

_BATCHES_TO_INSPECT = 8


def describe_layout(train: Train, precision: Precision, ranks: Ranks, *, has_fixed_shapes: bool) -> str:
    """Returns a phrase that says how the job trains, as in `2 ranks on CUDA, ZeRO-3, bf16, compiled`."""
    options = {
        "optimizer offloaded": train.offload_optimizer,
        "parameters offloaded": train.offload_parameters,
        "activation checkpointing": train.activation_checkpointing,
        f"{train.accumulation} micro-batches": train.accumulation > 1,
        "fixed shapes": has_fixed_shapes,
        "compiled": train.compile,
    }
    active_options = [option for option, is_on in options.items() if is_on]
    return ", ".join([str(ranks), f"ZeRO-{train.zero_stage}", precision, *active_options])


def announce_student(student: StudentModel, total_steps: int, layout: str) -> None:
    """Logs the number of trainable parameters, the number of steps, and the layout."""
    total_count = sum(parameter.numel() for parameter in student.parameters())
    trained_count = sum(parameter.numel() for parameter in student.parameters() if parameter.requires_grad)
    size = f"{trained_count:,} of {total_count:,}" if trained_count < total_count else f"{total_count:,}"
    log.info(f"Training {size} parameters for {total_steps:,} steps: {layout}.")


def announce_schedule(schedule: Schedule, validation_records: int, unit: str) -> None:
    """Logs the length of the warm-up, and how often and on how much the student is validated."""
    warmup = "no warm-up"
    if schedule.warmup_steps:
        warmup = f"a warm-up of {format_count(schedule.warmup_steps, 'steps')}"

    if schedule.validate_every is None:
        frequency = "after each epoch"
    elif schedule.validate_every >= schedule.total_steps:
        frequency = "after the last step"
    else:
        frequency = f"every {format_count(schedule.validate_every, 'steps')}"
    log.info(f"It has {warmup}, and is validated on {format_count(validation_records, unit)} {frequency}.")


def warn_of_wasteful_settings(train: Train, dataset: StepDataset, precision: Precision, ranks: Ranks) -> None:
    """Warns of batches that leave ranks or GPUs idle, and of a warm-up that never ends. Every rank must call it."""
    plan = dataset.plan
    passes_per_step = ranks.count * train.accumulation
    largest_batch = max(len(plan.batch(step)) for step in range(1, _BATCHES_TO_INSPECT + 1))
    if largest_batch < passes_per_step:
        log.warning(
            f"A batch has about {largest_batch} samples to divide among {passes_per_step} ranks and micro-batches, "
            "so some are idle. Use fewer, or a larger batch."
        )

    if plan.schedule.warmup_steps > plan.total_steps:
        log.warning(
            f"The warm-up of {plan.schedule.warmup_steps:,} steps is longer than the run, so the learning rate never "
            "reaches train.lr. Set train.warmup_steps=auto."
        )

    if ranks.device.type != "cpu":
        flops_per_second = measure_peak_flops(ranks.device, DTYPES[precision])
        with ranks.together():
            warning = small_batch_warning(dataset, flops_per_second) if ranks.is_main else None
            if warning:
                log.warning(warning)
