"""Tandem's workloads, written once for every Python framework, on Tandem's weight names."""

from functools import partial

from peer import Array, Function, Padding, Peer, Weights


def dense(p: Peer, w: Weights, name: str, x: Array) -> Array:
    return p.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))


def conv(p: Peer, w: Weights, name: str, x: Array, padding: int, stride: int = 1) -> Array:
    return p.conv(x, w[f"{name}.weight"], w.get(f"{name}.bias"), stride, (padding, padding))


def norm(p: Peer, w: Weights, name: str, x: Array, is_training: bool, eps: float = 1e-5) -> Array:
    parts = ["running_mean", "running_var", "weight", "bias"]
    return p.batch_norm(x, *(w[f"{name}.{part}"] for part in parts), is_training, eps)


def chain(p: Peer, _: Weights, x: Array) -> Array:
    return p.abs(p.relu(x * 1.5 + 0.25) * x - 0.5) * 0.75 + x


def mlp(p: Peer, w: Weights, x: Array, is_training: bool) -> Array:
    return dense(p, w, "3", p.relu(dense(p, w, "1", p.flatten(x))))


def cnn(p: Peer, w: Weights, x: Array, is_training: bool) -> Array:
    for layer in (0, 4):
        x = norm(p, w, str(layer + 1), conv(p, w, str(layer), x, 1), is_training)
        x = p.max_pool(p.relu(x), 2, 2, 0)
    return dense(p, w, "12", p.relu(norm(p, w, "10", dense(p, w, "9", p.flatten(x)), is_training)))


def resnet(p: Peer, w: Weights, x: Array, is_training: bool) -> Array:
    def unit(name: str, bn: str, x: Array, size: int, stride: int) -> Array:
        return norm(p, w, bn, conv(p, w, name, x, size // 2, stride), is_training)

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


def vgg16(p: Peer, w: Weights, x: Array, is_training: bool) -> Array:
    for stage in [(0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28)]:
        for layer in stage:
            x = p.relu(conv(p, w, f"features.{layer}", x, 1))
        x = p.max_pool(x, 2, 2, 0)
    x = p.relu(dense(p, w, "classifier.0", p.flatten(x)))
    return dense(p, w, "classifier.6", p.relu(dense(p, w, "classifier.3", x)))


def densenet121(p: Peer, w: Weights, x: Array, is_training: bool) -> Array:
    def activated(name: str, x: Array) -> Array:
        return p.relu(norm(p, w, name, x, is_training, 1.001e-5))

    x = p.max_pool(activated("features.norm0", conv(p, w, "features.conv0", x, 3, 2)), 3, 2, 1)
    for block, count in enumerate([6, 12, 24, 16], start=1):
        if block > 1:
            name = f"features.transition{block - 1}"
            x = p.avg_pool(conv(p, w, f"{name}.conv", activated(f"{name}.norm", x), 0), 2)
        for layer in range(1, count + 1):
            name = f"features.denseblock{block}.denselayer{layer}"
            y = conv(p, w, f"{name}.conv1", activated(f"{name}.norm1", x), 0)
            x = p.concat([x, conv(p, w, f"{name}.conv2", activated(f"{name}.norm2", y), 1)])
    return dense(p, w, "classifier", p.global_mean(activated("features.norm5", x)))


def mobilenet(p: Peer, w: Weights, x: Array, is_training: bool) -> Array:
    def activated(name: str, x: Array) -> Array:
        return p.relu6(norm(p, w, f"features.{name}.1", x, is_training, 1e-3))

    paddings: dict[int, Padding] = {1: (1, 1), 2: (0, 1)}  # Keras's, by stride.
    x = activated("0", p.conv(x, w["features.0.0.weight"], None, 2, paddings[2]))
    for block in ["1", "2", "3", "4", "5", "6", "7.0", "7.1", "7.2", "7.3", "7.4", "8", "9"]:
        stride = 2 if block in ("2", "4", "6", "8") else 1
        x = p.depthwise(x, w[f"features.{block}.0.0.weight"], stride, paddings[stride])
        x = conv(p, w, f"features.{block}.1.0", activated(f"{block}.0", x), 0)
        x = activated(f"{block}.1", x)
    return dense(p, w, "fc", p.global_mean(x))


def yolov3(p: Peer, w: Weights, x: Array, is_training: bool) -> Array:
    def unit(name: str, x: Array, size: int, stride: int = 1) -> Array:
        x = conv(p, w, f"{name}.0", x, size // 2, stride)
        return p.leaky_relu(norm(p, w, f"{name}.1", x, is_training), 0.1)

    def pair(name: str, x: Array) -> Array:
        return unit(f"{name}.1", unit(f"{name}.0", x, 1), 3)

    x = unit("darknet.0.0", x, 3)
    skips = []
    for stage, blocks in [("0.1", 1), ("0.2", 2), ("0.3", 8), ("1", 8), ("2", 4)]:
        # Tandem pads only before. On an even size no window reaches the padding after, and
        # PyTorch would need a copy to leave it off.
        x = unit(f"darknet.{stage}.0", x, 3, 2)
        for block in range(blocks):
            x = x + pair(f"darknet.{stage}.1.{block}.1", x)
        skips.append(x)
    outputs = []
    for level in range(3):
        if level > 0:
            x = p.concat([p.doubled(unit(f"upsample_{level}.0", x, 1)), skips[-1 - level]])
        x = unit(f"conv_{level}.1", pair(f"conv_{level}.0.1", pair(f"conv_{level}.0.0", x)), 1)
        outputs.append(conv(p, w, f"output_{level}.1", unit(f"output_{level}.0", x, 3), 0))
    return tuple(outputs)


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


MODELS = {
    "mlp": mlp,
    "cnn": cnn,
    "lstm": lstm,
    "resnet18": resnet,
    "resnet50-v1.5": resnet,
    "vgg16": vgg16,
    "densenet121": densenet121,
    "mobilenet": mobilenet,
    "yolov3": yolov3,
}


def step_of(p: Peer, workload: str, task: str, weights: Weights) -> Function:
    if workload.startswith("dqn"):
        return p.training(partial(q_loss, p, workload == "dqn-sliced"), weights, "adam")
    if workload == "add":
        return p.inference(lambda _, a, b: a + b, weights)
    if workload == "chain":
        return p.inference(partial(chain, p), weights)
    if workload == "gpt-tiny" and task == "infer":
        return p.inference(partial(gpt_token, p), weights)
    model = gpt_sequence if workload == "gpt-tiny" else MODELS[workload]
    if task == "infer":
        return p.inference(lambda w, x: model(p, w, x, False), weights)
    return p.training(lambda w, x, y: p.cross_entropy(model(p, w, x, True), y), weights, "sgd")
