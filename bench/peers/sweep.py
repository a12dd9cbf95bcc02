"""Twenty networks of torchvision and Transformers as ONNX files, and the verdict over them.

The weights are random and seeded, so nothing is downloaded. Each file takes one example.
"""

import contextlib
import statistics
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from table import Row, name_of

PICTURE_NETWORKS = [
    "alexnet",
    "convnext_tiny",
    "efficientnet_b0",
    "efficientnet_v2_s",
    "googlenet",
    "mnasnet1_0",
    "mobilenet_v2",
    "mobilenet_v3_large",
    "regnet_y_800mf",
    "resnext50_32x4d",
    "shufflenet_v2_x1_0",
    "squeezenet1_1",
    "swin_t",
    "vit_b_32",
]
TOKENS, PICTURE, SPECTROGRAM = (1, 128), (1, 3, 224, 224), (1, 80, 3000)
SMALL_LLAMA = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 12,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
# A model's class and type in Transformers, the settings that are not its defaults, and its input.
TRANSFORMERS: dict[str, tuple[str, str, dict[str, Any], tuple[int, ...]]] = {
    "bert": ("BertModel", "bert", {}, TOKENS),
    "distilgpt2": ("GPT2Model", "gpt2", {"n_layer": 6, "use_cache": False}, TOKENS),
    "llama": ("LlamaModel", "llama", SMALL_LLAMA | {"use_cache": False}, TOKENS),
    "segformer_b0": ("SegformerForSemanticSegmentation", "segformer", {}, PICTURE),
    "t5_small_encoder": ("T5EncoderModel", "t5", {}, TOKENS),
    "whisper_tiny_encoder": ("WhisperModel", "whisper", {}, SPECTROGRAM),
}
NETWORKS = [*PICTURE_NETWORKS, *TRANSFORMERS]
PACKAGES = ["torch", "torchvision", "transformers", "onnxscript"]


def network_of(name: str) -> tuple[Any, Any]:
    """The module, and an example of its input."""
    import torch

    if name in PICTURE_NETWORKS:
        import torchvision

        return torchvision.models.get_model(name), torch.randn(PICTURE)
    import transformers

    model, kind, settings, shape = TRANSFORMERS[name]
    network = getattr(transformers, model)(transformers.AutoConfig.for_model(kind, **settings))
    if shape == SPECTROGRAM:
        network = network.encoder
    return network, torch.randint(1000, shape) if shape == TOKENS else torch.randn(shape)


def make_lifelike(network: Any, example: Any) -> None:
    """Fresh networks have zeros that an exporter would fold away, and values that fade to none."""
    import torch

    for parameter in network.parameters():
        if parameter.min() == parameter.max():
            parameter.add_(0.02 * torch.randn_like(parameter))
    norms = [layer for layer in network.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    if norms:
        for norm in norms:
            norm.momentum = 1.0
        network.train()(torch.randn(2, *example.shape[1:]))
    network.eval()


def export(name: str, path: Path) -> None:
    import torch

    torch.manual_seed(0)
    with warnings.catch_warnings(), torch.no_grad(), contextlib.redirect_stdout(sys.stderr):
        warnings.simplefilter("ignore")
        network, example = network_of(name)
        make_lifelike(network, example)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        torch.onnx.export(network, (example,), partial, external_data=False, verbose=False)
        partial.rename(path)


@contextlib.contextmanager
def exported(path: Path, keep: bool) -> Iterator[None]:
    """Writes the file unless it is there, in a process whose threads are gone before any timing."""
    if not path.exists():
        subprocess.run([sys.executable, __file__, path], check=True)
    yield
    if not keep:
        path.unlink()


def print_verdict(rows: list[Row]) -> None:
    """Each network's fastest peer over Tandem's fastest mode, and their geometric mean."""
    print(f"\n{'network':26}{'Tandem, ms':>12}{'peer, ms':>12}{'ratio':>8}  fastest peer")
    ratios = []
    for workload in dict.fromkeys(row["workload"] for row in rows):
        own = [row for row in rows if row["workload"] == workload]
        own.sort(key=lambda row: row["median_s"])
        ours = next(row for row in own if row["framework"] == "tandem")
        if peer := next((row for row in own if row["framework"] != "tandem"), None):
            ratios.append(peer["median_s"] / ours["median_s"])
            times = f"{1e3 * ours['median_s']:12.2f}{1e3 * peer['median_s']:12.2f}"
            print(f"{Path(workload).stem:26}{times}{ratios[-1]:8.2f}  {name_of(peer)}")
    if ratios:
        print(f"{f'geometric mean of {len(ratios)}':50}{statistics.geometric_mean(ratios):8.2f}")


if __name__ == "__main__":
    for file in map(Path, sys.argv[1:]):
        export(file.stem, file)
