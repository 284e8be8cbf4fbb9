import pytest
import timm
import torch
import torchvision
from torch.utils.flop_counter import FlopCounterMode

from attrdet.victim import Victim, kernels, to_unit
from attrdet.victim.loading import prepare
from attrdet.victim.tuning import gradient, tune
from attrdet.victim.windows import Window
from tests import victims
from tests.helpers import CPU, TINY

MODELS = {
    "resnet": lambda: timm.create_model("resnet26", zero_init_last=False),
    "torchvision": torchvision.models.resnet18,
    "regnet": lambda: timm.create_model("regnety_002", zero_init_last=False),
    "densenet": lambda: torchvision.models.DenseNet(8, (2, 2), 16),
    "mobilenet": lambda: timm.create_model("mobilenetv2_050"),
    "convnext": lambda: timm.create_model("convnext_atto"),
    "vit": lambda: timm.create_model("vit_tiny_patch16_224", img_size=96, depth=2),
    "untraceable": victims.Branching,
}


def first_logit(logits):
    return logits[:, 0]


def assert_near(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).norm() <= 0.02 * b.norm()  # A ReLU at its kink may fall either way.


@pytest.mark.parametrize("name", MODELS)
def test_whole_and_patch_gradients_match_the_unmodified_model(name):
    torch.manual_seed(0)
    size = 32 if name == "untraceable" else 96
    victim = Victim(*prepare(MODELS[name](), size), "fp32", CPU)
    assert victim.network.fused or name in ("vit", "untraceable")
    images, patches = torch.rand(4, 3, size, size), torch.rand(4, 3, 9, 9)
    assert_near(*(gradient(f, images, first_logit) for f in (victim.network, victim.reference)))

    corners = torch.tensor([[0, 0], [size - 9, size - 9], [5, size - 9], [12, 7]])

    def pasted(contents):
        patched = images.clone()
        for row, (top, left) in enumerate(corners):
            patched[row, :, top : top + 9, left : left + 9] = contents[row]
        return victim.reference(patched)

    restricted = victim.network.of_patch(images, Window(corners, (9, 9)))
    assert_near(*(gradient(f, patches, first_logit) for f in (restricted, pasted)))


def test_a_patch_needs_less_arithmetic_than_the_image(resnet, monkeypatch):
    monkeypatch.setattr(kernels, "OneDnnKernel", kernels.Kernel)  # Which the counter knows.
    images = resnet.probe()
    network = tune(resnet.reference, images, [torch.float32])
    restricted = network.of_patch(images, Window(torch.tensor([[90, 90], [3, 150]]), (39, 39)))
    with FlopCounterMode(display=False) as whole:
        network(images)
    with FlopCounterMode(display=False) as patch:
        restricted(images[..., :39, :39])
    assert 0 < patch.get_total_flops() < 0.6 * whole.get_total_flops()


def test_fp16_keeps_a_tiny_gradient(tiny, monkeypatch):
    monkeypatch.setattr(kernels, "OneDnnKernel", kernels.Kernel)  # The one that a GPU uses.
    images = tiny.probe()
    network = tune(tiny.reference, images, [torch.float16, torch.float32])
    assert network.dtype == torch.float16
    ours, theirs = (
        gradient(f, images, lambda z: 1e-12 * z[:, 0])[1] for f in (network, tiny.reference)
    )
    assert torch.cosine_similarity(1e12 * ours.flatten(), 1e12 * theirs.flatten(), dim=0) > 0.98


def test_a_format_that_overflows_is_passed_over():
    model = victims.tiny().requires_grad_(False)
    model[0].weight *= 1e6
    network = tune(model, torch.rand(2, 3, 32, 32), [torch.float16, torch.float32])
    assert network.dtype == torch.float32


def test_running_out_of_memory_halves_the_batch():
    victim = Victim(*prepare(victims.tiny()), "fp32", CPU)

    def double(rows):
        if len(rows) > 3:
            raise torch.OutOfMemoryError
        return 2 * rows

    assert victim.in_batches(double, torch.arange(10)).tolist() == list(range(0, 20, 2))
    assert victim.batch_size == 2


def test_sixteen_bits_leave_close_calls_to_fp32(pixels):
    victim = Victim.load(TINY, device=CPU)
    logits = torch.tensor([[10.0, 9.95, 0], [1, 10, 2]])
    assert victim.network.clear_classes(logits).tolist() == [-1, 1]
    known = victim.network.clear_classes(victim.network(to_unit(pixels)))
    known[0] = -1
    assert torch.equal(victim.predict(pixels, known), victim.reference(to_unit(pixels)).argmax(1))
