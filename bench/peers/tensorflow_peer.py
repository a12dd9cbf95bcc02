import numpy as np
import tensorflow as tf
from peer import LEARNING_RATE, Array, Function, Padding, Peer, Weights, is_trainable


def padded(padding: Padding, size: int, stride: int) -> str | list[list[int]]:
    """By name where there is one, as Keras gives it. Strided images must have even sizes."""
    if padding == (0, 0):
        return "VALID"
    if padding == ((size - stride) // 2, (size - stride + 1) // 2):
        return "SAME"
    return [[0, 0], list(padding), list(padding), [0, 0]]


def conv(x: Array, weight: Array, bias: Array, stride: int, padding: Padding) -> Array:
    y = tf.nn.conv2d(x, weight, stride, padded(padding, weight.shape[0], stride))
    return y if bias is None else tf.nn.bias_add(y, bias)


def depthwise(x: Array, weight: Array, stride: int, padding: Padding) -> Array:
    size = weight.shape[0]
    filters = tf.reshape(weight, [size, size, -1, 1])
    return tf.nn.depthwise_conv2d(x, filters, [1, stride, stride, 1], padded(padding, size, stride))


def max_pool(x: Array, size: int, stride: int, padding: int) -> Array:
    return tf.nn.max_pool2d(x, size, stride, padded((padding, padding), size, stride))


def linear(x: Array, weight: Array, bias: Array) -> Array:
    product = tf.matmul(x, weight)
    return product if bias is None else tf.nn.bias_add(product, bias)


def batch_norm(
    x: Array, mean: Array, var: Array, scale: Array, shift: Array, train: bool, eps: float
) -> Array:
    image = x if len(x.shape) == 4 else x[:, None, None]
    y = tf.raw_ops.FusedBatchNormV3(
        x=image, scale=scale, offset=shift, mean=mean, variance=var, epsilon=eps, is_training=train
    )[0]
    return y if len(x.shape) == 4 else y[:, 0, 0]


def layer_norm(x: Array, weight: Array, bias: Array) -> Array:
    mean, variance = tf.nn.moments(x, [2], keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, bias, weight, 1e-5)


def attention(mixed: Array, heads: int, cache: tuple[Array, ...]) -> Array:
    batch, positions, _ = mixed.shape
    by_head = tf.transpose(tf.reshape(mixed, [batch, positions, 3 * heads, -1]), [0, 2, 1, 3])
    query, key, value = tf.split(by_head, 3, 1)
    if cache:
        key, value = tf.concat([cache[0], key], 2), tf.concat([cache[1], value], 2)
    scores = tf.matmul(query * query.shape[3] ** -0.5, key, transpose_b=True)
    if not cache:
        scores += np.where(np.tri(positions), 0, -np.inf).astype(np.float32)
    attended = tf.transpose(tf.nn.softmax(scores) @ value, [0, 2, 1, 3])
    return tf.reshape(attended, [batch, positions, -1])


class TensorFlow(Peer):
    def __init__(self, mode: str, threads: int) -> None:
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        self.version = tf.__version__
        self.compile = tf.function if mode == "function" else lambda function: function
        self.relu, self.abs, self.sigmoid, self.tanh = tf.nn.relu, tf.abs, tf.sigmoid, tf.tanh
        self.mean, self.stack, self.linear = tf.reduce_mean, tf.stack, linear
        self.relu6, self.leaky_relu, self.batch_norm = tf.nn.relu6, tf.nn.leaky_relu, batch_norm
        self.conv, self.depthwise, self.max_pool = conv, depthwise, max_pool
        self.avg_pool = lambda x, size: tf.nn.avg_pool2d(x, size, size, "VALID")
        self.doubled = lambda x: tf.image.resize(x, [2 * x.shape[1], 2 * x.shape[2]], "nearest")
        self.concat = lambda images: tf.concat(images, 3)
        self.global_mean = lambda x: tf.reduce_mean(x, [1, 2])
        self.flatten = lambda x: tf.reshape(tf.transpose(x, [0, 3, 1, 2]), [x.shape[0], -1])
        self.cross_entropy = lambda logits, labels: tf.reduce_mean(
            tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        )
        self.take, self.layer_norm, self.attention = tf.gather, layer_norm, attention
        self.gelu = lambda x: tf.nn.gelu(x, approximate=True)
        self.logits = lambda x, table: tf.matmul(x, table, transpose_b=True)
        self.row_max = lambda x: tf.reduce_max(x, 1)
        self.gather = lambda q, actions: tf.gather(q, actions, batch_dims=1)

    def array(self, values: Array) -> Array:
        return tf.constant(values)

    def weight(self, values: Array) -> Array:
        return tf.constant(values.transpose(2, 3, 1, 0) if values.ndim == 4 else values.T)

    def on_host(self, result: Array) -> Array:
        return tf.transpose(result, [0, 3, 1, 2]) if result.ndim == 4 else result

    def inference(self, function: Function, weights: Weights) -> Function:
        compiled: Function = self.compile(lambda *inputs: function(weights, *inputs))
        return compiled

    def training(self, loss: Function, weights: Weights, optimizer: str) -> Function:
        state = {name: tf.Variable(value) for name, value in weights.items()}
        self.trained = [state[name] for name in state if is_trainable(name)]
        # These update with one fused op for each weight, where Keras's run many.
        train = tf.compat.v1.train
        kind = train.AdamOptimizer if optimizer == "adam" else train.GradientDescentOptimizer
        updater = kind(LEARNING_RATE)

        def step(*inputs: Array) -> Array:
            with tf.GradientTape() as tape:
                value = loss(state, *inputs)
            gradients = tape.gradient(value, self.trained)
            updater.apply_gradients(zip(gradients, self.trained, strict=True))
            return value

        compiled: Function = self.compile(step)
        return compiled

    def trained_weights(self, copy: bool) -> list[Array]:
        return [tf.identity(weight) if copy else weight for weight in self.trained]
