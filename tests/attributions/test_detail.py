import torch

from attrdet.attributions.detail import LEVEL, blur, denoise, high_pass, to_opponent, unexplained


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def test_a_blur_spreads_a_point_binomially():
    point = torch.zeros(1, 1, 9, 9)
    point[..., 4, 4] = 256
    row = torch.tensor([1.0, 4, 6, 4, 1])
    assert torch.equal(blur(point, 2)[0, 0, 2:7, 2:7], row[:, None] * row)


def test_denoising_removes_faint_noise_and_keeps_an_edge():
    edge = torch.full((1, 3, 32, 32), 0.2)
    edge[..., 16:] = 0.8
    assert (denoise(edge) - edge).abs().max() < LEVEL
    added = LEVEL * noise(1, 3, 32, 32)
    assert (denoise(edge + added) - edge).std() < added.std() / 2


def test_a_coloured_edge_is_explained_and_colour_noise_is_not():
    edge = torch.full((1, 3, 32, 32), 0.2)
    edge[:, 0, :, 16:] = 0.9
    for image, least, most in ((edge, 0, 0.01), (0.05 * noise(1, 3, 32, 32), 0.8, 1)):
        detail = high_pass(to_opponent(image))
        assert least <= unexplained(detail)[:, 1:].norm() / detail[:, 1:].norm() <= most
