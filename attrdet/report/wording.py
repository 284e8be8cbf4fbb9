"""Figures as the page writes them."""


def decimal(value: float, digits: int, whole: float = 1) -> str:
    """Takes more digits sooner than round to a perfect score, or to none."""
    while 0 < value < whole and round(value, digits) in (0, whole) and digits < 6:
        digits += 1
    return f"{value:.{digits}f}"


def percent(fraction: float) -> str:
    return decimal(100 * fraction, 1, 100).removesuffix(".0") + "%"


def share(hits: int, trials: int) -> str:
    return f"{hits:,} of {trials:,} ({percent(hits / trials)})"


def duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"
