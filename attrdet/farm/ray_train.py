"""The Ray Train job: one rank per GPU, or gloo ranks on CPUs."""

import logging
import os
import sys
import tempfile
import uuid
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import ray
import ray.train
import torch
import torch.distributed as dist
from ray.train.torch import TorchConfig, get_device
from ray.train.torch.config import _TorchBackend
from ray.train.v2.api.config import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.torch.torch_trainer import TorchTrainer

from attrdet.console import say
from attrdet.errors import AttrdetError, InputError
from attrdet.farm.embedded import environment
from attrdet.farm.pool import ATTEMPTS, NOT_PLACED, PLACEMENT_SECONDS, explain
from attrdet.farm.slots import Slots
from attrdet.recipe import fingerprint
from attrdet.stages.ranks import Ranks
from attrdet.stages.syllabus import Syllabus

CONTROLLER = {
    # Reporting an epoch waits for the controller's next look at the workers, by default 2 s away.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # A user's victim may open files by relative paths.
}
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def fit(syllabus: Syllabus, slots: Slots) -> None:
    """Trains, and after a failure that is not the user's mistake resumes from the checkpoint."""
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    with environment(CONTROLLER):
        for attempt in range(1, ATTEMPTS + 1):
            try:
                _trainer(syllabus, slots).fit()
                return
            except ray.exceptions.GetTimeoutError as error:
                raise AttrdetError(NOT_PLACED) from error
            except ray.train.TrainingFailedError as error:
                failures = getattr(error, "worker_failures", {})
                problem = explain(next(iter(failures.values()), error), "Training")
                if isinstance(problem, InputError) or attempt == ATTEMPTS:
                    raise problem from error
                say(f"{problem} Resuming on new workers.")


class _Interruptible(TorchTrainer):
    def _register_sigint_handler(self, controller: Any) -> None:
        """Ray Train's would hide Ctrl-C from us. The ranks end with the driver anyway."""


def _trainer(syllabus: Syllabus, slots: Slots) -> TorchTrainer:
    folder = syllabus.run.folder
    gpus = slots.gpu and ray.get(_has_cuda.remote(), timeout=PLACEMENT_SECONDS)
    return _Interruptible(
        _rank,
        train_loop_config={"syllabus": syllabus},
        torch_config=_Config(backend="nccl" if gpus else "gloo"),
        scaling_config=ScalingConfig(
            num_workers=slots.count, use_gpu=gpus, resources_per_worker={"CPU": slots.cpus}
        ),
        run_config=RunConfig(
            # The same name resumes. Detectors train in order, so the last stays until the end.
            name="train-" + fingerprint(syllabus.detectors[-1].fingerprint),
            storage_path=folder.path("checkpoints"),
            storage_filesystem=folder.filesystem,
            checkpoint_config=CheckpointConfig(num_to_keep=1),
            failure_config=FailureConfig(controller_failure_limit=0),
            worker_runtime_env={"env_vars": slots.environment()},
        ),
    )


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
    with checkpoint.as_directory() if checkpoint else nullcontext() as resume:
        train_detectors(config["syllabus"], ranks, report, Path(resume) if resume else None)


class _Config(TorchConfig):
    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _Backend


class _Backend(_TorchBackend):
    """Ranks on one node meet through a file: torch's TCP store listens on every interface."""

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        nodes = worker_group.execute(lambda: ray.get_runtime_context().get_node_id())
        if len(set(nodes)) > 1:
            super().on_start(worker_group, backend_config)
            return
        self._file = f"attrdet-{uuid.uuid4().hex}"
        meeting = (backend_config.backend, self._file, len(nodes))
        ray.get(
            [worker_group.execute_single_async(i, _join, *meeting, i) for i in range(len(nodes))]
        )

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        if file := getattr(self, "_file", None):
            worker_group.execute_async(lambda: _meeting_place(file).unlink(missing_ok=True))
        super().on_shutdown(worker_group, backend_config)


def _meeting_place(file: str) -> Path:
    return Path(tempfile.gettempdir(), file)


def _join(backend: str, file: str, count: int, rank: int) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK)
    url = _meeting_place(file).as_uri()
    dist.init_process_group(backend, init_method=url, rank=rank, world_size=count)
