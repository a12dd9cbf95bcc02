"""PyTorch on a GPU: eager, compiled, or with the whole step replayed as a CUDA graph."""

import os

import torch
from peer import Array, Function, Weights
from pytorch_peer import PyTorch


def captured(step: Function, weights: Weights) -> Function:
    """Every call must pass the same tensors. The first call, too, is a replay."""
    graph = torch.cuda.CUDAGraph()
    result = None

    def replay(*inputs: Array) -> Array:
        nonlocal result
        if result is None:
            initial = [weight.detach().clone() for weight in weights.values()]
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(3):
                    step(*inputs)
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph):
                result = step(*inputs)
            for weight, values in zip(weights.values(), initial, strict=True):
                weight.detach().copy_(values)
        graph.replay()
        return result

    return replay


class PyTorchCuda(PyTorch):
    def __init__(self, mode: str, threads: int) -> None:
        super().__init__(mode, threads)
        torch.cuda.set_device(int(os.environ["TANDEM_PEER_GPU"]))
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
        self.is_captured = mode == "cudagraph"

    def array(self, values: Array) -> Array:
        return super().array(values).cuda()

    def plain(self, values: Array) -> Array:
        return super().plain(values).cuda()

    def weight(self, values: Array) -> Array:
        return super().weight(values).cuda()

    def wait(self) -> None:
        torch.cuda.synchronize()

    def on_host(self, result: Array) -> Array:
        return result.cpu()

    def inference(self, function: Function, weights: Weights) -> Function:
        step = super().inference(function, weights)
        return captured(step, weights) if self.is_captured else step

    def training(self, loss: Function, weights: Weights, optimizer: str) -> Function:
        step = super().training(loss, weights, optimizer)
        return captured(step, weights) if self.is_captured else step
