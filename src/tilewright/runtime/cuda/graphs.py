"""CUDA graphs of our own launches, built node by node.

A capture would do the same. But while it lasts, no other thread may wait for the whole device, and one that does
can crash the driver.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from tilewright.runtime.cuda import driver
from tilewright.runtime.cuda.device import CudaGraph
from tilewright.runtime.cuda.driver import Recording, check
from tilewright.runtime.replay import Replay


@cache
def _edge(is_programmatic: bool) -> Any:
    """A programmatic one lets a kernel start before the last has finished, as a dependent launch does."""
    cuda = driver.api()
    edge = cuda.CUgraphEdgeData()
    if is_programmatic:
        edge.type = int(cuda.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
        edge.from_port = cuda.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    return edge


def _add_kernel(graph: Any, last: Any, config: Any, function: Any, arguments: int) -> Any:
    cuda, is_dependent = driver.api(), False
    params = cuda.CUDA_KERNEL_NODE_PARAMS()
    params.func, params.kernelParams, params.sharedMemBytes = function, arguments, config.sharedMemBytes
    params.gridDimX, params.gridDimY, params.gridDimZ = config.gridDimX, 1, 1
    params.blockDimX, params.blockDimY, params.blockDimZ = config.blockDimX, 1, 1
    node = check(cuda.cuGraphAddKernelNode(graph, None, 0, params))
    for attribute in config.attrs:
        if attribute.id == cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
            value = cuda.CUkernelNodeAttrValue(attribute.value.getPtr())
            check(cuda.cuGraphKernelNodeSetAttribute(node, cuda.CUkernelNodeAttrID(attribute.id), value))
        else:
            is_dependent = True
    if last is not None:
        join = getattr(cuda, "cuGraphAddDependencies_v2", cuda.cuGraphAddDependencies)  # its name in CUDA 12
        check(join(graph, [last], [node], [_edge(is_dependent)], 1))
    return node


def record(enqueue: Callable[[int], object], stream: int, device: int) -> Replay:
    """What repeats, on `stream`, the launches that `enqueue` would put there."""
    enqueue(recording := Recording(stream))
    with driver.current(device) as cuda:
        graph, node = check(cuda.cuGraphCreate(0)), None
        for config, function, arguments, _ in recording.launches:
            node = _add_kernel(graph, node, config, function, arguments)
    return partial(CudaGraph(graph, device, enqueue).replay, stream)
