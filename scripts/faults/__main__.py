"""Breaks real multi-node runs on purpose. It needs Linux, root and iproute2: see docs/ray.md."""

import typer

from scripts.faults.kills import kills
from scripts.faults.lab import isolate
from scripts.faults.nodes import nodes

app = typer.Typer(help=__doc__, add_completion=False, pretty_exceptions_enable=False)
app.callback()(isolate)
app.command()(nodes)
app.command()(kills)
app()
