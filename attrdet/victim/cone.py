"""A network as a function of a patch, recomputing only the cells that the patch can reach.

The changed region widens by a few cells with each convolution. While it is smaller than the
feature map, a layer runs on that window alone, with its border taken from the clean images' pass.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from attrdet.victim.fusion import module_of
from attrdet.victim.kernels import FusedConv
from attrdet.victim.windows import Reframe, Window

_POINTWISE_MODULES = (nn.BatchNorm2d, nn.GELU, nn.Hardswish, nn.ReLU, nn.ReLU6, nn.SiLU)
_POINTWISE = (operator.add, operator.sub, operator.mul, operator.truediv, F.relu, torch.relu)


@dataclass(frozen=True)
class _Reach:
    """The cells [start, stop) that the patch changes in each image, and the window around them."""

    start: Tensor
    stop: Tensor
    window: Window


def restrict(traced: fx.GraphModule, images: Tensor, patch: Window) -> Callable[[Tensor], Tensor]:
    """The function from the contents of `patch` to the logits of the patched `images`."""
    planner = _Planner(traced, patch)
    with torch.no_grad():
        planner.run(images)
    # Not a GraphModule, whose generated code torch keeps for ever. The reframes are passed in
    # because a graph is freed only by the cycle collector, and they hold megabytes.
    cone, reframes = planner.cone, planner.reframes
    return lambda contents: fx.Interpreter(traced, graph=cone).run(reframes, contents)


class _Planner(fx.Interpreter):
    """Runs the clean images, and writes beside each node its counterpart in the cone's graph."""

    def __init__(self, traced: fx.GraphModule, patch: Window) -> None:
        super().__init__(traced)
        self.traced, self.patch = traced, patch
        self.cone = fx.Graph()
        self.reframes: list[Reframe] = []
        self._reframes = self.cone.placeholder("reframes")
        self.twins: dict[fx.Node, fx.Node] = {}
        self.reach: dict[fx.Node, _Reach] = {}  # Values held as a window.
        self.everywhere: set[fx.Node] = set()  # Values that the patch may change anywhere.

    def run_node(self, n: fx.Node) -> Any:
        clean = super().run_node(n)
        if n.op == "placeholder":
            corners = self.patch.corners
            self.reach[n] = _Reach(corners, corners + torch.tensor(self.patch.size), self.patch)
            self.twins[n] = self.cone.placeholder("patch")
        elif not self._plan_local(n, clean):
            self.twins[n] = self.cone.node_copy(n, self._whole)
            if any(arg in self.reach or arg in self.everywhere for arg in n.all_input_nodes):
                self.everywhere.add(n)
        return clean

    def _plan_local(self, node: fx.Node, clean: Any) -> bool:
        inputs = node.all_input_nodes
        local = [arg for arg in inputs if arg in self.reach]
        if not local or self.everywhere.intersection(inputs):
            return False
        module = module_of(self.traced, node)
        if isinstance(module, FusedConv | nn.MaxPool2d):
            slides = inputs[0] in local and len(local) == len(inputs) == len(node.args)
            return slides and self._plan_sliding(node, module, clean)
        if not (type(module) in _POINTWISE_MODULES or node.target in _POINTWISE):
            return False
        constants = [self.env[arg] for arg in inputs if arg not in local]
        if any(isinstance(c, Tensor) and c.shape[-2:].numel() > 1 for c in constants):
            return False
        reach = _union([(self.reach[arg].start, self.reach[arg].stop) for arg in local], clean)
        self.reach[node] = reach
        self.twins[node] = self.cone.node_copy(
            node, lambda arg: self._framed(arg, reach.window) if arg in local else self.twins[arg]
        )
        return True

    def _plan_sliding(self, node: fx.Node, module: FusedConv | nn.MaxPool2d, clean: Tensor) -> bool:
        source, *shortcuts = node.all_input_nodes
        kernel, stride, padding, dilation = (
            torch.tensor(value).expand(2)
            for value in (module.kernel_size, module.stride, module.padding, module.dilation)
        )
        span = dilation * (kernel - 1) + 1
        size = torch.tensor(clean.shape[2:])
        start = ((self.reach[source].start + padding - span) // stride + 1).clamp(min=0)
        stop = torch.minimum((self.reach[source].stop - 1 + padding) // stride + 1, size)
        others = [(self.reach[arg].start, self.reach[arg].stop) for arg in shortcuts]
        reach = _union([(start, stop), *others], clean)
        if reach.window.size == clean.shape[2:] or 0 in reach.window.size:
            return False
        extent = (torch.tensor(reach.window.size) - 1) * stride + span
        needed = Window(reach.window.corners * stride - padding, (int(extent[0]), int(extent[1])))
        if isinstance(module, FusedConv):
            args = [self._framed(source, needed)]
            args += [self._framed(arg, reach.window) for arg in shortcuts]
            twin = self.cone.call_module(str(node.target), tuple(args), {"pad": False})
        else:
            pool = (module.kernel_size, module.stride, 0, module.dilation)
            framed = self._framed(source, needed, -torch.inf)
            twin = self.cone.call_function(torch.max_pool2d, (framed, *pool))
        self.reach[node], self.twins[node] = reach, twin
        return True

    def _whole(self, node: fx.Node) -> fx.Node:
        if node not in self.reach:
            return self.twins[node]
        return self._framed(node, Window.whole(self.env[node]))

    def _framed(self, node: fx.Node, window: Window, padding: float = 0) -> fx.Node:
        held = self.reach[node].window
        if held.same(window):
            return self.twins[node]
        self.reframes.append(Reframe(held, window, self.env[node], padding))
        args = (self._reframes, len(self.reframes) - 1, self.twins[node])
        return self.cone.call_function(_reframe, args)


def _reframe(reframes: list[Reframe], index: int, x: Tensor) -> Tensor:
    return reframes[index](x)


def _union(spans: list[tuple[Tensor, Tensor]], clean: Tensor) -> _Reach:
    starts, stops = zip(*spans, strict=True)
    start, stop = torch.stack(starts).amin(0), torch.stack(stops).amax(0)
    return _Reach(start, stop, Window.around(start, stop, clean))
