"""The training loop: data parallel, resumable, with model selection on validation data.

All randomness is a function of the seed and the step, so a checkpoint needs no generator state.
"""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.tracking import get_available_trackers
from accelerate.utils import recursively_apply, send_to_device
from torch import nn

from egokit.models import checkpoints
from egokit.models.config import OptimizerConfig
from egokit.training.checkpointing import TrainingState
from egokit.utils import distributed, storage
from egokit.utils.devices import get_device, use_autocast
from egokit.utils.errors import InputError, format_items
from egokit.utils.precision import resolve_precision
from egokit.utils.prefetch import prefetch_map
from egokit.utils.progress import make_progress_bar

# Reading a loss blocks until the device is idle. So on a GPU, losses are read, generators are
# reseeded and checkpoints are saved only once in this many steps.
GPU_SYNC_INTERVAL = 50
MAX_GRADIENT_NORM = 1.0


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed torch inside the block, and restore the caller's random state afterwards."""
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        _set_seed(seed)
        yield


def _set_seed(seed: int) -> None:
    if get_device().type == "cpu":  # `torch.manual_seed` is too slow to call at every step.
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)


def all_gather_rows(local_rows: torch.Tensor, batch_size: int) -> torch.Tensor:
    """Gather the rows of all processes. A loss on them has the single-process gradient."""
    if (process_count := distributed.get_process_count()) == 1:
        return local_rows
    padded = local_rows.new_zeros(batch_size, local_rows.shape[1])
    padded[distributed.get_rank() :: process_count] = local_rows
    gathered = padded.detach().clone()
    torch.distributed.all_reduce(gathered)
    # DDP averages the gradients over the processes, and this factor makes that a sum.
    return gathered + process_count * (padded - padded.detach())


def _create_optimizer(model: nn.Module, config: OptimizerConfig) -> torch.optim.Optimizer:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [w for w in weights if w.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [w for w in weights if w.ndim <= 1], "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, config.rate, fused=True)


def _compute_learning_rate(peak_rate: float, step: int, step_count: int) -> float:
    warm_up = (step + 1) / (1 + step_count // 20)
    decay = (1 + math.cos(math.pi * step / step_count)) / 2
    return peak_rate * min(warm_up, 1) * decay


def _iter_batch_indices(
    example_count: int, steps_per_epoch: int, steps: range, seed: int
) -> Iterator[tuple[int, np.ndarray]]:
    for step in steps:
        epoch, offset = divmod(step, steps_per_epoch)
        if offset == 0 or step == steps.start:
            order = np.random.default_rng([seed, epoch]).permutation(example_count)
        yield step, order[offset::steps_per_epoch]


def _create_accelerator(config: OptimizerConfig, find_unused_parameters: bool) -> Accelerator:
    trackers = [config.log_with] if isinstance(config.log_with, str) else config.log_with
    installed_trackers = [str(tracker) for tracker in get_available_trackers()]
    if missing := set(trackers) - set(installed_trackers):  # accelerate would ignore them.
        raise InputError(
            f"`log_with` names {format_items(sorted(missing))}, but the installed trackers are: "
            f"{format_items(installed_trackers) or 'none'}. Correct the name, or install the "
            "tracker's package, as in `pip install tensorboard`."
        )
    ddp_options = DistributedDataParallelKwargs(find_unused_parameters=find_unused_parameters)
    return Accelerator(
        cpu=get_device().type == "cpu",
        log_with=list(trackers) or None,
        project_dir=Path(config.log_directory).expanduser(),
        kwargs_handlers=[ddp_options],
    )


def _record_losses(losses: list[torch.Tensor], state: TrainingState) -> None:
    for loss in torch.stack(losses).tolist():
        state.losses.append(loss)
        step = len(state.losses)
        if not math.isfinite(loss):
            raise InputError(f"The loss is {loss} at step {step}. Lower the `rate`.")
        state.accelerator.log({"train/loss": loss}, step)


def fit[Batch](
    objective: nn.Module,
    load_batch: Callable[[np.ndarray, np.random.Generator], Batch],
    example_count: int,
    validate: Callable[[], float],
    config: OptimizerConfig,
    seed: int,
    output_directory: Path,
    *,
    find_unused_parameters: bool = False,
    reader_count: int = 1,
) -> None:
    """Train `objective`, and leave it with the weights of its best epoch.

    Args:
        objective: Maps a batch to its loss.
        load_batch: Builds a batch from example indices. Tensors in lists, tuples and dicts are
            moved to the device.
        example_count: Number of training examples.
        validate: Returns the validation score after an epoch. Higher is better.
        config: Optimizer, precision and tracker settings.
        seed: Determines the batches and the dropout masks.
        output_directory: Receives `history.json`. Training resumes from a checkpoint in it.
        find_unused_parameters: Whether a batch can leave a trainable parameter without a gradient.
        reader_count: Number of threads that call `load_batch`.
    """
    accelerator = _create_accelerator(config, find_unused_parameters)
    device, precision = accelerator.device, resolve_precision(config.precision)
    optimizer = _create_optimizer(objective.to(device), config)
    prepared_objective, optimizer = accelerator.prepare(objective.train(), optimizer)
    state = TrainingState(accelerator, objective, output_directory / "checkpoints")
    state.load_latest()
    steps_per_epoch = math.ceil(example_count / config.batch_size)
    steps = range(len(state.losses), steps_per_epoch * config.epochs)
    sync_interval = 1 if device.type == "cpu" else GPU_SYNC_INTERVAL

    def read_batch(request: tuple[int, np.ndarray]) -> Batch:
        step, indices = request
        batch = load_batch(indices, np.random.default_rng([seed, step, 1]))
        if device.type == "cuda":  # Only a copy from pinned memory is asynchronous.
            with torch.cuda.device(device):
                batch = recursively_apply(torch.Tensor.pin_memory, batch)
        return batch

    def run_step(step: int, batch: Batch) -> torch.Tensor:
        for group in optimizer.param_groups:
            group["lr"] = _compute_learning_rate(config.rate, step, steps.stop)
        optimizer.zero_grad()
        try:
            with use_autocast(precision):
                loss = prepared_objective(send_to_device(batch, device, device.type == "cuda"))
            accelerator.backward(loss)
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"A batch of {config.batch_size:,} in {precision} does not fit in GPU memory. "
                "Lower `batch_size`, or use more devices."
            ) from error
        accelerator.clip_grad_norm_(objective.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        return loss.detach()

    with ExitStack() as stack:
        stack.enter_context(use_seed(seed))
        run_name = f"{output_directory.parent.name}-{output_directory.name}-seed{seed}"
        accelerator.init_trackers(run_name, {name: str(value) for name, value in config})
        for tracker in accelerator.trackers:  # `end_training` would also end the process group.
            stack.callback(tracker.finish)
        label = "Training" if accelerator.is_main_process else None
        progress_bar = stack.enter_context(make_progress_bar(label, steps.stop, steps.start))
        requests = _iter_batch_indices(example_count, steps_per_epoch, steps, seed)
        batches = stack.enter_context(closing(prefetch_map(read_batch, requests, reader_count)))
        pending_losses: list[torch.Tensor] = []
        for step, batch in zip(steps, batches, strict=True):
            if not pending_losses:
                _set_seed(int(storage.hash_values(seed, step, accelerator.process_index), 16))
            pending_losses.append(run_step(step, batch))
            progress_bar.update()
            is_epoch_end = (step + 1) % steps_per_epoch == 0
            if len(pending_losses) < sync_interval and not is_epoch_end:
                continue
            _record_losses(pending_losses, state)
            pending_losses.clear()
            progress_bar.set_postfix(loss=f"{state.losses[-1]:.3f}", refresh=False)
            if is_epoch_end:
                objective.eval()
                state.add_score(validate())
                objective.train()
                accelerator.log({"validation/score": state.scores[-1]}, step + 1)
            if step + 1 < steps.stop:
                state.save_if_due()
    objective.eval().load_state_dict(state.best_weights, strict=False)
    if accelerator.is_main_process:
        history = {"version": checkpoints.VERSION, "losses": state.losses, "scores": state.scores}
        storage.write_text(output_directory / checkpoints.HISTORY, json.dumps(history))
        for path in (state.directory, *output_directory.glob(".draft-*")):
            storage.remove(path)
