"""Int8 quantization of a traced graph."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

BLOCK_SIZE = 64
MIN_WEIGHT_COUNT = 2**15
"""Smaller layers, which include the first and the last, are cheap and the most sensitive to quantization."""


def quantize_graph(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replace the large linear layers of `model` by onnxruntime's MatMulNBits, in place.

    Weights and activations are 8-bit, with a scale for every `BLOCK_SIZE` values. Inference on one observation is
    bound by memory bandwidth, and this reads a quarter as many bytes.
    """
    graph = model.graph
    weights = {weight.name: weight for weight in graph.initializer}
    for node in graph.node:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        weight = weights.get(node.input[1]) if node.op_type == "Gemm" and attributes.get("transB") else None
        if weight is None or np.prod(weight.dims) < MIN_WEIGHT_COUNT:
            continue
        output_dim, input_dim = weight.dims
        name = weight.name
        padded = np.pad(numpy_helper.to_array(weight), ((0, 0), (0, -input_dim % BLOCK_SIZE)))
        blocks = padded.reshape(output_dim, -1, BLOCK_SIZE)
        scales = np.abs(blocks).max(-1) / 127 + 1e-20
        weight.CopyFrom(numpy_helper.from_array((np.rint(blocks / scales[..., None]) + 128).astype(np.uint8), name))
        graph.initializer.append(numpy_helper.from_array(scales, f"{name}/scales"))
        inputs = [node.input[0], name, f"{name}/scales", *(["", "", node.input[2]] if len(node.input) > 2 else [])]
        attributes = {"K": input_dim, "N": output_dim, "bits": 8, "block_size": BLOCK_SIZE, "accuracy_level": 4}
        node.CopyFrom(
            helper.make_node("MatMulNBits", inputs, list(node.output), None, None, "com.microsoft", None, **attributes)
        )
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model
