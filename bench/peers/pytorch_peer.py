import os

import torch
import torch._inductor.config
import torch.nn.functional as F
from peer import LEARNING_RATE, Array, Function, Padding, Peer, Weights, is_trainable


def conv(x: Array, weight: Array, bias: Array, stride: int, pad: Padding, groups: int = 1) -> Array:
    if pad[0] == pad[1]:
        return F.conv2d(x, weight, bias, stride, pad[0], 1, groups)
    return F.conv2d(F.pad(x, pad * 2), weight, bias, stride, 0, 1, groups)


def attention(mixed: Array, heads: int, cache: tuple[Array, ...]) -> Array:
    query, key, value = mixed.unflatten(2, (3 * heads, -1)).transpose(1, 2).chunk(3, 1)
    if cache:
        cache[0][:, :, -1:], cache[1][:, :, -1:] = key, value
        key, value = cache
    attended = F.scaled_dot_product_attention(query, key, value, is_causal=not cache)
    return attended.transpose(1, 2).flatten(2)


def scan(body: Function, carry: Array, xs: Array = None, length: int = 0) -> Array:
    ys = []
    for x in [None] * length if xs is None else xs:
        carry, y = body(carry, x)
        ys.append(y)
    return carry, None if ys[0] is None else torch.stack(ys)


def while_loop(goes_on: Function, body: Function, state: Array) -> Array:
    while goes_on(state):
        state = body(state)
    return state


def grad(function: Function) -> Function:
    def gradient(x: Array) -> Array:
        is_nested = torch.is_grad_enabled()
        x = x if x.requires_grad else x.detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(function(x), x, create_graph=is_nested)[0]

    return gradient


class PyTorch(Peer):
    is_captured = False

    def __init__(self, mode: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self.version = torch.__version__
        self.compile = torch.compile if mode == "compile" else lambda function: function
        self.abs, self.mean = torch.abs, torch.mean
        self.sigmoid, self.tanh, self.stack = torch.sigmoid, torch.tanh, torch.stack
        self.linear, self.max_pool = F.linear, F.max_pool2d
        # In place, as torchvision's are: nothing else reads their inputs.
        self.relu, self.leaky_relu = torch.relu_, F.leaky_relu_
        self.relu6 = lambda x: F.relu6(x, inplace=True)
        self.batch_norm = lambda x, mean, var, weight, bias, train, eps: F.batch_norm(
            x, mean, var, weight, bias, train, eps=eps
        )
        self.conv, self.avg_pool = conv, F.avg_pool2d
        self.depthwise = lambda x, w, stride, pad: conv(x, w, None, stride, pad, w.shape[0])
        self.doubled = lambda x: F.interpolate(x, scale_factor=2)
        self.concat = lambda images: torch.cat(images, 1)
        self.global_mean = lambda x: F.adaptive_avg_pool2d(x, 1).flatten(1)
        self.flatten = lambda x: x.flatten(1)
        self.cross_entropy = lambda x, labels: F.cross_entropy(x.flatten(0, -2), labels.flatten())
        self.take = lambda table, ids: F.embedding(ids, table)
        self.layer_norm = lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias)
        self.gelu = lambda x: F.gelu(x, approximate="tanh")
        self.logits, self.attention = F.linear, attention
        self.row_max = lambda x: x.amax(1)
        self.gather = lambda q, actions: q.gather(1, actions[:, None]).squeeze(1)
        self.np, self.rsqrt, self.softplus = torch, torch.rsqrt, F.softplus
        self.bordered = lambda x: F.pad(x, (1, 1, 1, 1))
        self.scan, self.while_loop, self.grad = scan, while_loop, grad

    def array(self, values: Array) -> Array:
        tensor = torch.from_numpy(values)
        return tensor.permute(0, 3, 1, 2) if values.ndim == 4 else tensor

    def plain(self, values: Array) -> Array:
        return torch.tensor(values)

    def cache(self, values: Array) -> Array:
        return self.plain(values)

    def weight(self, values: Array) -> Array:
        tensor = torch.tensor(values)
        return tensor.to(memory_format=torch.channels_last) if values.ndim == 4 else tensor

    def inference(self, function: Function, weights: Weights) -> Function:
        torch.set_grad_enabled(False)
        torch._inductor.config.freezing = True
        module = torch.nn.Module()  # Freezing folds and packs only a module's parameters.
        module.held = torch.nn.ParameterList(weights.values())
        named = dict(zip(weights, module.held, strict=True))
        module.forward = lambda *inputs: function(named, *inputs)
        compiled: Function = self.compile(module.forward)
        return compiled

    def training(self, loss: Function, weights: Weights, optimizer: str) -> Function:
        self.trained = [weights[name].requires_grad_() for name in weights if is_trainable(name)]
        kind = torch.optim.Adam if optimizer == "adam" else torch.optim.SGD
        options = {"capturable": self.is_captured} if optimizer == "adam" else {}
        updater = kind(self.trained, lr=LEARNING_RATE, fused=True, **options)
        forward = self.compile(loss)
        if os.environ.get("TANDEM_PEER_DTYPE") == "bf16":
            forward = torch.autocast("cpu", torch.bfloat16)(forward)

        def step(*inputs: Array) -> Array:
            updater.zero_grad()
            value = forward(weights, *inputs)
            value.backward()
            updater.step()
            return value.detach()

        return step

    def trained_weights(self, copy: bool) -> list[Array]:
        return [weight.detach().clone() if copy else weight.detach() for weight in self.trained]
