"""model.pt2, the file of `torch.export.save`."""

from pathlib import Path

import torch

from unjit.converter.sources.exported.following import quietly
from unjit.converter.targets.exported.program import export_job
from unjit.converter.targets.interface import Target, Written
from unjit.converter.targets.job import Job, varying
from unjit.converter.targets.running.runtime import ChildRuntime


def _write(job: Job, folder: Path) -> Written:
    """As in ONNX, an axis is also free if the source declares it so, or takes a second size."""
    free = frozenset() if job.order.options.static else varying(job.samples) | (job.declared_axes() or frozenset())
    program, written = export_job(job, free, lambda _: None)
    with quietly(), (folder / "model.pt2").open("wb") as file:
        torch.export.save(program, file)
    return written


TARGET = Target(_write, ChildRuntime("torch", "pt2", Path(__file__).with_name("start_pt2.py"), "run_pt2.py"))
