"""Tandem's workloads, written once for every Python framework, on Tandem's weight names."""

from functools import partial

from peer import Array, Function, Peer, Weights


def dense(p: Peer, w: Weights, name: str, x: Array) -> Array:
    return p.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))


def norm(p: Peer, w: Weights, name: str, x: Array, is_training: bool) -> Array:
    parts = ["running_mean", "running_var", "weight", "bias"]
    return p.batch_norm(x, *(w[f"{name}.{part}"] for part in parts), is_training)


def chain(p: Peer, _: Weights, x: Array) -> Array:
    return p.abs(p.relu(x * 1.5 + 0.25) * x - 0.5) * 0.75 + x


def mlp(p: Peer, w: Weights, x: Array, is_training: bool) -> Array:
    return dense(p, w, "3", p.relu(dense(p, w, "1", p.flatten(x))))


def cnn(p: Peer, w: Weights, x: Array, is_training: bool) -> Array:
    for layer in (0, 4):
        x = norm(p, w, str(layer + 1), p.conv(x, w[f"{layer}.weight"], 1, 1), is_training)
        x = p.max_pool(p.relu(x), 2, 2, 0)
    return dense(p, w, "12", p.relu(norm(p, w, "10", dense(p, w, "9", p.flatten(x)), is_training)))


def resnet(p: Peer, w: Weights, x: Array, is_training: bool) -> Array:
    def unit(conv: str, bn: str, x: Array, size: int, stride: int) -> Array:
        return norm(p, w, bn, p.conv(x, w[f"{conv}.weight"], stride, size // 2), is_training)

    x = p.max_pool(p.relu(unit("conv1", "bn1", x, 7, 2)), 3, 2, 1)
    blocks = [name[: -len(".bn1.bias")] for name in w if name.endswith(".bn1.bias")]
    for block in sorted(blocks):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        is_bottleneck = f"{block}.bn3.bias" in w
        layers = [(1, 1), (3, stride), (1, 1)] if is_bottleneck else [(3, stride), (3, 1)]
        y = x
        for i, layer in enumerate(layers, start=1):
            y = unit(f"{block}.conv{i}", f"{block}.bn{i}", y if i == 1 else p.relu(y), *layer)
        if f"{block}.downsample.0.weight" in w:
            x = unit(f"{block}.downsample.0", f"{block}.downsample.1", x, 1, stride)
        x = p.relu(y + x)
    return dense(p, w, "fc", p.global_mean(x))


def lstm(p: Peer, w: Weights, x: Array, is_training: bool) -> Array:
    hidden, cell = None, 0.0
    for t in range(32):
        recurrent = w["recurrent.bias"] if hidden is None else dense(p, w, "recurrent", hidden)
        gates = dense(p, w, "input", x[:, t]) + recurrent
        i, f, g, o = (gates[:, start : start + 32] for start in range(0, 128, 32))
        cell = p.sigmoid(f) * cell + p.sigmoid(i) * p.tanh(g)
        hidden = p.sigmoid(o) * p.tanh(cell)
    return dense(p, w, "output", hidden)


def gpt(p: Peer, w: Weights, tokens: Array, places: Array, cache: tuple[Array, ...]) -> Array:
    def normalised(name: str, x: Array) -> Array:
        return p.layer_norm(x, w[f"{name}.weight"], w[f"{name}.bias"])

    x = p.take(w["wte.weight"], tokens) + places
    for i in range(4):
        mixed = dense(p, w, f"h.{i}.attn.c_attn", normalised(f"h.{i}.ln_1", x))
        x = x + dense(p, w, f"h.{i}.attn.c_proj", p.attention(mixed, 4, cache[2 * i : 2 * i + 2]))
        hidden = p.gelu(dense(p, w, f"h.{i}.mlp.c_fc", normalised(f"h.{i}.ln_2", x)))
        x = x + dense(p, w, f"h.{i}.mlp.c_proj", hidden)
    return p.logits(normalised("ln_f", x), w["wte.weight"])


def gpt_token(p: Peer, w: Weights, token: Array, position: Array, *cache: Array) -> Array:
    return gpt(p, w, token, p.take(w["wpe.weight"], position), cache)


def gpt_sequence(p: Peer, w: Weights, tokens: Array, is_training: bool) -> Array:
    return gpt(p, w, tokens, w["wpe.weight"], ())


def q_values(p: Peer, w: Weights, x: Array) -> Array:
    return dense(p, w, "4", p.relu(dense(p, w, "2", p.relu(dense(p, w, "0", x)))))


def q_loss(p: Peer, is_sliced: bool, w: Weights, *inputs: Array) -> Array:
    """The inputs end with the target network's weights, in the order of their names."""
    states, actions, rewards, following, done, *target = inputs
    best = p.row_max(q_values(p, dict(zip(sorted(w), target, strict=True)), following))
    q = q_values(p, w, states)
    if is_sliced:
        taken = p.stack([q[row][actions[row]] for row in range(q.shape[0])])
    else:
        taken = p.gather(q, actions)
    error = taken - (rewards + 0.9 * (1 - done) * best)
    return p.mean(error * error)


CLASSIFIERS = {"mlp": mlp, "cnn": cnn, "lstm": lstm, "resnet18": resnet, "resnet50-v1.5": resnet}


def step_of(p: Peer, workload: str, task: str, weights: Weights) -> Function:
    if workload.startswith("dqn"):
        return p.training(partial(q_loss, p, workload == "dqn-sliced"), weights, "adam")
    if workload == "add":
        return p.inference(lambda _, a, b: a + b, weights)
    if workload == "chain":
        return p.inference(partial(chain, p), weights)
    if workload == "gpt-tiny" and task == "infer":
        return p.inference(partial(gpt_token, p), weights)
    model = gpt_sequence if workload == "gpt-tiny" else CLASSIFIERS[workload]
    if task == "infer":
        return p.inference(lambda w, x: model(p, w, x, False), weights)
    return p.training(lambda w, x, y: p.cross_entropy(model(p, w, x, True), y), weights, "sgd")
