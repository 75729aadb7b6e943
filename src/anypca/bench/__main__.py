"""`python -m anypca.bench`."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from anypca._input.request import SOLVERS
from anypca.bench._devices import CPU, GPU, NAMES
from anypca.bench._run import DTYPES, run
from anypca.bench._workloads import ON_GPU, QUICK, WORKLOADS, Workload

_DEFAULT_K = 10
_GPU_DEADLINE = 420
_GPU_HASTE = 4  # Its calls are short, so less time gives enough repeats.


def shape(text: str) -> tuple[int, ...]:
    sizes = tuple(int(size) for size in text.lower().replace("×", "x").replace(",", "").split("x"))
    if len(sizes) < 2 or min(sizes) < 1:
        raise ValueError(text)
    return sizes


def count(text: str) -> int | float:
    return int(text) if text.isdigit() else float(text)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m anypca.bench",
        description="Time PCA on each backend and device that is installed, with its error.",
    )
    add = parser.add_argument
    add("--shape", nargs="+", type=shape, default=[], help="of made-up data, such as 50000x768")
    add("--file", nargs="+", type=Path, default=[], help="a .npy file of shape (n, d)")
    add("-k", type=count, help="components, or a fraction, for --shape and --file (default 10)")
    add("--workload", nargs="+", choices=["all", *WORKLOADS], default=[], help="standard data")
    add("--backend", nargs="+", choices=NAMES)
    add("--dtype", nargs="+", choices=DTYPES)
    add("--solver", nargs="+", choices=SOLVERS)
    add("--peers", action="store_true", help="time other libraries too")
    add("--routes", action="store_true", help="time the default fit with each route turned off")
    add("--gpu", action="store_true", help="the GPU workloads, with peers and routes, on every GPU")
    add("--small", action="store_true", help="shrink made-up data, to check that all of it runs")
    add("--jitter", type=int, metavar="SEED", help="move the shapes and k of made-up data")
    add("--seconds", type=float, default=1.0, help="how long to repeat each measurement")
    add("--markdown", type=Path, help="write the table to this file")
    add("--json", type=Path, help="write all figures to this file")
    add("--chart", type=Path, help="draw the speed-ups to this image file")
    return parser


def solvers(args: argparse.Namespace) -> Sequence[str]:
    if args.solver:
        return args.solver
    if args.gpu or args.workload:
        return ["auto"]
    return ["auto", "covariance", "gram", "randomized"]


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    try:
        for path in filter(None, (args.markdown, args.json, args.chart)):
            path.parent.resolve(strict=True)  # Before the work, rather than after it.
        workloads = [
            Workload("×".join(map(str, size)), size, args.k or min(_DEFAULT_K, *size[-2:]))
            for size in args.shape
        ]
        workloads += [Workload.from_file(path, args.k or _DEFAULT_K) for path in args.file]
    except (OSError, ValueError) as error:
        parser().error(str(error))
    workloads += [
        WORKLOADS[name] for name in (WORKLOADS if "all" in args.workload else args.workload)
    ]
    workloads = workloads or (ON_GPU if args.gpu else QUICK)
    if args.jitter is not None:
        workloads = [w.jittered(args.jitter) if w.data is None else w for w in workloads]
    report = run(
        [w.shrunk() if args.small and w.data is None else w for w in workloads],
        backends=args.backend or (GPU if args.gpu else CPU + GPU),
        dtypes=args.dtype,
        solvers=solvers(args),
        peers=args.peers or args.gpu,
        routes=args.routes or args.gpu,
        on_device=args.gpu,
        seconds=0 if args.small else args.seconds / (_GPU_HASTE if args.gpu else 1),
        deadline=_GPU_DEADLINE if args.gpu else float("inf"),
    )
    print(report)
    if args.markdown:
        args.markdown.write_text(f"{report}\n", encoding="utf-8")
    if args.json:
        report.write_json(args.json)
    if args.chart:
        report.write_chart(args.chart)
    return 0 if any(row.seconds for row in report.rows) else 1


if __name__ == "__main__":
    if "--gpu" in sys.argv:
        os.environ["SCIPY_ARRAY_API"] = "1"  # scikit-learn needs this to take GPU arrays.
    sys.exit(main())
