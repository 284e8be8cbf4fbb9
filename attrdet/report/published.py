"""The figures of Walker, Simon, Jha and Ewetz, on ImageNet, as their tables print them."""

Figures = dict[str, dict[str, str]]  # By row, then by attack.

PIXEL, PATCH = ("pgd-linf", "pgd-l2"), ("lavan-1", "lavan-2", "lavan-3")
MAIN = (*PIXEL, "lavan-3")
ATTACKS = {
    "pgd-linf": "PGD L∞",
    "pgd-l2": "PGD L2",
    "lavan-1": "LaVAN 1%",
    "lavan-2": "LaVAN 2%",
    "lavan-3": "LaVAN 3%",
}
# The attribution that the paper finds best, and proposes in Table III.
BEST = dict.fromkeys(PIXEL, "idg") | dict.fromkeys(PATCH, "gbp")
PHOTOS, PHOTOS_IN_TABLE_III, IMAGE_SIZE = 11_000, 1_100, 224


def _row(attacks: tuple[str, ...], figures: str) -> dict[str, str]:
    return dict(zip(attacks, figures.split(), strict=True))


TABLE_I: Figures = {
    "ig": _row(MAIN, "93.52 93.44 69.50"),
    "gbp": _row(MAIN, "98.80 95.27 87.98"),
    "idg": _row(MAIN, "99.13 97.98 72.04"),
}
TABLE_II: Figures = {
    "ig": _row(MAIN, "0.935 0.933 0.674"),
    "gbp": _row(MAIN, "0.989 0.953 0.874"),
    "idg": _row(MAIN, "0.991 0.980 0.703"),
}
TABLE_III: Figures = {
    "ml-loo": _row(PIXEL, "49.86 49.57"),
    "gbp": _row(PATCH, "80.57 80.93 83.56"),
    "idg": _row(PIXEL, "95.26 96.06"),
}
# Table III's other two rows. Their source, the ScaleCert paper, gives certified robust accuracy.
CERTIFIED: Figures = {
    "patchguard++": _row(PATCH, "36.30 33.90 31.10"),
    "scalecert": _row(PATCH, "60.40 55.40 52.80"),
}
