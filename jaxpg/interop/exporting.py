"""Serializing a policy as a torch.export archive or an ONNX model with a dynamic batch size."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from flax import nnx
from torch.export import ExportedProgram
from torch.utils._pytree import tree_map

from jaxpg.envs.spaces import Field, Spaces
from jaxpg.interop.torch_policy import TensorTree, TorchPolicy
from jaxpg.training.normalization import NormalizerState

# torch.export treats an axis of length 0 or 1 as constant.
EXAMPLE_BATCH_SIZE = 2
ONNX_OPSET = 18


class ExportedPolicy(NamedTuple):
    """A serialized policy.

    Attributes:
        content: The file's bytes.
        inputs: The dtype and shape of each input, such as "float32 [batch, 4]", by its ONNX name.
        outputs: The same for each output.
    """

    content: bytes
    inputs: dict[str, str]
    outputs: dict[str, str]


def export_policy(
    network: nnx.Module, spaces: Spaces, normalizer: NormalizerState, file_format: str, signature: str = ""
) -> ExportedPolicy:
    """Serialize the greedy policy, including the encoding of observations and the decoding of actions.

    Args:
        network: A built-in network with its trained parameters.
        spaces: The environment's spaces.
        normalizer: The observation statistics of the run.
        file_format: "torch" or "onnx".
        signature: Text to store uncompressed in the file.

    Raises:
        UserError: `network` is not built in.
    """
    policy = TorchPolicy(network, spaces, normalizer).eval().requires_grad_(False)
    fields = sorted((*spaces.actor, *spaces.mask), key=lambda field: field.path)
    examples = {field.path: _make_example_input(field, field in spaces.mask) for field in fields}
    inputs = {".".join(map(str, ("observation", *path))): tensor for path, tensor in examples.items()}
    arguments: tuple[TensorTree, ...] = (_unflatten_paths(examples),)
    if policy.cell:
        inputs["state"] = torch.zeros(EXAMPLE_BATCH_SIZE, policy.head.in_features)
        arguments += (inputs["state"],)
        outputs = dict(zip(("action", "next_state"), policy(*arguments), strict=True))
    else:
        outputs = {"action": policy(*arguments)}
    batch_axis = {0: torch.export.Dim("batch")}
    with _suppress_exporter_warnings():
        program = torch.export.export(policy, arguments, dynamic_shapes=tree_map(lambda _: batch_axis, arguments))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it contains file paths of the exporting machine
        if file_format == "onnx":
            content = _serialize_onnx(program, list(inputs), list(outputs), signature)
        else:
            content = _serialize_torch(program, signature)
    return ExportedPolicy(content, _describe_tensors(inputs), _describe_tensors(outputs))


def _make_example_input(field: Field, is_mask: bool) -> torch.Tensor:
    if is_mask:
        dtype = torch.bool
    elif field.choices:
        dtype = torch.int64
    else:
        dtype = torch.float32 if field.scale == 1 else torch.uint8
    return torch.ones((EXAMPLE_BATCH_SIZE, *field.shape), dtype=dtype)


def _unflatten_paths(tensors: dict[tuple[str | int, ...], torch.Tensor]) -> TensorTree:
    """Nest tensors by their paths, in tuples where the keys are 0, 1, ... and otherwise in dicts."""
    if () in tensors:
        return tensors[()]
    keys = list(dict.fromkeys(path[0] for path in tensors))
    children = [
        _unflatten_paths({path[1:]: tensor for path, tensor in tensors.items() if path[0] == key}) for key in keys
    ]
    return tuple(children) if keys == list(range(len(keys))) else dict(zip(keys, children, strict=True))


def _describe_tensors(tensors: dict[str, torch.Tensor]) -> dict[str, str]:
    return {
        name: f"{str(tensor.dtype).removeprefix('torch.')} [{', '.join(map(str, ('batch', *tensor.shape[1:])))}]"
        for name, tensor in tensors.items()
    }


def _serialize_torch(program: ExportedProgram, signature: str) -> bytes:
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={"note.txt": signature})
    return buffer.getvalue()


def _serialize_onnx(program: ExportedProgram, input_names: list[str], output_names: list[str], signature: str) -> bytes:
    onnx_program = torch.onnx.export(
        program, input_names=input_names, output_names=output_names, opset_version=ONNX_OPSET, verbose=False
    )
    assert onnx_program is not None
    input_shape = onnx_program.model.graph.inputs[0].shape
    assert input_shape is not None
    onnx_program.rename_axes({str(input_shape[0]): "batch"})
    onnx_program.model.doc_string = signature
    return onnx_program.model_proto.SerializeToString()


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """The exporters warn about their own internals and about torchvision being absent."""
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(previous_level)
