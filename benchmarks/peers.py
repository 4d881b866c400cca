"""Other libraries' versions of our calls, for float32 NCHW inputs without gradients.

An adapter takes the arguments of our call. It converts them and builds any session at once, so
that neither is timed, and gives the library as many threads as torch has.
"""

import importlib.util
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.inputs import Size
from benchmarks.workloads import Adapter, Rival

# The name on the command line, and the module that must be installed.
LIBRARIES = {
    "torchvision": "torchvision",
    "compile": "torch",
    "onnxruntime": "onnxruntime",
    "openvino": "openvino",
    "lsnms": "lsnms",
    "powerboxes": "powerboxes",
    "opencv": "cv2",
}


def installed() -> list[str]:
    return [name for name, module in LIBRARIES.items() if importlib.util.find_spec(module)]


def _tensor(array: Any) -> Tensor:
    return torch.from_numpy(np.array(array))


def _indices(array: Any) -> Tensor:
    return torch.from_numpy(np.array(array, dtype=np.int64))


def _onnxruntime(
    op: str, tensors: list[Tensor], read: Callable[[Any], Tensor], **attributes: Any
) -> Rival:
    import onnxruntime
    from onnx import ValueInfoProto, helper

    feeds = {f"input{index}": tensor.contiguous().numpy() for index, tensor in enumerate(tensors)}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(fed.dtype), fed.shape)
        for name, fed in feeds.items()
    ]
    node = helper.make_node(op, list(feeds), ["output"], **attributes)
    graph = helper.make_graph([node], op, declared, [ValueInfoProto(name="output")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 16)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return Rival(partial(session.run, None, feeds), lambda outputs: read(outputs[0]))


def _onnxruntime_roi_align(
    features: Tensor, rois: Tensor, output_size: Size, spatial_scale: float, sampling_ratio: int
) -> Rival:
    return _onnxruntime(
        "RoiAlign",
        [features, rois[:, 1:], rois[:, 0].long()],
        _tensor,
        output_height=output_size[0],
        output_width=output_size[1],
        spatial_scale=spatial_scale,
        sampling_ratio=max(sampling_ratio, 0),
        coordinate_transformation_mode="output_half_pixel",
    )


def _onnxruntime_roi_pool(*tensors: Tensor, output_size: Size, spatial_scale: float) -> Rival:
    return _onnxruntime(
        "MaxRoiPool", list(tensors), _tensor, pooled_shape=output_size, spatial_scale=spatial_scale
    )


def _onnxruntime_nms(boxes: Tensor, scores: Tensor, threshold: float) -> Rival:
    limits = [torch.tensor([len(boxes)]), torch.tensor([threshold])]
    tensors = [boxes[None], scores[None, None], *limits]
    return _onnxruntime("NonMaxSuppression", tensors, lambda selected: _indices(selected[:, 2]))


def _openvino(op: str, tensors: list[Tensor], read: Callable[[Any], Any], *options: Any) -> Rival:
    import openvino

    arrays = [tensor.contiguous().numpy() for tensor in tensors]
    parameters = [openvino.opset9.parameter(list(array.shape), array.dtype) for array in arrays]
    node = getattr(openvino.opset9, op)(*parameters, *options)
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # it picks bfloat16 where the CPU has it
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # pinning would reach the calling thread, which is torch's too
    }
    model = openvino.Core().compile_model(
        openvino.Model(node.outputs(), parameters), "CPU", settings
    )
    return Rival(partial(model, arrays), read)


def _first_output(outputs: Any) -> Tensor:
    return _tensor(outputs[0])


def _openvino_roi_align(
    features: Tensor, rois: Tensor, output_size: Size, spatial_scale: float, sampling_ratio: int
) -> Rival:
    tensors = [features, rois[:, 1:], rois[:, 0].int()]
    options = (*output_size, max(sampling_ratio, 0), spatial_scale, "avg")
    return _openvino("roi_align", tensors, _first_output, *options)


def _openvino_roi_pool(*tensors: Tensor, output_size: Size, spatial_scale: float) -> Rival:
    return _openvino("roi_pooling", list(tensors), _first_output, output_size, spatial_scale)


def _openvino_suppression(
    boxes: Tensor, scores: Tensor, read: Callable[[Tensor, Tensor], Any], *thresholds: float
) -> Rival:
    def read_valid(outputs: Any) -> Any:
        valid = outputs[2].item()
        return read(_indices(outputs[0][:valid, 2]), _tensor(outputs[1][:valid, 2]))

    limits = [np.array([len(boxes)]), *(np.array([value], np.float32) for value in thresholds)]
    tensors = [boxes[None], scores[None, None]]
    # One image and one class come out in order, so its extra sort is turned off.
    return _openvino("non_max_suppression", tensors, read_valid, *limits, "corner", False)


def _openvino_nms(boxes: Tensor, scores: Tensor, threshold: float) -> Rival:
    return _openvino_suppression(boxes, scores, lambda kept, _: kept, threshold, 0, 0)


def _openvino_soft_nms(
    boxes: Tensor, scores: Tensor, method: str, sigma: float, score_threshold: float, **_: float
) -> Rival | None:
    if method != "gaussian":
        return None
    # Its decay is exp(-iou² / (2 sigma)).
    return _openvino_suppression(boxes, scores, lambda *kept: kept, 1, score_threshold, sigma / 2)


def _opencv_soft_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    method: str,
    sigma: float,
    score_threshold: float,
) -> Rival:
    import cv2
    import torchvision

    cv2.setNumThreads(torch.get_num_threads())
    rectangles = torchvision.ops.box_convert(boxes, "xyxy", "xywh").int().numpy()
    decay = getattr(cv2.dnn, f"SOFT_NMSMETHOD_SOFTNMS_{method.upper()}")
    args = (rectangles, scores.numpy(), score_threshold, iou_threshold, 0, sigma, decay)
    function: Callable[..., Any] = cv2.dnn.softNMSBoxes
    return Rival(partial(function, *args), lambda kept: (_indices(kept[1]), _tensor(kept[0])))


def _lsnms(boxes: Tensor, scores: Tensor, threshold: float) -> Rival:
    import lsnms

    return Rival(partial(lsnms.nms, boxes.numpy(), scores.numpy(), threshold), _indices)


def _powerboxes(name: str) -> Callable[..., Any]:
    os.environ["RAYON_NUM_THREADS"] = str(torch.get_num_threads())
    return getattr(importlib.import_module("powerboxes"), name)


def _powerboxes_nms(name: str, boxes: Tensor, scores: Tensor, threshold: float) -> Rival:
    call = partial(_powerboxes(name), boxes.numpy(), scores.double().numpy(), threshold, 0.0)
    return Rival(call, _indices)


def _powerboxes_iou(name: str, boxes1: Tensor, boxes2: Tensor) -> Rival:
    call = partial(_powerboxes(name), boxes1.numpy(), boxes2.numpy())
    return Rival(call, lambda distances: 1 - _tensor(distances))


def _compiled_iou(*boxes: Tensor) -> Rival:
    import torchvision

    call = partial(torch.compile(torchvision.ops.box_iou, dynamic=False), *boxes)
    call()
    return Rival(call)


Adapters = dict[str, Adapter]

ROI_ALIGN: Adapters = {"onnxruntime": _onnxruntime_roi_align, "openvino": _openvino_roi_align}
ROI_POOL: Adapters = {"onnxruntime": _onnxruntime_roi_pool, "openvino": _openvino_roi_pool}
NMS: Adapters = {
    "onnxruntime": _onnxruntime_nms,
    "openvino": _openvino_nms,
    "lsnms": _lsnms,
    "powerboxes": partial(_powerboxes_nms, "nms"),
    "powerboxes rtree": partial(_powerboxes_nms, "rtree_nms"),
}
SOFT_NMS: Adapters = {"opencv": _opencv_soft_nms, "openvino": _openvino_soft_nms}
BOX_IOU: Adapters = {
    "compile": _compiled_iou,
    "powerboxes": partial(_powerboxes_iou, "iou_distance"),
    "powerboxes parallel": partial(_powerboxes_iou, "parallel_iou_distance"),
}
