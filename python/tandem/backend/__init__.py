"""The `torch.compile` back end.

AOTAutograd gives pure graphs of ATen ops, forward and backward, and itself deals with mutation and
with outputs that alias inputs. `graph` runs one, by a `plan` for each set of sizes. A plan's
`steps` are PyTorch's ops, and parts, which Tandem compiles from the `rules`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from tandem.backend.decompositions import decompositions
from tandem.backend.graph import CompiledGraph, Role
from tandem.backend.host import host
from tandem.backend.rewrites import split_training_graph


def _compile_aten(role: Role, module: GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
    return CompiledGraph(module, role)


def compile_graph(
    module: GraphModule, example_inputs: Sequence[Any], **settings: Any
) -> Callable[..., Any]:
    """What `torch.compile(backend="tandem")` calls for each graph that Dynamo captures."""
    if settings:
        raise ValueError(f"the tandem back end has no modes or options, but got {settings}")
    host()
    backend = aot_autograd(
        inference_compiler=partial(_compile_aten, Role.INFERENCE),
        fw_compiler=partial(_compile_aten, Role.FORWARD),
        bw_compiler=partial(_compile_aten, Role.BACKWARD),
        partition_fn=split_training_graph,
        decompositions=decompositions(),
    )
    compiled: Callable[..., Any] = backend(module, example_inputs)
    return compiled
