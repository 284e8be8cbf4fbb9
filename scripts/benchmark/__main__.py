"""Times attrdet beside the stock libraries: python -m scripts.benchmark --help

Run it on a quiet machine. docs/speed.md has the method and the figures.
"""

import typer

from scripts.benchmark import cuda, generation, scaling, training

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(generation.generate)
app.command()(training.train)
app.command()(scaling.scale)
app.command()(scaling.plan)
app.command()(cuda.check_cuda)
app()
