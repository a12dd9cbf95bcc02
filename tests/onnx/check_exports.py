"""Checks the files that onnx_tests left in ONNX_EXPORTS with ONNX's checker and in ONNX Runtime."""

import sys
from pathlib import Path

import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel
from safetensors.torch import load_file

# One step of a 16-bit float. The wider ones allow for other approximations of exp and the like.
TOLERANCES = {
    torch.bfloat16: 2**-7,
    torch.float16: 2**-10,
    torch.float32: 1e-5,
    torch.float64: 1e-13,
}


def without_bf16_ends(model: onnx.ModelProto) -> onnx.ModelProto:
    """NumPy has no bf16, so such inputs and outputs become f32, with a cast."""
    graph = model.graph
    for value in [*graph.input, *graph.output]:
        if value.type.tensor_type.elem_type != TensorProto.BFLOAT16:
            continue
        own, wide = value.name, value.name + "_wide"
        if own.startswith("input"):
            graph.node.insert(0, helper.make_node("Cast", [wide], [own], to=TensorProto.BFLOAT16))
        else:
            graph.node.append(helper.make_node("Cast", [own], [wide], to=TensorProto.FLOAT))
        value.name, value.type.tensor_type.elem_type = wide, TensorProto.FLOAT
    return model


def difference(path: Path) -> str:
    """Empty if ONNX Runtime gives what Tandem gave."""
    onnx.checker.check_model(path, full_check=True)
    stored = load_file(path.with_suffix(".safetensors"))
    session = onnxruntime.InferenceSession(without_bf16_ends(onnx.load(path)).SerializeToString())
    inputs = [stored["input_0"], stored["input_1"]]
    feeds = {
        declared.name: (x.float() if x.dtype == torch.bfloat16 else x).numpy()
        for declared, x in zip(session.get_inputs(), inputs, strict=True)
    }
    actual, expected = torch.from_numpy(session.run(None, feeds)[0]), stored["output"]
    if actual.shape != expected.shape:
        return f"has the shape {actual.shape}, not {expected.shape}"
    if expected.is_floating_point():
        margin = stored["margin"].item() + torch.finfo(expected.dtype).tiny
        relative = TOLERANCES[expected.dtype]
        is_right = torch.isclose(actual.double(), expected.double(), relative, margin, True)
    else:
        is_right = actual == expected
    if is_right.all():
        return ""
    places = (~is_right).nonzero()
    return f"{len(places)} differ: " + "; ".join(
        f"{actual[place].item()} for {expected[place].item()} at {place}"
        for place in map(tuple, places[:: len(places) // 3 + 1].tolist())
    )


def main() -> int:
    onnxruntime.set_default_logger_severity(4)
    paths = sorted(Path(sys.argv[1]).glob("*.onnx"))
    failures, lacking = 0, []
    for path in paths:
        try:
            if text := difference(path):
                failures += 1
                print(f"{path.stem}: {text}")
        except NoKernel:
            lacking.append(path.stem)
    print(f"{failures} of {len(paths)} differ. ONNX Runtime has no kernel for {lacking}")
    return int(failures > 0 or not paths)


if __name__ == "__main__":
    sys.exit(main())
