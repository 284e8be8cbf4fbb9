"""The GPU path, in one process. It needs no Ray and no download."""

import pytest
import torch

from attrdet import Detector
from attrdet.recipe import Recipe
from attrdet.stages.generate import generate_in_process
from attrdet.stages.planning import plan_work
from attrdet.stages.ranks import Ranks
from attrdet.stages.syllabus import plan_training
from attrdet.stages.train import train_detectors
from attrdet.store.folder import Folder
from attrdet.store.run import Run
from tests.helpers import TINY

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")
CUDA = torch.device("cuda")


def test_a_detector_trained_on_a_gpu_agrees_with_itself_on_a_cpu(photos, tmp_path):
    run, recipe = Run(Folder.at(tmp_path)), Recipe(victim=TINY)
    generate_in_process(plan_work(Folder.at(photos), run, recipe), CUDA)
    train_detectors(plan_training(run, recipe, TINY), Ranks(CUDA), lambda *_: None, None)
    files = sorted(photos.iterdir())
    gpu, cpu = (Detector(tmp_path, TINY, "fp32", d)(files, repair=True) for d in ("cuda", "cpu"))
    assert [v.predicted_class for v in gpu] == [v.predicted_class for v in cpu]
    assert [v.score for v in gpu] == pytest.approx([v.score for v in cpu], abs=0.2)
