"""The one set of workloads, with a module for each kind of subject."""

from tensorlaws._bench.workload import Workload
from tensorlaws._bench.workloads import compiled, engines, holders, large_models, recorders, tensors
from tensorlaws._core.subject import Subject
from tensorlaws._kinds.offload.subject import OffloadSubject
from tensorlaws._kinds.recorder.subject import RecorderSubject
from tensorlaws._kinds.tensor.subject import TensorSubject


def workloads_for(subject: Subject, lane: str) -> dict[str, Workload]:
    """By name. Which they are depends on what the adapter declares, so none of its code runs."""
    if isinstance(subject, TensorSubject):
        found = tensors.workloads(subject)
    elif isinstance(subject, OffloadSubject):
        found = engines.WORKLOADS + large_models.WORKLOADS + compiled.WORKLOADS
    else:
        found = recorders.WORKLOADS if isinstance(subject, RecorderSubject) else holders.WORKLOADS
    return {workload.name: workload for workload in found if lane in workload.lanes}
