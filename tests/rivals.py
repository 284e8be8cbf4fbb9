"""Users' detectors, to name as `tests.rivals:NAME`."""


def roughness(images, model):
    return images.diff().abs().mean((1, 2, 3))


def one_number(images, model):
    return model(images).max()


def not_a_number(images, model):
    return images.mean((1, 2, 3)) * float("nan")
