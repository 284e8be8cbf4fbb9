"""The Ray Train job: one rank per GPU, or gloo ranks on CPUs."""

import logging
import os
import uuid
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import ray.train
import torch
import torch.distributed as dist
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.train.torch.config import _TorchBackend

from attrdet.errors import InputError
from attrdet.farm.embedded import environment
from attrdet.farm.pool import ATTEMPTS, explain
from attrdet.farm.slots import Slots
from attrdet.recipe import fingerprint
from attrdet.stages.ranks import Ranks
from attrdet.stages.syllabus import Syllabus

# Reporting an epoch waits for the controller's next look at the workers, by default 2 s away.
CONTROLLER = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2"}


@dataclass
class FileRendezvous(TorchConfig):
    """Ranks on one machine meet through a file: torch's TCP store listens on every interface."""

    folder: str = ""

    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _FileBackend


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        url, count = Path(backend_config.folder, uuid.uuid4().hex).as_uri(), len(worker_group)
        joins = [
            worker_group.execute_single_async(rank, _join, backend_config.backend, url, rank, count)
            for rank in range(count)
        ]
        ray.get(joins)


def _join(backend: str, url: str, rank: int, count: int) -> None:
    dist.init_process_group(backend, init_method=url, rank=rank, world_size=count)


def fit(syllabus: Syllabus, slots: Slots, scratch: Path | None) -> None:
    folder = syllabus.run.folder
    # The same name resumes. Detectors train in order, so the last is the same until the end.
    name = "train-" + fingerprint(syllabus.detectors[-1].fingerprint, slots.count)
    gpus = slots.gpu and ray.get(_has_cuda.remote())
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    with environment(CONTROLLER):
        trainer = TorchTrainer(
            _rank,
            train_loop_config={"syllabus": syllabus},
            torch_config=(
                FileRendezvous(backend="nccl" if gpus else "gloo", folder=str(scratch))
                if scratch
                else TorchConfig(backend="nccl" if gpus else "gloo")
            ),
            scaling_config=ray.train.ScalingConfig(
                num_workers=slots.count, use_gpu=gpus, resources_per_worker={"CPU": slots.cpus}
            ),
            run_config=ray.train.RunConfig(
                name=name,
                storage_path=folder.path("checkpoints"),
                storage_filesystem=folder.filesystem,
                checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
                failure_config=ray.train.FailureConfig(
                    max_failures=ATTEMPTS - 1, controller_failure_limit=ATTEMPTS - 1
                ),
                worker_runtime_env={"env_vars": slots.environment()},
            ),
        )
        try:
            result = trainer.fit()
        except ray.train.TrainingFailedError as error:
            failures = getattr(error, "worker_failures", {})
            raise explain(next(iter(failures.values()), error), "Training") from error
    if mistake := (result.metrics or {}).get("mistake"):
        folder.delete(f"checkpoints/{name}")
        raise InputError(mistake)


@ray.remote(num_cpus=0, num_gpus=1)
def _has_cuda() -> bool:
    """False for GPUs that are only declared to Ray, and for a CPU build of torch."""
    return torch.cuda.is_available()


def _rank(config: dict[str, Syllabus]) -> None:
    from attrdet.stages.train import train_detectors

    def report(epoch: dict[str, float], folder: Path | None) -> None:
        ray.train.report(epoch, ray.train.Checkpoint.from_directory(folder) if folder else None)

    context, checkpoint = ray.train.get_context(), ray.train.get_checkpoint()
    device = get_device() if dist.get_backend() == "nccl" else torch.device("cpu")
    ranks = Ranks(device, context.get_world_rank(), context.get_world_size())
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    with checkpoint.as_directory() if checkpoint else nullcontext() as resume:
        train_detectors(config["syllabus"], ranks, report, Path(resume) if resume else None)
