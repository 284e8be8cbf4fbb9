"""Rewrites a traced classifier: each conv, batch norm, shortcut and ReLU becomes a FusedConv."""

import operator

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.fx.passes.shape_prop import ShapeProp
from torch.nn.utils.fusion import fuse_conv_bn_eval

from attrdet.victim.kernels import FusedConv


def fuse(model: nn.Module, example: torch.Tensor, dtype: torch.dtype) -> fx.GraphModule:
    """Takes over `model`. Raises whatever tracing raises when the model cannot be traced."""
    _split_norm_acts(model)
    traced = fx.symbolic_trace(nn.Sequential(model))
    graph = traced.graph
    for node in list(graph.nodes):
        if isinstance(module_of(traced, node), nn.Identity | nn.Dropout | nn.Dropout2d):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    ShapeProp(traced).propagate(example)
    stem = _stem(traced)
    for node in list(graph.nodes):
        conv = module_of(traced, node)
        plain = type(conv) is nn.Conv2d and conv.padding_mode == "zeros"
        if plain and isinstance(conv, nn.Conv2d) and not isinstance(conv.padding, str):
            _fuse_from(traced, node, conv, dtype, node in stem)
    traced.delete_all_unused_submodules()
    traced.recompile()
    return traced


def module_of(traced: fx.GraphModule, node: fx.Node | None) -> nn.Module | None:
    if node is None or node.op != "call_module":
        return None
    return traced.get_submodule(str(node.target))


def _fuse_from(
    traced: fx.GraphModule, start: fx.Node, conv: nn.Conv2d, dtype: torch.dtype, stem: bool
) -> None:
    chain, args = [start], [start.args[0]]

    def follower() -> fx.Node | None:
        return next(iter(chain[-1].users)) if len(chain[-1].users) == 1 else None

    norm = module_of(traced, node := follower())
    if node and type(norm) is nn.BatchNorm2d and norm.running_mean is not None:
        conv = fuse_conv_bn_eval(conv, norm)
        chain.append(node)
    if (node := follower()) and (shortcut := _added_to(chain[-1], node)):
        args.append(shortcut)
        chain.append(node)
    relu = False
    if (node := follower()) and _is_relu(traced, node):
        relu = True
        chain.append(node)

    name = f"fused_{start.name}"
    traced.add_submodule(name, FusedConv(conv, relu, dtype, stem))
    with traced.graph.inserting_after(chain[-1]):
        fused = traced.graph.call_module(name, tuple(args))
    fused.meta = chain[-1].meta
    chain[-1].replace_all_uses_with(fused)
    for node in reversed(chain):
        traced.graph.erase_node(node)


def _stem(traced: fx.GraphModule) -> list[fx.Node]:
    """The convolutions before the first max pooling, if it comes after three at most."""
    convs: list[fx.Node] = []
    for node in traced.graph.nodes:
        module = module_of(traced, node)
        if isinstance(module, nn.MaxPool2d):
            return convs if len(convs) <= 3 else []
        if isinstance(module, nn.Conv2d):
            convs.append(node)
    return []


def _added_to(value: fx.Node, node: fx.Node) -> fx.Node | None:
    """The tensor of the same shape that `node` adds to `value`, if that is what it does."""
    others = [other for other in node.all_input_nodes if other is not value]
    if node.target not in (operator.add, torch.add) or node.kwargs or len(others) != 1:
        return None
    shapes = [getattr(each.meta.get("tensor_meta"), "shape", None) for each in (value, others[0])]
    return others[0] if shapes[0] == shapes[1] else None


def _is_relu(traced: fx.GraphModule, node: fx.Node) -> bool:
    if node.op == "call_module":
        return type(module_of(traced, node)) is nn.ReLU
    return node.target in (F.relu, torch.relu, "relu")


def _split_norm_acts(model: nn.Module) -> None:
    """timm joins a batch norm and its activation in one module, which hides both from fusion."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ == "BatchNormAct2d" and child.affine:
                norm = nn.BatchNorm2d(child.num_features, child.eps)  # type: ignore[arg-type]
                norm.load_state_dict(child.state_dict(), strict=False, assign=True)
                setattr(parent, name, nn.Sequential(norm.eval(), child.get_submodule("act")))
