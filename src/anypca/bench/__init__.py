"""Which backend, device and solver should you use? Times them on your shapes, with their errors.

Run `python -m anypca.bench --help`, or call `run`.
"""

from anypca.bench._report import Report, Row
from anypca.bench._run import run
from anypca.bench._workloads import WORKLOADS, Workload

__all__ = ["WORKLOADS", "Report", "Row", "Workload", "run"]
