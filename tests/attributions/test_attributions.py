import captum.attr
import numpy as np
import pytest
import skimage.data
import torch
from captum.attr import visualization
from matplotlib.colors import LinearSegmentedColormap
from PIL import Image
from torch import nn

from attrdet.attributions import attribute, check_attributions, heatmaps
from attrdet.attributions.heatmap import render
from attrdet.attributions.path import place_samples
from attrdet.errors import InputError
from attrdet.recipe import Attribution
from attrdet.victim import Victim, to_unit
from attrdet.victim.loading import prepare
from tests import victims
from tests.helpers import CPU, SAMPLES, as_pixels

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PAPER = Attribution()


def correlation(a, b):
    return np.corrcoef(np.ravel(a), np.ravel(b))[0, 1]


@pytest.fixture(scope="module")
def samples():
    return as_pixels(
        Image.fromarray(getattr(skimage.data, n)()).resize((224, 224)) for n in SAMPLES
    )


def test_ig_gbp_and_the_heat_map_match_captum(resnet, samples):
    image, target = to_unit(samples[1:2]), resnet.predict(samples[1:2])
    baseline = torch.tensor(resnet.traits.mean).view(1, 3, 1, 1).expand_as(image)
    ours = attribute(resnet, ["ig", "gbp"], PAPER, image, target)
    theirs = {
        "ig": captum.attr.IntegratedGradients(resnet.reference).attribute(
            image, baseline, target, method="riemann_trapezoid", internal_batch_size=10
        ),
        "gbp": captum.attr.GuidedBackprop(resnet.reference).attribute(image.clone(), target),
    }
    blue = LinearSegmentedColormap.from_list(
        "", [(0, "#ffffff"), (0.25, "#0000ff"), (1, "#0000ff")]
    )
    for name, expected in theirs.items():
        assert correlation(ours[name], expected.detach()) >= 0.99
        _, axes = visualization.visualize_image_attr(
            expected[0].permute(1, 2, 0).detach().numpy(), cmap=blue, use_pyplot=False
        )
        drawn = axes.images[0].to_rgba(axes.images[0].get_array(), bytes=True)[..., :3]
        rendered = render(ours[name])[0].permute(1, 2, 0).numpy()
        assert correlation(rendered[..., 0], drawn[..., 0]) >= 0.99
        assert np.abs(rendered.astype(int) - drawn).mean() < 4


class Power(nn.Module):
    """F(x) = (w · x) ** power"""

    input_size = 16

    def __init__(self, power):
        super().__init__()
        self.power, self.weight = power, nn.Parameter(torch.linspace(-1, 3, 768) / 400)

    def forward(self, x):
        value = (x.flatten(1) @ self.weight) ** self.power
        return torch.stack([value, -value], dim=1)


@pytest.mark.parametrize("power", [2, 3])
def test_ig_and_idg_match_their_closed_forms(power):
    victim = Victim(*prepare(Power(power)), "fp32", CPU)
    images = torch.rand(5, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    settings = Attribution(baseline="black", points=200)
    maps = attribute(victim, ["ig", "idg"], settings, images, torch.zeros(5).long())
    terms = images * victim.reference.weight.view(3, 16, 16)
    s = terms.sum((1, 2, 3), keepdim=True)
    # With F = (αs)^p: ∇F = p (αs)^(p-1) w and dF/dα = p (αs)^(p-1) s.
    torch.testing.assert_close(maps["ig"], terms * s ** (power - 1), rtol=0.01, atol=1e-7)
    idg = terms * power**2 / (2 * power - 1) * s ** (2 * power - 1)
    torch.testing.assert_close(maps["idg"], idg, rtol=0.03, atol=1e-7)


def test_idg_places_samples_by_slope():
    # Slopes 0, 1, 0.1, 5 have shares 0, 0.82, 0.08, 4.1: four samples, and one spare.
    intervals, alphas, widths, extra = place_samples(torch.tensor([0, 0, 1, 1.1, 6.1]))
    assert intervals.tolist() == [1, 3, 3, 3, 3]
    assert alphas.tolist() == [0.25, 0.75, 0.8125, 0.875, 0.9375]
    assert widths.tolist() == [0.25, *[0.0625] * 4]
    assert extra.tolist() == [False, False, True, True, True]
    assert len(place_samples(torch.zeros(50))[0]) == 50


def test_default_precision_keeps_the_heat_maps(resnet, samples):
    fast = Victim(resnet.reference, resnet.traits, "auto", CPU)
    if fast.network.dtype == torch.float32:
        pytest.skip("this CPU has no bf16")
    names, classes = ["ig", "gbp", "idg", "detail"], resnet.predict(samples)
    ours, exact = (heatmaps(victim, names, PAPER, samples, classes) for victim in (fast, resnet))
    for name in names:
        assert np.mean(list(map(correlation, ours[name][:, 0], exact[name][:, 0]))) >= 0.9, name


def test_gbp_guides_an_untraceable_model(tiny, pixels):
    untraceable = Victim(*prepare(victims.Branching()), "fp32", CPU)
    arguments = (["gbp"], PAPER, to_unit(pixels), tiny.predict(pixels))
    torch.testing.assert_close(attribute(untraceable, *arguments), attribute(tiny, *arguments))


@pytest.mark.parametrize("name", ["gbp", "captum:GuidedBackprop"])
@pytest.mark.parametrize("model", [victims.smooth, lambda: Power(2)])
def test_gbp_refuses_a_model_that_it_cannot_guide(model, name):
    with pytest.raises(InputError, match="ReLU"):
        check_attributions(Victim(*prepare(model()), "fp32", CPU), [name], PAPER)


@pytest.mark.parametrize(
    "name", ["Saliency", "GradientShap", "Occlusion", "LayerGradCam", "DeepLift"]
)
def test_captum_methods_by_name(tiny, pixels, name):
    arguments = (tiny, [f"captum:{name}"], PAPER, pixels[:2], tiny.predict(pixels[:2]))
    (first,), (second,) = (heatmaps(*arguments).values() for _ in range(2))
    assert first.shape == (2, 3, 32, 32)
    assert first[:, 0].float().std() > 0
    assert torch.equal(first, second)


def test_an_empty_attribution_is_white():
    assert (render(torch.zeros(1, 3, 8, 8)) == 255).all()
