"""torchvision's BoundingBoxes, which carry their format and the size of their image."""

import torch
from originals import load_original

from tensorlaws import TensorSubject

tv_tensors = load_original("torchvision.tv_tensors")

boxes = TensorSubject(
    name="torchvision_boxes",
    wrap=lambda t: tv_tensors.BoundingBoxes(t, format="XYXY", canvas_size=(32, 48)),
    unwrap=lambda t: t.as_subclass(torch.Tensor),
    accepts=lambda t: t.ndim == 2 and t.shape[1] == 4,
    shapes=[(6, 4)],
    state=lambda t: {"format": t.format, "canvas_size": t.canvas_size},
    waives={"class": "its documentation says that ops give plain tensors"},
)
